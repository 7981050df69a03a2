//! From a prompt to a message in the history.

pub(super) mod calls;
pub(super) mod saves;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    task::Poll,
};

use bevy_ecs::prelude::*;

use super::{
    Prompt, ReplyFailed, StopReply,
    live_reply::{
        LiveReply, REPLY_COST, ReplyTypes, TOKENS_PER_FRAME, announce_end, announce_failure,
    },
    models::Models,
};
use crate::{
    Completion, Conversation, Error, Request, Result, ToolCall, Turn,
    engine::conversation::{Overrides, QueuedPrompt, ReplySettings, UnfinishedReply},
};
use calls::announce_calls;
use saves::Restore;

/// The state of a [`Conversation`]'s current reply, for systems that poll. The plugin adds this
/// component to every conversation entity.
#[derive(Component, Debug, Default)]
pub struct ReplyState {
    live: Option<Live>,
    /// Pending restores, in request order. No reply starts until they have completed.
    restores: VecDeque<Restore>,
    /// Calls that are in the history, and that the app has yet to be told of.
    unannounced: VecDeque<ToolCall>,
    /// For each open call, by its id, the overrides of the prompt that led to it.
    call_overrides: HashMap<String, Overrides>,
    /// Whether a reply has ended whose last event is still to come. The next does not start before.
    is_ending: bool,
}

#[derive(Debug)]
struct Live {
    reply: LiveReply,
    /// What the prompt added to the history.
    turn: Option<Turn>,
    settings: Arc<ReplySettings>,
}

impl ReplyState {
    /// Whether a reply has been requested and has not yet ended.
    pub fn is_replying(&self) -> bool {
        self.live.is_some()
    }

    /// The current reply's answer so far. It is empty between replies.
    pub fn text(&self) -> &str {
        self.so_far().map_or("", |reply| &reply.text)
    }

    /// The current reply's reasoning so far. It is empty between replies.
    pub fn thinking(&self) -> &str {
        self.so_far().map_or("", |reply| &reply.thinking)
    }

    fn so_far(&self) -> Option<&Completion> {
        self.live.as_ref()?.reply.so_far()
    }

    fn stop(&mut self, conversation: &mut Conversation) {
        self.live.iter_mut().for_each(|live| live.reply.stop());
        let said = self.so_far().map_or_else(|| Turn::assistant(""), Completion::turn);
        conversation.unfinished =
            conversation.unfinished.take().and(Some(UnfinishedReply::Stopped(said)));
    }

    fn can_start(&self, conversation: &Conversation) -> bool {
        let is_busy = self.live.is_some() || self.is_ending || !self.restores.is_empty();
        !is_busy && !conversation.waiting.is_empty()
    }

    fn start(&mut self, entity: Entity, conversation: &mut Conversation, models: &Models) {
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
        let mut reply =
            LiveReply::new(Request::conversation_with(conversation, Arc::clone(&settings)));
        reply.send(entity, models);
        conversation.unfinished = Some(UnfinishedReply::Owed(Arc::clone(&settings)));
        self.live = Some(Live { reply, turn, settings });
    }

    /// Takes up a `conversation` that has come from a save, in place of the one that was here.
    fn resume(&mut self, conversation: &mut Conversation) {
        let open = conversation.open_calls();
        conversation.open_call_ids = Some(open.iter().map(|call| call.id.clone()).collect());
        conversation.is_from_save = false;
        (self.live, self.unannounced) = (None, open.into());
        self.call_overrides.clear();
    }

    /// Puts what a reply `said` into the history, and then tells of its calls and of its end.
    fn end(
        &mut self,
        entity: Entity,
        conversation: &mut Conversation,
        (said, outcome): (Turn, Result<Completion>),
        types: &ReplyTypes,
        commands: &mut Commands,
    ) {
        // Drop the request first. It shares the history, which appending would otherwise have to copy.
        let Some(Live { turn, settings, .. }) = self.live.take() else { return };
        let was_stopped =
            matches!(conversation.unfinished.take(), Some(UnfinishedReply::Stopped(_)));
        let (calls, mut handed_back) = (said.tool_calls(), None);
        if outcome.is_ok() || said != Turn::assistant("") {
            // Even an empty one, since templates insist that roles alternate.
            conversation.push_reply(said);
        } else if turn.is_some() {
            handed_back = conversation.messages_mut().pop_if(|last| Some(&*last) == turn.as_ref());
        }
        let typed = types
            .for_grammar(settings.grammar.as_ref())
            .filter(|_| calls.is_empty() && !was_stopped);
        self.call_overrides
            .extend(calls.iter().map(|call| (call.id.clone(), settings.overrides.clone())));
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
            Ok(completion) => announce_end(commands, entity, completion, typed),
            Err(error) => announce_failure(commands, entity, error, handed_back),
        }
    }
}

pub(super) fn on_prompt(
    prompt: On<Prompt>,
    models: Models,
    types: Res<ReplyTypes>,
    mut conversations: Query<(&mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let (entity, turn) = (prompt.entity, prompt.turn.clone());
    let Ok((mut conversation, mut state)) = conversations.get_mut(entity) else {
        return commands.trigger(ReplyFailed { entity, error: no_conversation(entity), turn });
    };
    let own = match prompt.overrides(&types) {
        Ok(own) => own,
        Err(error) => return commands.trigger(ReplyFailed { entity, error, turn }),
    };
    let callers = turn.as_ref().and_then(|turn| state.call_overrides.remove(turn.tool_call_id()?));
    let overrides = own.after(&callers.unwrap_or_default());
    let settings = Arc::new(overrides.over(conversation.settings()));
    turn.iter().for_each(|turn| conversation.close_call(turn));
    conversation.waiting.push_back(QueuedPrompt { turn, settings });
    if state.can_start(&conversation) && !conversation.is_from_save {
        state.start(entity, &mut conversation, &models);
    }
}

pub(super) fn on_stop(
    stop: On<StopReply>,
    mut states: Query<(&mut Conversation, &mut ReplyState)>,
) {
    if let Ok((mut conversation, mut state)) = states.get_mut(stop.entity) {
        state.stop(&mut conversation);
    }
}

/// Has every conversation come with a [`ReplyState`].
pub(super) fn require_state(world: &mut World) {
    // Bevy rejects this once an entity has had the component.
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

pub(super) fn advance_replies(
    models: Models,
    types: Res<ReplyTypes>,
    mut conversations: Query<(Entity, &mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let mut allowance = TOKENS_PER_FRAME;
    for (entity, mut conversation, mut state) in &mut conversations {
        if allowance == 0 {
            break;
        }
        if conversation.is_from_save {
            state.resume(&mut conversation);
            commands.queue(move |world: &mut World| announce_calls(world, entity));
            continue;
        }
        // Polling changes nothing that a user can see, unless text comes.
        let Some(live) = &mut state.bypass_change_detection().live else {
            conversation.bypass_change_detection().unfinished = None;
            if state.can_start(&conversation) {
                state.start(entity, &mut conversation, &models);
                allowance = allowance.saturating_sub(REPLY_COST);
            }
            continue;
        };
        let shown = live.reply.lengths();
        if let Poll::Ready(ending) =
            live.reply.advance(entity, &models, &mut allowance, &mut commands)
        {
            state.end(entity, &mut conversation, ending, &types, &mut commands);
            allowance = allowance.saturating_sub(REPLY_COST);
        } else if live.reply.lengths() != shown {
            state.set_changed();
        }
    }
}

fn no_conversation(entity: Entity) -> Error {
    let message = format!("entity {entity} has no `Conversation`: insert one first");
    Error::invalid(message)
}
