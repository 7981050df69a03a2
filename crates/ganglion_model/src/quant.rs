//! Recipes: which format each tensor gets. They mix formats as llama.cpp's of the same names do.

use std::{fmt, str::FromStr};

use ganglion_kernels::Format;

use crate::{Part, part::Slot};

/// Part of a cached pack's name. Raise it when a source would convert to other bytes than before.
pub(crate) const REVISION: u32 = 1;

/// A quantization recipe for floating-point weights. Weights that are already quantized are never requantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quant {
    /// Single precision.
    F32,
    /// Half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// 8.5 bits per weight.
    Q8_0,
    /// 5.5 bits per weight, and more in the output matrix.
    Q5_0,
    /// 4.5 bits per weight, and more in the output matrix.
    Q4_0,
    /// 4.5 bits per weight, and 6.6 in the output matrix and in half of the value and down matrices.
    Q4KM,
}

impl Quant {
    /// Every recipe.
    pub const ALL: &[Self] =
        &[Self::F32, Self::F16, Self::Bf16, Self::Q8_0, Self::Q5_0, Self::Q4_0, Self::Q4KM];

    /// Its name on a command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8_0 => "q8_0",
            Self::Q5_0 => "q5_0",
            Self::Q4_0 => "q4_0",
            Self::Q4KM => "q4_k_m",
        }
    }

    /// The format of a matrix with rows of `cols` weights, in a model of `layers` layers.
    pub(crate) fn format(self, slot: Slot, cols: usize, layers: usize) -> Format {
        let wanted = match (self, slot.part) {
            (Self::F32, _) => Format::F32,
            (Self::F16, _) => Format::F16,
            (Self::Bf16, _) => Format::Bf16,
            (Self::Q8_0, _) => Format::Q8_0,
            (_, part) if part.is_sensitive() => Format::Q8_0,
            (_, Part::Output) => Format::Q6K,
            (Self::Q5_0, _) => Format::Q5_0,
            (Self::Q4_0, _) => Format::Q4_0,
            (Self::Q4KM, Part::Value | Part::Down) if is_favoured(slot.layer, layers) => {
                Format::Q6K
            }
            (Self::Q4KM, _) => Format::Q4K,
        };
        let smaller_blocks = match wanted {
            Format::Q4K => Format::Q5_0,
            Format::Q6K => Format::Q8_0,
            other => other,
        };
        let fits = |format: &Format| cols.is_multiple_of(format.block_len());
        [wanted, smaller_blocks].into_iter().find(fits).unwrap_or(Format::F16)
    }

    /// The format of a bundle's rows. It is the same in every layer, so that bundles have one size.
    pub(crate) fn bundle_format(self, hidden: usize) -> Format {
        let plain = match self {
            Self::Q4KM => Self::Q4_0,
            Self::Q5_0 => Self::Q8_0,
            other => other,
        };
        plain.format(Part::Gate.of(0), hidden, 1)
    }

    /// The format of a predictor's matrix. Predictors stay in memory, so 4 bits do not become 5.
    pub(crate) fn predictor_format(self, cols: usize) -> Format {
        let is_ragged = self == Self::Q4KM && !cols.is_multiple_of(Format::Q4K.block_len());
        let recipe = if is_ragged { Self::Q4_0 } else { self };
        recipe.format(Part::PredictorFirst.of(0), cols, 1)
    }

    /// The same for the second matrix, whose rows of `rank` weights can be padded to whole blocks.
    pub(crate) fn second_predictor_format(self, rank: usize) -> Format {
        self.predictor_format(rank.next_multiple_of(Format::Q4_0.block_len()))
    }
}

/// The first and the last eighth of the layers, and every third one between.
fn is_favoured(layer: usize, layers: usize) -> bool {
    layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The error from parsing a string that does not name a [`Quant`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a quantization. Choose one of {names}", names = names())]
pub struct UnknownQuant(String);

fn names() -> String {
    Quant::ALL.iter().map(|quant| quant.name()).collect::<Vec<_>>().join(", ")
}

impl FromStr for Quant {
    type Err = UnknownQuant;

    fn from_str(name: &str) -> Result<Self, UnknownQuant> {
        let found = Self::ALL.iter().find(|quant| quant.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| UnknownQuant(name.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected formats are those in llama.cpp's `Q4_K_M` of SmolLM2-135M.
    #[test]
    fn q4_k_m_mixes_formats_as_llama_cpp_does() {
        let format = |part: Part, layer, cols| Quant::Q4KM.format(part.of(layer), cols, 30);
        let favoured: Vec<_> =
            (0..30).filter(|&i| format(Part::Down, i, 1536) == Format::Q6K).collect();
        assert_eq!(favoured, [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29]);
        assert_eq!(format(Part::Down, 3, 1536), Format::Q4K);
        assert_eq!(format(Part::Output, 0, 576), Format::Q8_0);
        assert_eq!(format(Part::Value, 0, 576), Format::Q8_0);
        assert_eq!(format(Part::Value, 3, 576), Format::Q5_0);
        assert_eq!(format(Part::Gate, 0, 576), Format::Q5_0);
    }

    #[test]
    fn rows_that_no_block_divides_stay_floats() {
        assert_eq!(Quant::Q4_0.format(Part::Down.of(0), 200, 2), Format::F16);
    }

    #[test]
    fn names_parse_in_either_case_and_others_list_the_choices() {
        assert_eq!("Q4_K_M".parse(), Ok(Quant::Q4KM));
        assert!("q3".parse::<Quant>().unwrap_err().to_string().contains("q4_0, q4_k_m"));
    }
}
