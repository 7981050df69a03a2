//! What each turn was answered with before.

use std::collections::HashMap;

use bevy_ganglion::{Completion, FinishReason};
use ganglion_benches::Outcome;

#[derive(Default)]
pub struct Transcript {
    /// By conversation, turn and candidate: the longest that each has been.
    tokens: HashMap<(usize, usize, usize), Vec<u32>>,
    /// By conversation and turn: the first that was not cancelled.
    whole: HashMap<(usize, usize), (Vec<u32>, String)>,
    /// How many replies had something to be compared with.
    pub compared: usize,
}

impl Transcript {
    /// Fails unless a finished reply is the same as before, and a cancelled one is its beginning.
    pub fn check(&mut self, conversation: usize, turn: usize, reply: &Completion) -> Outcome {
        let changed = |before: &[u32], now: &[u32]| {
            Err(format!(
                "turn {turn} of conversation {conversation} was {before:?}, and is {now:?}"
            )
            .into())
        };
        // Which of a cancelled best-of's candidates leads depends on when it was cancelled.
        let candidates = reply.candidates.iter().map(|candidate| &candidate.tokens);
        let plain = reply.candidates.is_empty().then_some(&reply.tokens);
        let mut is_compared = false;
        for (candidate, now) in candidates.chain(plain).enumerate() {
            let before = self.tokens.entry((conversation, turn, candidate)).or_default();
            is_compared |= !before.is_empty() && !now.is_empty();
            if now.starts_with(before) {
                before.clone_from(now);
            } else if !before.starts_with(now) {
                return changed(before, now);
            }
        }
        self.compared += usize::from(is_compared);

        if reply.finish_reason != FinishReason::Cancelled {
            let now = (reply.tokens.clone(), reply.text.clone());
            let before = self.whole.entry((conversation, turn)).or_insert_with(|| now.clone());
            if *before != now {
                return changed(&before.0, &now.0);
            }
        }
        Ok(())
    }
}
