//! A live request: what it asked for, and the way back to whoever asked.

use std::time::{Duration, Instant};

use async_channel::Sender;
use bevy_ecs::prelude::*;
use ganglion_text::{Aside, ReplyParser, Sampler, Sampling, StopFilter, StreamDecoder, TextModel};

use super::{Idle, Sequence, Ticket};
use crate::{Counters, Error, FinishReason, Generation, Update, Usage};

/// On every sequence that is live.
#[derive(Component)]
pub(crate) struct Reply {
    pub updates: Sender<Update>,
    pub usage: Usage,
    /// The first position that wants logits.
    pub first_output: usize,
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
        writer: Option<&mut Writer>,
        reason: FinishReason,
        counters: Counters,
    ) {
        let decode = counters.since(self.decode_from.unwrap_or(counters));
        let usage = Usage { decode, lifetime: counters, ..self.usage };
        let (text, aside) = writer.map(Writer::finish).unwrap_or_default();
        self.send(Update::Finished { text, aside, reason, usage: Box::new(usage) });
        entity.retain::<(Sequence, Ticket)>().insert(Idle { since: Instant::now() });
    }

    pub fn fail(&self, mut entity: EntityCommands, error: Error) {
        self.send(Update::Failed(error));
        entity.despawn();
    }
}

/// The sampler that every reply takes its turn with, since it has a vocabulary's worth of scratch.
#[derive(Resource)]
pub(crate) struct SharedSampler(pub Sampler);

impl Default for SharedSampler {
    fn default() -> Self {
        Self(Sampler::new(Sampling::default()))
    }
}

/// On a live sequence that generates: it chooses tokens and turns them into text.
#[derive(Clone, Component)]
pub(crate) struct Writer {
    pub sampling: Sampling,
    /// The length at which the sequence ends, unless the context does first.
    pub limit: usize,
    /// Whether its tokens' log-probabilities are wanted. Each takes a pass over the vocabulary.
    pub is_scored: bool,
    ignore_end: bool,
    decoder: StreamDecoder,
    parser: ReplyParser,
    stops: StopFilter,
}

impl Writer {
    pub fn new(generation: Generation, limit: usize) -> Self {
        let Generation { sampling, stops, ignore_end, decoder, parser, best_of, .. } = generation;
        let is_scored = best_of.is_some();
        Self {
            sampling,
            limit,
            is_scored,
            ignore_end,
            decoder,
            parser,
            stops: StopFilter::new(stops),
        }
    }

    /// The answer and the aside that `token` releases, and whether it ends the reply.
    pub fn write(&mut self, text: &TextModel, token: u32) -> (String, Aside, bool) {
        if !self.ignore_end && text.is_end(token) {
            return (String::new(), Aside::default(), true);
        }
        let parsed = self.parser.push(self.decoder.push(text, token));
        let filtered = self.stops.push(parsed.text);
        (filtered.text.to_owned(), parsed.aside, parsed.stopped || filtered.stopped)
    }

    fn finish(&mut self) -> (String, Aside) {
        let parsed = self.parser.finish(self.decoder.finish());
        (self.stops.push(parsed.text).text.to_owned() + self.stops.finish(), parsed.aside)
    }
}
