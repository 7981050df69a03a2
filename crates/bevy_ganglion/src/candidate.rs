//! The replies that a best-of-N request chose among.

use crate::{FinishReason, ToolCall};

/// One of the replies that [`Request::best_of`](crate::Request::best_of) sampled.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The seed with which a plain request gives this reply.
    pub seed: u64,
    /// Its answer, without any stop string or end token.
    pub text: String,
    /// What it thought first.
    pub thinking: String,
    /// The tools that it called.
    pub tool_calls: Vec<ToolCall>,
    /// All that it generated, with any stop string or end token. There is at least one.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The mean over its [`tokens`](Self::tokens) of the natural logarithm of their probability,
    /// by the model's own logits: before any penalty, temperature or truncation.
    pub mean_log_probability: f64,
}

impl Candidate {
    pub(crate) fn of(candidate: ganglion_runtime::Candidate) -> Self {
        let ganglion_runtime::Candidate {
            seed,
            text,
            aside,
            tokens,
            reason,
            mean_log_probability,
            ..
        } = candidate;
        let finish_reason = FinishReason::of(reason, &aside);
        let (thinking, tool_calls) = (aside.thinking, aside.tool_calls);
        Self { seed, text, thinking, tool_calls, tokens, finish_reason, mean_log_probability }
    }
}
