//! The weight formats, and the sizes that follow from them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{PANEL_ROWS, simd::LANES};

/// How a matrix's weights are encoded.
///
/// The names, values and sizes are GGUF's. A row is a sequence of blocks, and a quantized block has
/// a few scales and an integer code for each weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// 32 codes of 8 bits with a scale.
    Q8_0,
    /// 32 codes of 4 bits with a scale.
    Q4_0,
    /// 32 codes of 5 bits with a scale.
    Q5_0,
    /// 256 codes of 4 bits, with a 6-bit scale and minimum for every 32.
    #[serde(rename = "q4_k")]
    Q4K,
    /// 256 codes of 6 bits, with an 8-bit scale for every 16.
    #[serde(rename = "q6_k")]
    Q6K,
    /// 32 codes of 4 bits with a scale and a minimum.
    Q4_1,
    /// 32 codes of 5 bits with a scale and a minimum.
    Q5_1,
    /// 256 codes of 2 bits, with a 4-bit scale and minimum for every 16.
    #[serde(rename = "q2_k")]
    Q2K,
    /// 256 codes of 3 bits, with a 6-bit scale for every 16.
    #[serde(rename = "q3_k")]
    Q3K,
    /// 256 codes of 5 bits, with a 6-bit scale and minimum for every 32.
    #[serde(rename = "q5_k")]
    Q5K,
    /// 32 codes for 16 unevenly spaced levels, with a scale.
    #[serde(rename = "iq4_nl")]
    Iq4Nl,
    /// 256 codes for the same levels, with a 6-bit scale for every 32.
    #[serde(rename = "iq4_xs")]
    Iq4Xs,
    /// 32 floats of 4 bits with a power-of-two scale. Code byte `i` holds weights `i` and `i + 16`.
    Mxfp4,
    /// 256 weights in runs of 8 from a codebook of 2,048, with a scale for every 32.
    #[serde(rename = "iq1_s")]
    Iq1S,
    /// 256 weights in runs of 8 from a codebook of 2,048, with a scale for every 16.
    #[serde(rename = "iq1_m")]
    Iq1M,
    /// 256 signed weights in runs of 8 from a codebook of 256, with a scale for every 32.
    #[serde(rename = "iq2_xxs")]
    Iq2Xxs,
    /// 256 signed weights in runs of 8 from a codebook of 512, with a scale for every 16.
    #[serde(rename = "iq2_xs")]
    Iq2Xs,
    /// 256 signed weights in runs of 8 from a codebook of 1,024, with a scale for every 16.
    #[serde(rename = "iq2_s")]
    Iq2S,
    /// 256 signed weights in runs of 4 from a codebook of 256, with a scale for every 32.
    #[serde(rename = "iq3_xxs")]
    Iq3Xxs,
    /// 256 signed weights in runs of 4 from a codebook of 512, with a scale for every 32.
    #[serde(rename = "iq3_s")]
    Iq3S,
    /// 128 signs with a scale.
    Q1_0,
    /// 64 codes of 2 bits, for -1 to 2, with a scale.
    Q2_0,
    /// 256 ternary weights, five to a byte, with a scale.
    Tq1_0,
    /// 256 ternary weights of 2 bits, with a scale.
    Tq2_0,
    /// 64 floats of 4 bits, with a float of 8 bits as the scale of every 16.
    Nvfp4,
}

impl Format {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q5_0,
        Self::Q4K,
        Self::Q6K,
        Self::Q4_1,
        Self::Q5_1,
        Self::Q2K,
        Self::Q3K,
        Self::Q5K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Mxfp4,
        Self::Iq1S,
        Self::Iq1M,
        Self::Iq2Xxs,
        Self::Iq2Xs,
        Self::Iq2S,
        Self::Iq3Xxs,
        Self::Iq3S,
        Self::Q1_0,
        Self::Q2_0,
        Self::Tq1_0,
        Self::Tq2_0,
        Self::Nvfp4,
    ];

    /// GGUF's name, the number of weights in a block, and its size.
    const fn definition(self) -> (&'static str, usize, usize) {
        match self {
            Self::F32 => ("F32", 1, 4),
            Self::F16 => ("F16", 1, 2),
            Self::Bf16 => ("BF16", 1, 2),
            Self::Q8_0 => ("Q8_0", 32, 34),
            Self::Q4_0 => ("Q4_0", 32, 18),
            Self::Q5_0 => ("Q5_0", 32, 22),
            Self::Q4K => ("Q4_K", 256, 144),
            Self::Q6K => ("Q6_K", 256, 210),
            Self::Q4_1 => ("Q4_1", 32, 20),
            Self::Q5_1 => ("Q5_1", 32, 24),
            Self::Q2K => ("Q2_K", 256, 84),
            Self::Q3K => ("Q3_K", 256, 110),
            Self::Q5K => ("Q5_K", 256, 176),
            Self::Iq4Nl => ("IQ4_NL", 32, 18),
            Self::Iq4Xs => ("IQ4_XS", 256, 136),
            Self::Mxfp4 => ("MXFP4", 32, 17),
            Self::Iq1S => ("IQ1_S", 256, 50),
            Self::Iq1M => ("IQ1_M", 256, 56),
            Self::Iq2Xxs => ("IQ2_XXS", 256, 66),
            Self::Iq2Xs => ("IQ2_XS", 256, 74),
            Self::Iq2S => ("IQ2_S", 256, 82),
            Self::Iq3Xxs => ("IQ3_XXS", 256, 98),
            Self::Iq3S => ("IQ3_S", 256, 110),
            Self::Q1_0 => ("Q1_0", 128, 18),
            Self::Q2_0 => ("Q2_0", 64, 18),
            Self::Tq1_0 => ("TQ1_0", 256, 54),
            Self::Tq2_0 => ("TQ2_0", 256, 66),
            Self::Nvfp4 => ("NVFP4", 64, 36),
        }
    }

    /// The number of weights in a block. A row's length is a multiple of it.
    pub const fn block_len(self) -> usize {
        self.definition().1
    }

    /// The size of a block, in bytes.
    pub const fn block_bytes(self) -> usize {
        self.definition().2
    }

    /// Whether [`quantize`](crate::quantize) can produce this format. The others can only be read.
    pub const fn is_writable(self) -> bool {
        !self.is_quantized()
            || matches!(self, Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::Q4K | Self::Q6K)
    }

    /// Whether weights are integer codes, and so are multiplied by 8-bit activations.
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// The size of a row of `cols` weights.
    pub const fn row_bytes(self, cols: usize) -> usize {
        cols / self.block_len() * self.block_bytes()
    }

    /// The size of a panel whose rows have `cols` weights.
    pub const fn panel_bytes(self, cols: usize) -> usize {
        PANEL_ROWS * self.row_bytes(cols)
    }

    /// The size of a matrix laid out in panels, the last of them padded with rows of zeros.
    pub const fn matrix_bytes(self, rows: usize, cols: usize) -> usize {
        rows.div_ceil(PANEL_ROWS) * self.panel_bytes(cols)
    }

    /// Whether this format can be used for [bundle rows](crate::to_bundle_row).
    pub const fn suits_bundles(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16 | Self::Q8_0 | Self::Q4_0)
    }

    /// The size in bytes of a bundle row of `cols` weights. It is padded to whole groups of 16
    /// blocks, and so is a multiple of 32.
    pub const fn bundle_row_bytes(self, cols: usize) -> usize {
        (cols / self.block_len()).div_ceil(LANES) * self.group_bytes()
    }

    /// The size of a group: one block for each lane.
    pub(crate) const fn group_bytes(self) -> usize {
        LANES * self.block_bytes()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.definition().0)
    }
}
