//! Penalties, biases and masks, which are applied to the logits before sampling.

use super::{Sampling, SamplingError};

/// The inputs to one sampling step other than the [`Sampling`] settings.
#[derive(Debug, Clone, Copy, Default)]
pub struct Adjustments<'a> {
    /// The number of prompt tokens at the start of the history.
    pub prompt: usize,
    /// Pairs of a token and the bias to add to its logit.
    pub bias: &'a [(u32, f32)],
    /// Tokens that are never sampled.
    pub suppressed: &'a [u32],
    /// The grammar's mask: one bit per token, starting at the lowest bit of the first word. Only
    /// tokens whose bit is set can be sampled.
    pub allowed: Option<&'a [u32]>,
}

impl Adjustments<'_> {
    /// Checks that each bias is from -100 to 100, or negative infinity.
    ///
    /// # Errors
    ///
    /// [`SamplingError::Setting`], for the first bias that is out of range.
    pub fn validate_bias(bias: &[(u32, f32)]) -> Result<(), SamplingError> {
        let is_valid = |value: f32| value.abs() <= 100.0 || value == f32::NEG_INFINITY;
        let expected = "from -100 to 100, or negative infinity";
        let wrong = bias.iter().find(|&&(_, value)| !is_valid(value));
        wrong.map_or(Ok(()), |&(_, value)| {
            Err(SamplingError::Setting { name: "logit_bias", value, expected })
        })
    }

    /// The logits to draw from, which are in `scratch` if they differ.
    pub(super) fn apply<'a>(
        &self,
        settings: &Sampling,
        logits: &'a [f32],
        history: &[u32],
        scratch: &'a mut Vec<f32>,
    ) -> &'a [f32] {
        let penalizes = settings.repetition_penalty != 1.0 || settings.penalizes_reply();
        let lists_none = self.bias.is_empty() && self.suppressed.is_empty();
        if !penalizes && lists_none && self.allowed.is_none() {
            return logits;
        }
        logits.clone_into(scratch);
        if penalizes {
            self.penalize(settings, logits, history, scratch);
        }
        let bans = self.suppressed.iter().map(|&token| (token, f32::NEG_INFINITY));
        for (token, bias) in self.bias.iter().copied().chain(bans) {
            scratch.get_mut(token as usize).into_iter().for_each(|logit| *logit += bias);
        }
        if let Some(allowed) = self.allowed {
            mask(scratch, allowed);
        }
        scratch
    }

    fn penalize(&self, settings: &Sampling, logits: &[f32], history: &[u32], out: &mut [f32]) {
        let Sampling { repetition_penalty: factor, repetition_window: recent, .. } = *settings;
        let generated = history.len().saturating_sub(self.prompt);
        let last = |count: usize| {
            let tokens = history.iter().rev().take(count).map(|&token| token as usize);
            tokens.filter(|&token| token < logits.len())
        };
        // The repetition and presence penalties apply once per distinct token, so each pass starts
        // from the original logit. Each covers a suffix of the history. The longer suffix is done
        // first, and then the shorter one, whose tokens get both penalties.
        for count in [recent.max(generated), recent.min(generated)] {
            let factor = if count <= recent { factor } else { 1.0 };
            let presence = if count <= generated { settings.presence_penalty } else { 0.0 };
            for (token, logit) in last(count).map(|token| (token, logits[token])) {
                out[token] = if logit < 0.0 { logit * factor } else { logit / factor } - presence;
            }
        }
        last(generated).for_each(|token| out[token] -= settings.frequency_penalty);
    }
}

fn mask(logits: &mut [f32], allowed: &[u32]) {
    let words = allowed.iter().copied().chain(std::iter::repeat(0));
    for (row, word) in logits.chunks_mut(u32::BITS as usize).zip(words) {
        if word == 0 {
            row.fill(f32::NEG_INFINITY);
            continue;
        }
        // Most words are nearly full, or empty.
        let mut refused = !word;
        while let Some(logit) = row.get_mut(refused.trailing_zeros() as usize) {
            *logit = f32::NEG_INFINITY;
            refused &= refused - 1;
        }
    }
}
