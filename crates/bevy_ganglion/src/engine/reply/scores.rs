//! The logits at each position of a text.

use std::{iter::FusedIterator, marker::PhantomData};

use ganglion_runtime::Update;

use super::Updates;
use crate::{Cancel, Result, Usage};

/// A blocking iterator over the [`Logits`] of a run of positions, in order.
///
/// Logits are large, so the engine pauses until each position's have been read. Dropping this cancels
/// the rest, and you must drop it before you use the engine again:
///
/// ```compile_fail,E0505
/// # fn wrong(mut engine: bevy_ganglion::Engine) {
/// let scores = engine.score(&[1, 2, 3], 0);
/// drop(engine);
/// # }
/// ```
#[derive(Debug)]
#[must_use = "dropping the scores cancels them"]
pub struct Scores<'engine> {
    updates: Option<Updates>,
    /// What the scoring took, once it has ended.
    pub(crate) usage: Usage,
    /// An engine that is waiting for its reader can take no other request.
    engine: PhantomData<&'engine mut ()>,
}

/// The model's scores for the token that follows one position.
#[derive(Clone, Debug, PartialEq)]
pub struct Logits {
    position: usize,
    values: Vec<f32>,
}

impl Logits {
    /// The index of the last token that the model had seen.
    pub fn position(&self) -> usize {
        self.position
    }

    /// One logit per token id. A model may have more logits than its tokenizer has tokens, as padding.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The natural logarithm of the probability that `token` comes next, if it is in the vocabulary.
    pub fn log_probability(&self, token: u32) -> Option<f64> {
        Some(f64::from(*self.values.get(token as usize)?) - log_sum_exp(&self.values))
    }
}

/// The normaliser to subtract from `logits` to get log-probabilities.
pub(crate) fn log_sum_exp(logits: &[f32]) -> f64 {
    let highest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    highest + logits.iter().map(|&logit| (f64::from(logit) - highest).exp()).sum::<f64>().ln()
}

impl Scores<'_> {
    /// How many positions' logits wait in the channel.
    pub(crate) const QUEUE: usize = 1;

    pub(crate) fn new(updates: Updates) -> Self {
        Self { updates: Some(updates), usage: Usage::default(), engine: PhantomData }
    }

    /// A flag with which another thread can end them, unless they have ended.
    pub(crate) fn canceller(&self) -> Option<Cancel> {
        self.updates.as_ref().map(|updates| updates.cancel.clone())
    }
}

impl Iterator for Scores<'_> {
    type Item = Result<Logits>;

    fn next(&mut self) -> Option<Self::Item> {
        let update = self.updates.as_ref()?.wait();
        if let Ok(Update::Logits { position, logits }) = update {
            return Some(Ok(Logits { position, values: logits }));
        }
        if let Ok(Update::Finished { usage, .. }) = &update {
            self.usage = **usage;
        }
        self.updates = None;
        update.err().map(Err)
    }
}

impl FusedIterator for Scores<'_> {}

/// Makes the engine's borrow last until this is dropped, and not only until its last use.
impl Drop for Scores<'_> {
    fn drop(&mut self) {}
}
