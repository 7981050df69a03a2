//! A running request: what it asked for, and the channel to its caller.

use std::time::{Duration, Instant};

use async_channel::Sender;
use bevy_ecs::prelude::*;

use super::{Generator, Idle, Sequence, Ticket};
use crate::{Counters, Error, FinishReason, Update, Usage, kv::KvCache, step::Throttle};

/// On every sequence that is live.
#[derive(Component)]
pub(crate) struct Reply {
    pub updates: Sender<Update>,
    pub usage: Usage,
    /// The first position whose output is wanted.
    pub first_output: usize,
    /// Whether the positions after that each take a step, as if they were being generated.
    pub is_by_token: bool,
    /// When the request began, or the last pass that gave it a token ended.
    pub clock: Instant,
    /// The model's counters at the first token.
    pub decode_from: Option<Counters>,
    /// The time from which its latest tokens count against a cap on speed, and how many they were.
    pub last_tokens: Option<(Instant, u32)>,
}

impl Reply {
    /// Sends an update, and says whether anyone is listening.
    pub fn send(&self, update: Update) -> bool {
        self.updates.send_blocking(update).is_ok()
    }

    /// When it may next advance, if its speed is capped.
    pub fn due(&self, throttle: &Throttle) -> Option<Instant> {
        let (from, tokens) = self.last_tokens?;
        from.checked_add(throttle.interval?.saturating_mul(tokens))
    }

    /// Accounts for a pass that has given logits, and returns the time since the one before.
    pub fn lap(&mut self, counters: Counters) -> Duration {
        let now = Instant::now();
        let time = now - std::mem::replace(&mut self.clock, now);
        if self.decode_from.is_some() {
            self.usage.decode_time += time;
        } else {
            (self.usage.prefill_time, self.decode_from) = (time, Some(counters));
        }
        time
    }

    /// Replaces its `kv` by a `prefix` that was computed elsewhere, if that is longer.
    pub fn start_from(&mut self, kv: &mut KvCache, prefix: KvCache) {
        if prefix.len() > kv.len() {
            if self.decode_from.is_none() {
                self.usage.reused_tokens += prefix.len() - kv.len();
            }
            *kv = prefix;
        }
    }

    /// Accounts for a cache that has been cut to `len`, once the positions before `reported` have
    /// had their logits.
    pub fn go_back(&mut self, reported: usize, len: usize) {
        self.first_output = self.first_output.max(reported);
        if self.decode_from.is_none() {
            self.usage.reused_tokens = self.usage.reused_tokens.min(len);
        }
    }

    /// Sends the last update, and leaves the sequence for a later request to reuse.
    pub fn finish(
        &self,
        mut entity: EntityCommands,
        mut generator: Option<&mut Generator>,
        reason: FinishReason,
        counters: Counters,
    ) {
        let is_reply = generator.is_some();
        let decode = counters.since(self.decode_from.unwrap_or(counters));
        let usage = Usage { decode, lifetime: counters, ..self.usage };
        let (text, extras) = generator.as_deref_mut().map(Generator::finish).unwrap_or_default();
        if let Some(error) = generator.and_then(|generator| generator.fault.take()) {
            return self.fail(entity, error);
        }
        self.send(Update::Finished { text, extras, reason, usage: Box::new(usage) });
        entity.retain::<(Sequence, Ticket)>().insert(Idle { since: Instant::now(), is_reply });
    }

    pub fn fail(&self, mut entity: EntityCommands, error: Error) {
        self.send(Update::Failed(error));
        entity.despawn();
    }
}
