//! From a prompt to a message in the history.

use std::{collections::VecDeque, sync::Arc, task::Poll};

use bevy_ecs::prelude::*;

use super::{
    Ganglion, Prompt, ReplyFailed, ReplyFinished, ReplyText, ReplyThinking, StopReply, announce,
    calls::announce_calls,
    host::{Answer, Host, Job},
    saves::Restore,
};
use crate::{
    Completion, Conversation, Error, ErrorKind, Reply, Request, Result, ToolCall, Turn,
    conversation::{QueuedPrompt, ReplySettings},
};

/// The most tokens that one frame takes in. The rest wait in their channels.
const TOKENS_PER_FRAME: usize = 1024;
/// What starting or ending a reply counts as, in tokens.
const REPLY_COST: usize = 32;

/// What the plugin is doing for a [`Conversation`], which brings this component with it.
#[derive(Component, Debug, Default)]
pub struct ReplyState {
    live: Option<Live>,
    /// In the order that they were asked for. No reply starts until they have landed.
    pub(super) restores: VecDeque<Restore>,
    /// Calls that are in the history, and that the app has yet to be told of.
    pub(super) unannounced: VecDeque<ToolCall>,
    /// Whether a reply has ended whose last event is still to come. The next does not start before.
    is_ending: bool,
}

#[derive(Debug)]
struct Live {
    phase: Phase,
    /// What the prompt added to the history.
    turn: Option<Turn>,
    settings: Arc<ReplySettings>,
    is_stopped: bool,
}

#[derive(Debug)]
enum Phase {
    Starting(Answer<Reply>),
    Streaming(Box<Reply>),
    Ended(Box<Result<Completion>>),
}

impl ReplyState {
    /// Whether a reply has been asked for, and has not ended.
    pub fn is_replying(&self) -> bool {
        self.live.is_some()
    }

    /// The answer of that reply so far.
    pub fn text(&self) -> &str {
        self.reply().map_or("", Reply::text)
    }

    /// What the model has thought for it so far.
    pub fn thinking(&self) -> &str {
        self.reply().map_or("", |reply| &reply.aside().thinking)
    }

    /// That reply so far, as a turn.
    pub(super) fn turn(&self) -> Turn {
        self.live.as_ref().map_or_else(|| Turn::assistant(""), Live::said)
    }

    fn reply(&self) -> Option<&Reply> {
        self.live.as_ref()?.reply()
    }

    /// The prompt that would start the reply again, if one is under way that nobody has stopped.
    pub(super) fn owed_reply(&self) -> Option<QueuedPrompt> {
        let live = self.live.as_ref().filter(|live| !live.is_stopped)?;
        Some(QueuedPrompt { turn: None, settings: Arc::clone(&live.settings) })
    }

    pub(super) fn stop(&mut self) {
        let Some(live) = &mut self.live else { return };
        live.is_stopped = true;
        match &live.phase {
            Phase::Starting(_) => live.phase = Phase::Ended(Box::new(Ok(Completion::cancelled()))),
            Phase::Streaming(reply) => reply.canceller().cancel(),
            Phase::Ended(_) => {}
        }
    }

    fn can_start(&self, conversation: &Conversation) -> bool {
        let is_busy = self.live.is_some() || self.is_ending || !self.restores.is_empty();
        !is_busy && !conversation.waiting.is_empty()
    }

    fn start(&mut self, conversation: &mut Conversation, host: &Host) {
        let Some(QueuedPrompt { turn, settings }) = conversation.waiting.pop_front() else {
            return;
        };
        if let Some(turn) = &turn {
            conversation.push(turn.clone());
            if conversation.lacks_results() {
                return;
            }
        }
        let request = Box::new(Request::conversation(&conversation.under((*settings).clone())));
        let phase = Phase::Starting(host.ask(|answer| Job::Reply(request, answer)));
        self.live = Some(Live { phase, turn, settings, is_stopped: false });
    }

    /// Puts the reply that has ended into the history, and then tells of its calls and of its end.
    fn end(&mut self, entity: Entity, conversation: &mut Conversation, commands: &mut Commands) {
        let Some(live) = self.live.take() else { return };
        let calls = live.reply().map_or(Vec::new(), |reply| reply.aside().tool_calls.clone());
        let outcome = live.end(entity, conversation);
        if !calls.is_empty() {
            // A save by an older release can hold the result of a call whose reply it still owes.
            let open = conversation.open_calls();
            self.unannounced.extend(calls.into_iter().filter(|call| open.contains(call)));
            self.is_ending = true;
            commands.queue(move |world: &mut World| {
                announce_calls(world, entity);
                world.get_mut::<Self>(entity).into_iter().for_each(|mut it| it.is_ending = false);
            });
        }
        match outcome {
            Some(Ok(finished)) => announce(commands, finished),
            Some(Err(failed)) => announce(commands, failed),
            None => {}
        }
    }
}

impl Live {
    fn reply(&self) -> Option<&Reply> {
        match &self.phase {
            Phase::Streaming(reply) => Some(reply),
            _ => None,
        }
    }

    fn said(&self) -> Turn {
        self.reply().map_or_else(|| Turn::assistant(""), Reply::turn)
    }

    /// The lengths of its thinking, its answer and its list of calls.
    fn progress(&self) -> [usize; 3] {
        self.reply().map_or([0; 3], |reply| {
            [reply.aside().thinking.len(), reply.text().len(), reply.aside().tool_calls.len()]
        })
    }

    /// Announces what has come since an earlier [`progress`](Self::progress).
    fn report(&self, [thought, said, _]: [usize; 3], entity: Entity, commands: &mut Commands) {
        let Some(reply) = self.reply() else { return };
        let news = |all: &str, old: usize| (all.len() > old).then(|| all[old..].to_owned());
        if let Some(text) = news(&reply.aside().thinking, thought) {
            announce(commands, ReplyThinking { entity, text });
        }
        if let Some(text) = news(reply.text(), said) {
            announce(commands, ReplyText { entity, text });
        }
    }

    /// Takes in what has arrived, within the frame's allowance.
    fn poll(&mut self, allowance: &mut usize) -> Poll<()> {
        while *allowance > 0 {
            match &mut self.phase {
                Phase::Starting(answer) => match answer.take() {
                    None => break,
                    Some(Ok(reply)) => self.phase = Phase::Streaming(Box::new(reply)),
                    Some(Err(error)) => self.phase = Phase::Ended(Box::new(Err(error))),
                },
                Phase::Streaming(reply) => match reply.try_next() {
                    Poll::Pending => break,
                    Poll::Ready(Some(_)) => *allowance -= 1,
                    Poll::Ready(None) => return Poll::Ready(()),
                },
                Phase::Ended(_) => return Poll::Ready(()),
            }
        }
        Poll::Pending
    }

    /// Puts a reply that has ended into the history, and returns its last event, unless it is to
    /// be tried again.
    fn end(
        self,
        entity: Entity,
        conversation: &mut Conversation,
    ) -> Option<Result<ReplyFinished, ReplyFailed>> {
        let (said, has_begun) = (self.said(), self.progress() != [0; 3]);
        let had_fitted = matches!(self.phase, Phase::Streaming(_)) && !self.is_stopped;
        let result = match self.phase {
            Phase::Starting(_) => Ok(Completion::cancelled()),
            Phase::Streaming(reply) => reply.finish(),
            Phase::Ended(result) => *result,
        };
        let mut turn = None;
        if result.is_ok() || has_begun {
            // Even an empty one, since templates insist that roles alternate.
            conversation.push_reply(said);
        } else if self.turn.is_some() {
            turn = conversation.messages_mut().pop_if(|last| Some(&*last) == self.turn.as_ref());
        }
        match result {
            Ok(completion) => Some(Ok(ReplyFinished { entity, completion })),
            // A lower budget has shortened the context since, so more of the history is left out.
            Err(error) if had_fitted && matches!(error.kind(), ErrorKind::PromptTooLong { .. }) => {
                conversation.waiting.push_front(QueuedPrompt { turn, settings: self.settings });
                None
            }
            Err(error) => Some(Err(ReplyFailed { entity, error, turn })),
        }
    }
}

pub(super) fn on_prompt(
    prompt: On<Prompt>,
    ganglion: If<Res<Ganglion>>,
    mut conversations: Query<(&mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let (entity, turn) = (prompt.entity, prompt.turn.clone());
    let Ok((mut conversation, mut state)) = conversations.get_mut(entity) else {
        return commands.trigger(ReplyFailed { entity, error: no_conversation(entity), turn });
    };
    turn.iter().for_each(|turn| conversation.close_call(turn));
    let settings = Arc::new(conversation.settings());
    conversation.waiting.push_back(QueuedPrompt { turn, settings });
    if state.can_start(&conversation) {
        state.start(&mut conversation, &ganglion.host);
    }
}

pub(super) fn on_stop(stop: On<StopReply>, mut states: Query<&mut ReplyState>) {
    if let Ok(mut state) = states.get_mut(stop.entity) {
        state.stop();
    }
}

/// A conversation that is removed or replaced takes its reply with it.
pub(super) fn on_discard(discard: On<Discard<Conversation>>, mut states: Query<&mut ReplyState>) {
    if let Ok(mut state) = states.get_mut(discard.entity) {
        *state = ReplyState::default();
    }
}

pub(super) fn advance(
    ganglion: Res<Ganglion>,
    mut conversations: Query<(Entity, &mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let mut allowance = TOKENS_PER_FRAME;
    for (entity, mut conversation, mut state) in &mut conversations {
        if allowance == 0 {
            break;
        }
        // Polling changes nothing that a user can see, unless text comes.
        let Some(live) = &mut state.bypass_change_detection().live else {
            if state.can_start(&conversation) {
                state.start(&mut conversation, &ganglion.host);
                allowance = allowance.saturating_sub(REPLY_COST);
            }
            continue;
        };
        let shown = live.progress();
        let has_ended = live.poll(&mut allowance).is_ready();
        if live.progress() != shown {
            live.report(shown, entity, &mut commands);
            state.set_changed();
        }
        if has_ended {
            state.end(entity, &mut conversation, &mut commands);
            allowance = allowance.saturating_sub(REPLY_COST);
        }
    }
}

pub(super) fn no_conversation(entity: Entity) -> Error {
    let message = format!("entity {entity} has no `Conversation`: insert one first");
    Error::new(ErrorKind::InvalidInput, message)
}
