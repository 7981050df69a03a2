//! From a prompt to a message in the history.

use std::{collections::VecDeque, path::PathBuf, sync::Arc, task::Poll};

use bevy_ecs::prelude::*;

use super::{
    Ganglion, Prompt, ReplyFailed, ReplyFinished, ReplyText, ReplyThinking, StopReply, ToolCalled,
    announce,
    host::{Answer, Host, Job},
};
use crate::{
    Completion, Conversation, Error, ErrorKind, Reply, Request, Restored, Result, ToolCall, Turn,
    engine::conversation::{QueuedPrompt, ReplySettings},
};

/// The most tokens that one frame takes in. The rest wait in their channels.
const TOKENS_PER_FRAME: usize = 1024;
/// What starting or ending a reply counts as, in tokens.
const REPLY_COST: usize = 32;

/// What the plugin is doing for a [`Conversation`]. It gives each of them this component.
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

/// A restore that has been asked for.
#[derive(Debug)]
pub(super) struct Restore {
    pub path: PathBuf,
    pub answer: Answer<Restored>,
    /// Saves that came after it. Made at once, they would write the old conversation over the new.
    pub saves: Vec<PathBuf>,
    /// How many of the waiting prompts came before it, and so go with the old conversation.
    pub earlier: usize,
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
        self.so_far().map_or("", |reply| &reply.text)
    }

    /// What the model has thought for it so far.
    pub fn thinking(&self) -> &str {
        self.so_far().map_or("", |reply| &reply.thinking)
    }

    /// That reply so far, as a turn.
    pub(super) fn turn(&self) -> Turn {
        self.so_far().map_or_else(|| Turn::assistant(""), Completion::turn)
    }

    fn so_far(&self) -> Option<&Completion> {
        self.live.as_ref()?.so_far()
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
        conversation.track_calls();
        let Some(QueuedPrompt { turn, settings }) = conversation.waiting.pop_front() else {
            return;
        };
        if let Some(turn) = &turn {
            conversation.push(turn.clone());
            if conversation.lacks_results() {
                return;
            }
        }
        let request = Box::new(Request::conversation_with(conversation, Arc::clone(&settings)));
        let phase = Phase::Starting(host.ask(|answer| Job::Reply(request, answer)));
        self.live = Some(Live { phase, turn, settings, is_stopped: false });
    }

    /// Puts the reply that has ended into the history, and then tells of its calls and of its end.
    fn end(&mut self, entity: Entity, conversation: &mut Conversation, commands: &mut Commands) {
        let calls = self.so_far().map_or(Vec::new(), |reply| reply.tool_calls.clone());
        let said = self.turn();
        let Some(live) = self.live.take() else { return };
        let outcome = live.end(said, entity, conversation);
        if !calls.is_empty() {
            // A restored prompt that waits may hold the result of one of them already.
            let open = conversation.open_calls();
            self.unannounced
                .extend(calls.into_iter().filter(|call| open.iter().any(|it| it.id == call.id)));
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
    fn so_far(&self) -> Option<&Completion> {
        match &self.phase {
            Phase::Streaming(reply) => Some(&reply.so_far),
            _ => None,
        }
    }

    /// The lengths of its thinking and its answer.
    fn lengths(&self) -> [usize; 2] {
        self.so_far().map_or([0; 2], |reply| [reply.thinking.len(), reply.text.len()])
    }

    /// Announces what has come since it had these [`lengths`](Self::lengths).
    fn report(&self, [thought, said]: [usize; 2], entity: Entity, commands: &mut Commands) {
        let Some(reply) = self.so_far() else { return };
        let news = |all: &str, old: usize| (all.len() > old).then(|| all[old..].to_owned());
        if let Some(text) = news(&reply.thinking, thought) {
            announce(commands, ReplyThinking { entity, text });
        }
        if let Some(text) = news(&reply.text, said) {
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

    /// Puts what a reply `said` into the history, and returns its last event, unless it is to be
    /// tried again.
    fn end(
        self,
        said: Turn,
        entity: Entity,
        conversation: &mut Conversation,
    ) -> Option<Result<ReplyFinished, ReplyFailed>> {
        let has_begun = said != Turn::assistant("");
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

/// Has every conversation come with a [`ReplyState`].
pub(super) fn require_state(world: &mut World) {
    // Bevy refuses this once an entity has had the component.
    if world.try_register_required_components::<Conversation, ReplyState>().is_err() {
        let mut spawned = world.query_filtered::<Entity, With<Conversation>>();
        let states = spawned.iter(world).map(|entity| (entity, ReplyState::default()));
        let states: Vec<_> = states.collect();
        world.insert_batch_if_new(states);
        world.add_observer(|added: On<Add<Conversation>>, mut commands: Commands| {
            commands.entity(added.entity).try_insert_if_new(ReplyState::default());
        });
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
        let shown = live.lengths();
        let has_ended = live.poll(&mut allowance).is_ready();
        if live.lengths() != shown {
            live.report(shown, entity, &mut commands);
            state.set_changed();
        }
        if has_ended {
            state.end(entity, &mut conversation, &mut commands);
            allowance = allowance.saturating_sub(REPLY_COST);
        }
    }
}

/// Triggers [`ToolCalled`] for each call that the app has not heard of.
///
/// Each call's observers have had their full effect before the next. If one asks for a restore, the
/// remaining calls wait for its outcome, since they belong to a history that may be replaced.
pub(super) fn announce_calls(world: &mut World, entity: Entity) {
    while let Some(mut state) = world.get_mut::<ReplyState>(entity)
        && state.restores.is_empty()
        && let Some(call) = state.bypass_change_detection().unannounced.pop_front()
    {
        world.trigger(ToolCalled { entity, call });
        world.flush();
    }
}

pub(super) fn no_conversation(entity: Entity) -> Error {
    let message = format!("entity {entity} has no `Conversation`: insert one first");
    Error::invalid(message)
}
