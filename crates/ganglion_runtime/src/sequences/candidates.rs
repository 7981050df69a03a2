//! A best-of-N request: what its candidates have written, until it is known which is the likeliest.
//!
//! Each candidate is an ordinary sequence. It reports to this request instead of to the caller, so the code
//! that batches, drafts, evicts or ends sequences needs no special case for it.

use std::sync::Weak;

use async_channel::{Receiver, Sender, unbounded};
use bevy_ecs::prelude::*;
use ganglion_text::{GrammarError, ThinkingAndCalls};

use crate::{Candidate, Error, FinishReason, Update, Usage};

/// On an entity of its own, which outlives the candidates' replies.
#[derive(Component)]
pub(crate) struct BestOf {
    /// The channel to the caller.
    pub updates: Sender<Update>,
    /// The conversation that the winner's KV cache is kept for.
    pub owner: Weak<()>,
    /// How many candidates there are to be.
    pub count: usize,
    /// Holds only the first candidate until the prompt has been computed.
    pub contenders: Vec<Contender>,
}

/// On a best-of request's first candidate, until the others have been forked from it.
#[derive(Component)]
pub(crate) struct Forks {
    pub best_of: Entity,
}

pub(crate) struct Contender {
    pub sequence: Entity,
    news: Receiver<Update>,
    seed: u64,
    tokens: Vec<u32>,
    /// All its text, and how much of that has been passed on.
    text: String,
    sent: usize,
    /// All its thinking and calls, and those that have not been passed on.
    extras: ThinkingAndCalls,
    unsent: ThinkingAndCalls,
    /// The sum over its tokens.
    log_probability: f64,
    end: Option<(FinishReason, Box<Usage>)>,
    /// Why it is disqualified, if its output does not fit the request's schema.
    fault: Option<Error>,
}

impl Contender {
    pub fn has_ended(&self) -> bool {
        self.end.is_some() || self.fault.is_some()
    }

    fn mean_log_probability(&self) -> f64 {
        self.log_probability / self.tokens.len() as f64
    }
}

impl BestOf {
    /// Adds a candidate, and returns where its `sequence` is to send its updates.
    pub fn enter(&mut self, sequence: Entity, seed: u64) -> Sender<Update> {
        let (updates, news) = unbounded();
        self.contenders.push(Contender {
            sequence,
            news,
            seed,
            tokens: Vec::new(),
            text: String::new(),
            sent: 0,
            extras: ThinkingAndCalls::default(),
            unsent: ThinkingAndCalls::default(),
            log_probability: 0.0,
            end: None,
            fault: None,
        });
        updates
    }

    /// Receives the candidates' updates, and returns whether any has just ended.
    ///
    /// A schema violation depends on the seed, so it only disqualifies that candidate. The request fails if
    /// no candidate is left.
    pub fn listen(&mut self) -> Result<bool, Error> {
        let mut any_ended = false;
        for contender in &mut self.contenders {
            while let Ok(update) = contender.news.try_recv() {
                match update {
                    Update::Token { id, ref text, ref extras, score, .. } => {
                        contender.log_probability += score.map_or(0.0, f64::from);
                        contender.tokens.push(id);
                        contender.text.push_str(text);
                        contender.extras.append(extras);
                        // A sole candidate is certain to win, so it can stream.
                        if self.count == 1 {
                            contender.sent = contender.text.len();
                            _ = self.updates.send_blocking(update);
                        } else {
                            contender.unsent.append(extras);
                        }
                    }
                    Update::Finished { text, extras, reason, usage } => {
                        contender.extras.append(&extras);
                        contender.unsent.append(&extras);
                        contender.text.push_str(&text);
                        (contender.end, any_ended) = (Some((reason, usage)), true);
                    }
                    Update::Failed(error @ Error::Grammar(GrammarError::Broken(_))) => {
                        (contender.fault, any_ended) = (Some(error), true);
                    }
                    Update::Failed(error) => return Err(error),
                    Update::Logits { .. } | Update::Judged { .. } | Update::Vector(_) => {}
                }
            }
        }
        let are_all_out = self.contenders.iter().all(|contender| contender.fault.is_some());
        let first = self.contenders.first_mut().filter(|_| are_all_out);
        first.and_then(|first| first.fault.take()).map_or(Ok(any_ended), Err)
    }

    /// The likeliest of those that have ended, and the first among equals.
    pub fn leader(&self) -> Option<usize> {
        let mean = |index: usize| self.contenders[index].mean_log_probability();
        let ended =
            (0..self.contenders.len()).filter(|&index| self.contenders[index].end.is_some());
        ended.reduce(|best, index| if mean(index) > mean(best) { index } else { best })
    }

    /// Sends the last updates, once every candidate has ended.
    pub fn announce(&mut self, winner: usize) {
        let Some((reason, usage)) = self.outcome(winner) else { return };
        let Contender { text, sent, unsent, .. } = &self.contenders[winner];
        let (text, extras) = (text[*sent..].to_owned(), unsent.clone());
        let winner = self.contenders[..winner].iter().filter(|it| it.fault.is_none()).count();
        let candidates = self.contenders.drain(..).filter_map(|contender| {
            let mean_log_probability = contender.mean_log_probability();
            let Contender { seed, tokens, text, extras, end, .. } = contender;
            let (reason, _) = end.filter(|_| !tokens.is_empty())?;
            let ThinkingAndCalls { thinking, tool_calls, .. } = extras;
            let finish_reason = reason.given_calls(&tool_calls);
            Some(Candidate {
                seed,
                text,
                thinking,
                tool_calls,
                tokens,
                finish_reason,
                mean_log_probability,
            })
        });
        let candidates: Vec<_> = candidates.collect();
        if !candidates.is_empty() {
            _ = self.updates.send_blocking(Update::Judged { candidates, winner });
        }
        _ = self.updates.send_blocking(Update::Finished {
            text,
            extras,
            reason,
            usage: Box::new(usage),
        });
    }

    /// Why the request as a whole ended, and what it took.
    fn outcome(&self, winner: usize) -> Option<(FinishReason, Usage)> {
        let (mut reason, mut total) =
            self.contenders[winner].end.as_ref().map(|(reason, usage)| (*reason, **usage))?;
        let dropped = self.contenders.iter().filter(|contender| contender.fault.is_some());
        total.discarded_tokens += dropped.map(|contender| contender.tokens.len()).sum::<usize>();
        let losers = self.contenders.iter().enumerate().filter(|&(index, _)| index != winner);
        for (own_reason, usage) in losers.filter_map(|(_, contender)| contender.end.as_ref()) {
            // One that was cut short might have won.
            if *own_reason == FinishReason::Cancelled {
                reason = FinishReason::Cancelled;
            }
            total.discarded_tokens += usage.generated_tokens.saturating_sub(1);
            total.drafted_tokens += usage.drafted_tokens;
            total.accepted_tokens += usage.accepted_tokens;
            // All began to decode in one step, so the last to end has seen the whole of it.
            total.decode_time = total.decode_time.max(usage.decode_time);
            if usage.lifetime.weight_bytes > total.lifetime.weight_bytes {
                (total.decode, total.lifetime) = (usage.decode, usage.lifetime);
            }
        }
        Some((reason, total))
    }
}
