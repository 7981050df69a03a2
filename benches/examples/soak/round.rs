//! One round: every conversation from its first turn to its last.
//!
//! What is asked is the same in each round. Who goes with whom, their priorities, and where they
//! are cancelled, saved or given another budget are drawn from the seed.

use std::{fmt, thread, time::Duration};

use bevy_ganglion::{Reply, RestoredCache, prelude::*};
use ganglion_benches::{Dice, Outcome, conversations, prose};
use tempfile::TempDir;

use crate::transcript::Transcript;

const FOLLOW_UPS: [&str; 3] =
    ["Tell me more.", "Now say that in French.", "Forget that. Which of those is about the sea?"];
const MAX_AT_ONCE: usize = 5;

pub struct Soak<'a> {
    engine: &'a Engine,
    /// The lowest and the highest.
    budgets: (Bytes, Bytes),
    dice: Dice,
    folder: TempDir,
    transcript: Transcript,
    /// How long the last reply took to its first token.
    prefill_time: Duration,
    pub tally: Tally,
}

#[derive(Default)]
pub struct Tally {
    finished: usize,
    cancelled: usize,
    tokens: usize,
    budgets: usize,
    restored: usize,
    restored_caches: usize,
}

struct Speaker {
    number: usize,
    turn: usize,
    conversation: Conversation,
}

impl Speaker {
    /// From two turns to four, of which some open with a long text.
    fn cast(context: usize) -> Vec<Self> {
        let speaker = |(number, mut conversation): (usize, Conversation)| {
            conversation.max_tokens = Some([24, 96, 48][number % 3].min(context / 8));
            conversation.ignore_end = number % 2 == 0;
            if number % 3 == 2 {
                conversation.push(Turn::assistant("Is there anything else?"));
                conversation.push(Turn::user(prose(context * number / 8)));
            }
            Self { number, turn: 0, conversation }
        };
        conversations(0).into_iter().enumerate().map(speaker).collect()
    }

    fn request(&self) -> Request {
        let request = Request::conversation(&self.conversation);
        if self.is_best_of() { request.best_of(3) } else { request }
    }

    fn is_best_of(&self) -> bool {
        (self.number + self.turn) % 5 == 4
    }

    /// Takes in a reply, and says whether there is another turn.
    fn go_on(&mut self, reply: Turn) -> bool {
        self.conversation.push(reply);
        self.conversation
            .push(Turn::user(FOLLOW_UPS[(self.number + self.turn) % FOLLOW_UPS.len()]));
        self.turn += 1;
        self.turn < 2 + self.number / 3
    }
}

impl<'a> Soak<'a> {
    pub fn new(engine: &'a Engine, least: Bytes, seed: u64) -> Outcome<Self> {
        Ok(Self {
            engine,
            budgets: (least, engine.memory()),
            dice: Dice::new(seed),
            folder: tempfile::tempdir()?,
            transcript: Transcript::default(),
            prefill_time: Duration::ZERO,
            tally: Tally::default(),
        })
    }

    pub fn compared(&self) -> usize {
        self.transcript.compared
    }

    pub fn round(&mut self) -> Outcome {
        let mut waiting = Speaker::cast(self.engine.context());
        while !waiting.is_empty() {
            let mut wave = Vec::new();
            for _ in 0..waiting.len().min(1 + self.dice.below(MAX_AT_ONCE)) {
                let speaker = waiting.swap_remove(self.dice.below(waiting.len()));
                let priority =
                    [Priority::Low, Priority::Normal, Priority::High][self.dice.below(3)];
                wave.push((self.engine.generate(speaker.request().priority(priority))?, speaker));
            }
            for (reply, speaker) in &mut wave {
                self.disturb(reply, speaker)?;
            }
            for (reply, speaker) in wave {
                waiting.extend(self.hear(reply, speaker)?);
            }
        }
        Ok(())
    }

    /// May cancel the reply or change the budget, in its prefill or after some of its tokens.
    fn disturb(&mut self, reply: &mut Reply, speaker: &Speaker) -> Outcome {
        let cancels = match self.dice.below(4) {
            0 => true,
            1 => false,
            _ => return Ok(()),
        };
        // A best-of shows nothing until it is over.
        if speaker.is_best_of() || self.dice.below(3) == 0 {
            thread::sleep(self.prefill_time * self.dice.below(16) as u32 / 10);
        } else {
            let tokens = self.dice.below(speaker.conversation.max_tokens.unwrap_or(1));
            reply.take(tokens).for_each(drop);
        }
        if cancels {
            reply.canceller().cancel();
            return Ok(());
        }
        let (low, high) = self.budgets;
        let eighths = [0, 2, 4, 8, 8][self.dice.below(5)];
        self.tally.budgets += 1;
        Ok(self.engine.set_memory(Bytes(low.0 + (high.0 - low.0) * eighths / 8))?)
    }

    /// Waits for a reply, and returns its speaker if that has more to ask. One that was cancelled
    /// asks the same again.
    fn hear(&mut self, reply: Reply, mut speaker: Speaker) -> Outcome<Option<Speaker>> {
        let reply = reply.finish()?;
        self.transcript.check(speaker.number, speaker.turn, &reply)?;
        self.tally.tokens += reply.tokens.len();
        if reply.finish_reason == FinishReason::Cancelled {
            self.tally.cancelled += 1;
            return Ok(Some(speaker));
        }
        self.tally.finished += 1;
        self.prefill_time = reply.usage.prefill_time();
        if !speaker.go_on(reply.turn()) {
            return Ok(None);
        }
        if self.dice.below(4) == 0 {
            let path = self.folder.path().join("saved.chat");
            self.engine.save(&speaker.conversation, &path)?;
            let restored = self.engine.restore(&path)?;
            if matches!(restored.cache, RestoredCache::Damaged | RestoredCache::OtherModel) {
                return Err(format!("a cache that was just saved is {:?}", restored.cache).into());
            }
            self.tally.restored += 1;
            self.tally.restored_caches +=
                usize::from(matches!(restored.cache, RestoredCache::Loaded { .. }));
            speaker.conversation = restored.conversation;
        }
        Ok(Some(speaker))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { finished, cancelled, tokens, budgets, restored, restored_caches } = self;
        write!(f, "{finished} replies finished and {cancelled} cancelled, {tokens} tokens, ")?;
        write!(
            f,
            "{budgets} budgets set, {restored} saves restored ({restored_caches} with a cache)"
        )
    }
}
