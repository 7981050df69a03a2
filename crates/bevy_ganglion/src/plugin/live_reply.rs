//! One reply, from its request to its last event.

use std::{
    any::TypeId,
    task::{Poll, ready},
};

use bevy_ecs::prelude::*;

use super::{
    ReplyFailed, ReplyFinished, ReplyText, ReplyThinking, announce,
    models::{Models, submission::Submission},
};
use crate::{Completion, Error, ErrorKind, Grammar, Request, Result, Turn};

/// The maximum number of tokens that one system processes per frame. The rest wait in their channels.
pub const TOKENS_PER_FRAME: usize = 1024;
/// What starting or ending a reply counts as, in tokens.
pub const REPLY_COST: usize = 32;

/// A reply that has been asked for. Dropping it cancels the reply.
#[derive(Debug)]
pub struct LiveReply {
    submission: Submission<Request>,
    is_stopped: bool,
}

/// Reads a reply as some type, and triggers the event for that.
pub type Deliver = fn(&mut World, Entity, &Completion) -> Result<()>;

/// The types that replies can be asked for in.
///
/// A reply's type is recognised by its grammar, so a saved conversation needs no extra field for a typed prompt.
#[derive(Resource, Default)]
pub struct ReplyTypes(pub Vec<ReplyType>);

pub struct ReplyType {
    pub id: TypeId,
    pub grammar: Result<Grammar>,
    pub deliver: Deliver,
}

impl ReplyTypes {
    pub fn for_grammar(&self, grammar: Option<&ganglion_text::Grammar>) -> Option<Deliver> {
        let follows =
            |it: &&ReplyType| it.grammar.as_ref().is_ok_and(|own| Some(&own.0) == grammar);
        self.0.iter().find(follows).map(|it| it.deliver)
    }
}

impl LiveReply {
    pub fn new(request: Request) -> Self {
        Self { submission: Submission::new(request), is_stopped: false }
    }

    /// Hands it to the model now, if that is ready.
    pub fn send(&mut self, entity: Entity, models: &Models) {
        _ = self.submission.poll(models.of(entity));
    }

    pub fn so_far(&self) -> Option<&Completion> {
        self.submission.running().map(|reply| &reply.so_far)
    }

    /// The lengths of its thinking and its answer.
    pub fn lengths(&self) -> [usize; 2] {
        self.so_far().map_or([0; 2], |reply| [reply.thinking.len(), reply.text.len()])
    }

    pub fn stop(&mut self) {
        self.is_stopped = true;
        self.submission.running().into_iter().for_each(|reply| reply.canceller().cancel());
    }

    /// Takes in what has arrived, within the frame's `allowance` of tokens, and announces the text.
    /// At the end it gives what was said, and the outcome.
    pub fn advance(
        &mut self,
        entity: Entity,
        models: &Models,
        allowance: &mut usize,
        commands: &mut Commands,
    ) -> Poll<(Turn, Result<Completion>)> {
        if self.is_stopped && self.so_far().is_none() {
            return Poll::Ready((Turn::assistant(""), Ok(Completion::cancelled())));
        }
        // After a model switch, restart the reply only if the app has received none of its text.
        let [thought, said] = self.lengths();
        if !self.is_stopped && thought + said == 0 {
            self.submission.follow_switch();
        }
        let reply = match ready!(self.submission.poll(models.of(entity))) {
            Ok(reply) => reply,
            Err(error) => return Poll::Ready((Turn::assistant(""), Err(error))),
        };
        let mut has_ended = false;
        while *allowance > 0
            && !has_ended
            && let Poll::Ready(piece) = reply.try_next()
        {
            (has_ended, *allowance) = (piece.is_none(), *allowance - 1);
        }
        let news = |all: &str, old: usize| (all.len() > old).then(|| all[old..].to_owned());
        if let Some(text) = news(&reply.so_far.thinking, thought) {
            announce(commands, ReplyThinking { entity, text });
        }
        if let Some(text) = news(&reply.so_far.text, said) {
            announce(commands, ReplyText { entity, text });
        }
        if has_ended { self.end() } else { Poll::Pending }
    }

    fn end(&mut self) -> Poll<(Turn, Result<Completion>)> {
        let Some(reply) = self.submission.withdraw() else { return Poll::Pending };
        match (reply.so_far.turn(), reply.finish()) {
            // A lower budget has shortened the context since, so more of a history is to be left out.
            (_, Err(error)) if matches!(error.kind(), ErrorKind::PromptTooLong { .. }) => {
                Poll::Pending
            }
            outcome => Poll::Ready(outcome),
        }
    }
}

/// Triggers the last events of a reply that has not failed: its value if it is typed, and its end.
pub fn announce_end(
    commands: &mut Commands,
    entity: Entity,
    completion: Completion,
    typed: Option<Deliver>,
) {
    commands.queue(move |world: &mut World| {
        let typed = typed.filter(|_| world.get_entity(entity).is_ok());
        match typed.map_or(Ok(()), |deliver| deliver(world, entity, &completion)) {
            Ok(()) => announce(&mut world.commands(), ReplyFinished { entity, completion }),
            Err(error) => announce_failure(&mut world.commands(), entity, error, None),
        }
    });
}

pub fn announce_failure(commands: &mut Commands, entity: Entity, error: Error, turn: Option<Turn>) {
    announce(commands, ReplyFailed { entity, error, turn });
}
