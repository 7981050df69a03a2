//! Tracks which sampling settings were set explicitly, so that the model's defaults can fill in the
//! rest.

use serde::{Deserialize, Deserializer, Serialize};

use super::Sampling;

/// The explicitly set settings. A [`Sampling`] is serialized in this form, so that the others keep
/// following the model's defaults. Model files never supply the last three fields.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ExplicitSettings {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "not_null")]
    pub temperature: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "not_null")]
    pub top_p: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "not_null")]
    pub min_p: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "not_null")]
    pub repetition_penalty: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition_window: Option<usize>,
    #[serde(skip_serializing_if = "is_zero")]
    pub presence_penalty: f32,
    #[serde(skip_serializing_if = "is_zero")]
    pub frequency_penalty: f32,
    pub seed: u64,
}

fn is_zero(value: &f32) -> bool {
    *value == 0.0
}

/// JSON writes NaN as null, which must not pass for a setting that was left out.
fn not_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f32>, D::Error> {
    f32::deserialize(from).map(Some)
}

impl ExplicitSettings {
    /// `base`, with these settings in place of its own.
    pub fn over(self, base: Sampling) -> Sampling {
        let it = self.temperature.into_iter().fold(base, Sampling::with_temperature);
        let it = self.top_k.into_iter().fold(it, Sampling::with_top_k);
        let it = self.top_p.into_iter().fold(it, Sampling::with_top_p);
        let it = self.min_p.into_iter().fold(it, Sampling::with_min_p);
        let it = self.repetition_penalty.into_iter().fold(it, Sampling::with_repetition_penalty);
        let it = self.repetition_window.into_iter().fold(it, Sampling::with_repetition_window);
        it.with_presence_penalty(self.presence_penalty)
            .with_frequency_penalty(self.frequency_penalty)
            .with_seed(self.seed)
    }
}

impl From<ExplicitSettings> for Sampling {
    fn from(chosen: ExplicitSettings) -> Self {
        chosen.over(Self::default())
    }
}

impl From<Sampling> for ExplicitSettings {
    fn from(sampling: Sampling) -> Self {
        let (usual, set) = (Sampling::default(), sampling.set);
        // The fields are public, so a non-default value counts as set even if no method set it.
        macro_rules! chosen {
            ($($field:ident),*) => {
                Self {
                    $($field: (set.$field || sampling.$field != usual.$field)
                        .then_some(sampling.$field),)*
                    presence_penalty: sampling.presence_penalty,
                    frequency_penalty: sampling.frequency_penalty,
                    seed: sampling.seed,
                }
            };
        }
        chosen!(temperature, top_k, top_p, min_p, repetition_penalty, repetition_window)
    }
}

/// Which settings a `with_` method has set. It takes no part in comparisons.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct SetByMethod {
    pub temperature: bool,
    pub top_k: bool,
    pub top_p: bool,
    pub min_p: bool,
    pub repetition_penalty: bool,
    pub repetition_window: bool,
}

impl PartialEq for SetByMethod {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
