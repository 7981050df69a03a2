//! Stateless sampling by the Gumbel-max trick. Each token gets Gumbel noise hashed from the seed,
//! the position and the token's id, and the highest noisy logit wins.
//!
//! This samples exactly from the softmax, yet the result is a pure function of the settings, the
//! logits and the history, so positions can be sampled in any order and any number of times. A
//! draft model gets the same noise as its target, so the two choose the same token wherever their
//! logits are close.

mod adjustments;
mod chosen;
mod logprobs;
mod noise;
mod scan;
mod settings;
mod shortlist;

pub use adjustments::Adjustments;
pub(crate) use chosen::ExplicitSettings;
pub use logprobs::Logprobs;
use noise::GumbelSampler;
pub use noise::candidate_seed;
pub use settings::Sampling;
use shortlist::Shortlist;

/// Why no token could be chosen.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SamplingError {
    /// A setting is out of range.
    #[error("{name} is {value}, but must be {expected}")]
    Setting {
        /// The field of [`Sampling`].
        name: &'static str,
        /// The invalid value.
        value: f32,
        /// A description of the valid range.
        expected: &'static str,
    },
    /// A logit is NaN or positive infinity.
    #[error(
        "the logit of token {token} is {value}; the weights may be damaged, so convert the model again"
    )]
    InvalidLogit {
        /// The first such token.
        token: u32,
        /// Its logit.
        value: f32,
    },
    /// There are no logits, or all are negative infinity.
    #[error("every token is ruled out, so none can be sampled")]
    NoCandidate,
}

/// Samples tokens from logits. It holds only settings and scratch buffers, which it allocates on
/// first use.
#[derive(Debug, Clone)]
pub struct Sampler {
    settings: Sampling,
    steered: Vec<f32>,
    shortlist: Shortlist,
}

impl Sampler {
    /// The peak memory, in bytes, of a sampler for `vocab` tokens: a copy of the logits and a
    /// candidate list.
    pub fn peak_bytes(vocab: usize) -> usize {
        vocab * (size_of::<f32>() + size_of::<Candidate>())
    }

    /// A sampler with these settings.
    pub fn new(settings: Sampling) -> Self {
        Self { settings, steered: Vec::new(), shortlist: Shortlist::default() }
    }

    /// Changes the settings and keeps the scratch, so that one sampler can serve many replies.
    pub fn with(&mut self, settings: Sampling) -> &mut Self {
        self.settings = settings;
        self
    }

    /// The current settings.
    pub fn settings(&self) -> &Sampling {
        &self.settings
    }

    /// Applies `adjustments` to `logits` and samples the token that follows `history`, which
    /// includes the prompt. A token whose logit is negative infinity is never sampled, and does not
    /// count towards top-k or top-p.
    ///
    /// # Errors
    ///
    /// If the settings are not [valid](Sampling::validate), a logit is NaN or positive infinity,
    /// or every token is ruled out.
    pub fn sample(
        &mut self,
        adjustments: Adjustments,
        logits: &[f32],
        history: &[u32],
    ) -> Result<u32, SamplingError> {
        let settings = &self.settings;
        settings.validate()?;
        let logits = adjustments.apply(settings, logits, history, &mut self.steered);
        let best = scan::argmax(logits)?;
        if settings.is_greedy() {
            return Ok(best.token);
        }
        let race = GumbelSampler::new(settings, history.len(), best);
        Ok(if settings.truncates() {
            race.run(self.shortlist.select(settings, logits, best.logit).iter().copied())
        } else {
            race.run(candidates(logits, 0))
        })
    }
}

/// The softmax probability of `token` at temperature 1, without truncation. Returns 0 if the token
/// or the logits are invalid.
pub fn token_probability(logits: &[f32], token: u32) -> f32 {
    match (scan::argmax(logits), logits.get(token as usize)) {
        (Ok(best), Some(logit)) => (logit - best.logit).exp() / scan::mass(logits, best.logit, 1.0),
        _ => 0.0,
    }
}

/// The natural logarithm of [`token_probability`], which stays finite where that is too small for
/// a float.
pub fn token_log_probability(logits: &[f32], token: u32) -> f32 {
    Logprobs::of(logits, logits.len(), token, 0).chosen
}

#[derive(Debug, Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
}

fn candidates(logits: &[f32], first_token: usize) -> impl Iterator<Item = Candidate> {
    logits.iter().zip(first_token as u32..).map(|(&logit, token)| Candidate { token, logit })
}
