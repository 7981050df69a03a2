//! Sampling settings. They have the same meaning and order as in `transformers`: penalties,
//! temperature, top-k, top-p, min-p.

use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use super::SamplingError;
use super::chosen::{ExplicitSettings, SetByMethod};

/// Sampling settings: temperature, truncation, penalties and seed.
///
/// A setting that you do not set takes the value from the model's files, if they have one. To set
/// it, call its `with_` method or give its field a non-default value.
///
/// ```
/// # use ganglion_text::Sampling;
/// let settings = Sampling::default().with_temperature(1.0).with_seed(7);
/// assert!(settings.validate().is_ok());
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "ExplicitSettings", into = "ExplicitSettings")]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. 0 is greedy decoding, with ties going to the lowest id.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the smallest set of likeliest tokens whose probabilities sum to at least this value. 1
    /// keeps all.
    pub top_p: f32,
    /// Keeps the tokens whose probability is at least this fraction of the likeliest token's. 0
    /// keeps all.
    pub min_p: f32,
    /// Divides a recent token's logit, or multiplies it if it is negative. 1 changes nothing.
    pub repetition_penalty: f32,
    /// How many of the last tokens the repetition penalty applies to.
    pub repetition_window: usize,
    /// Subtracted from the logit of each token that is already in the reply. From -2 to 2.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once per occurrence in the reply. From -2 to 2.
    pub frequency_penalty: f32,
    /// The random seed. The same seed, settings and prompt give the same reply.
    pub seed: u64,
    pub(super) set: SetByMethod,
}

impl Default for Sampling {
    /// Uses the model's recommended settings, falling back to temperature 0.7, top-k 40 and top-p
    /// 0.95. The seed is 0.
    fn default() -> Self {
        Self {
            temperature: 0.7,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.0,
            repetition_penalty: 1.0,
            repetition_window: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
            set: SetByMethod::default(),
        }
    }
}

impl Sampling {
    /// Greedy decoding: always takes the likeliest token, and turns off any repetition penalty from
    /// the model's files.
    pub fn greedy() -> Self {
        Self::default().with_repetition_penalty(1.0).with_temperature(0.0)
    }

    /// Keeps the settings that were set explicitly in `self`, and takes the rest from `defaults`.
    /// The seed and the presence and frequency penalties always come from `self`.
    #[must_use]
    pub fn or(self, defaults: Self) -> Self {
        ExplicitSettings::from(self).over(defaults)
    }

    /// Sets [`temperature`](Self::temperature).
    #[must_use]
    pub fn with_temperature(self, temperature: f32) -> Self {
        Self { temperature, set: SetByMethod { temperature: true, ..self.set }, ..self }
    }

    /// Sets [`top_k`](Self::top_k).
    #[must_use]
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, set: SetByMethod { top_k: true, ..self.set }, ..self }
    }

    /// Sets [`top_p`](Self::top_p).
    #[must_use]
    pub fn with_top_p(self, top_p: f32) -> Self {
        Self { top_p, set: SetByMethod { top_p: true, ..self.set }, ..self }
    }

    /// Sets [`min_p`](Self::min_p).
    #[must_use]
    pub fn with_min_p(self, min_p: f32) -> Self {
        Self { min_p, set: SetByMethod { min_p: true, ..self.set }, ..self }
    }

    /// Sets [`repetition_penalty`](Self::repetition_penalty).
    #[must_use]
    pub fn with_repetition_penalty(self, repetition_penalty: f32) -> Self {
        Self {
            repetition_penalty,
            set: SetByMethod { repetition_penalty: true, ..self.set },
            ..self
        }
    }

    /// Sets [`repetition_window`](Self::repetition_window).
    #[must_use]
    pub fn with_repetition_window(self, repetition_window: usize) -> Self {
        Self { repetition_window, set: SetByMethod { repetition_window: true, ..self.set }, ..self }
    }

    /// Sets [`presence_penalty`](Self::presence_penalty).
    #[must_use]
    pub fn with_presence_penalty(self, presence_penalty: f32) -> Self {
        Self { presence_penalty, ..self }
    }

    /// Sets [`frequency_penalty`](Self::frequency_penalty).
    #[must_use]
    pub fn with_frequency_penalty(self, frequency_penalty: f32) -> Self {
        Self { frequency_penalty, ..self }
    }

    /// Sets [`seed`](Self::seed).
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets a random seed. Read it back from [`seed`](Self::seed) to reproduce the reply.
    #[must_use]
    pub fn with_random_seed(self) -> Self {
        self.with_seed(RandomState::new().hash_one(()))
    }

    /// Checks that every setting is in range.
    ///
    /// # Errors
    ///
    /// [`SamplingError::Setting`], for the first setting that is out of range.
    pub fn validate(&self) -> Result<(), SamplingError> {
        let check = |name, value: f32, in_range: bool, expected| {
            let valid = in_range && value.is_finite();
            valid.then_some(()).ok_or(SamplingError::Setting { name, value, expected })
        };
        let Self { temperature, top_p, min_p, repetition_penalty: penalty, .. } = *self;
        check("temperature", temperature, temperature >= 0.0, "0 (greedy) or more")?;
        check("top_p", top_p, (0.0..=1.0).contains(&top_p), "from 0 to 1 (off)")?;
        check("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 (off) to 1")?;
        check("repetition_penalty", penalty, penalty > 0.0, "above 0 (1 is off)")?;
        let check = |name, value: f32| check(name, value, value.abs() <= 2.0, "from -2 to 2");
        check("presence_penalty", self.presence_penalty)?;
        check("frequency_penalty", self.frequency_penalty)
    }

    /// Whether the temperature is 0, so that the seed makes no difference.
    pub fn is_greedy(&self) -> bool {
        // A subnormal temperature counts as 0, since its reciprocal can overflow.
        self.temperature < f32::MIN_POSITIVE
    }

    /// Whether the presence or the frequency penalty is set.
    pub fn penalizes_reply(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    pub(super) fn truncates(&self) -> bool {
        self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0
    }
}
