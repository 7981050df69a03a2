//! Replies that are observed as Rust values, and tools that are systems.

use std::any::{TypeId, type_name};

use bevy_app::App;
use bevy_ecs::prelude::*;
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Prompt,
    conversations::calls::ToolSystems,
    live_reply::{ReplyType, ReplyTypes},
};
use crate::{Completion, Conversation, Grammar, Result, ToolCall, engine::typed::tools::result_of};

/// A type that a model can reply with. Use `#[derive(Deserialize, JsonSchema)]` to get this trait.
pub trait TypedReply: JsonSchema + DeserializeOwned + Send + Sync + 'static {}

impl<T: JsonSchema + DeserializeOwned + Send + Sync + 'static> TypedReply for T {}

/// A reply deserialized as a `T`. It is triggered just before the reply's [`ReplyFinished`](crate::ReplyFinished).
///
/// A reply that was cut off by a length limit or a model switch triggers
/// [`ReplyFailed`](crate::ReplyFailed) instead of either event.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Replied<T: TypedReply> {
    /// The conversation, or the question.
    pub entity: Entity,
    /// What the model wrote.
    pub value: T,
}

/// The conversation that made the current tool call. This resource exists only while a tool's system runs.
#[derive(Resource, Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToolCaller(pub Entity);

/// Registers reply types and tools with an [`App`].
pub trait GanglionAppExt {
    /// Registers `T`, so that prompts can [expect](Prompt::expecting) it. Every conversation reply that
    /// follows [`Grammar::of::<T>`] then triggers a [`Replied<T>`], even after a restore.
    fn add_reply_type<T: TypedReply>(&mut self) -> &mut Self;

    /// Registers `system` as the handler of [the tool](Conversation::with_typed_tool) whose arguments are an `A`.
    ///
    /// It runs for each call, and no [`ToolCalled`](crate::ToolCalled) is triggered. Its output is sent
    /// to the model, a string as it is and anything else as JSON, and the model replies again.
    ///
    /// It runs only for conversations that offer the tool. The resource [`ToolCaller`] names the conversation.
    fn add_tool<A, R, M>(&mut self, system: impl IntoSystem<In<A>, R, M> + 'static) -> &mut Self
    where
        A: JsonSchema + DeserializeOwned + 'static,
        R: Serialize + 'static;
}

impl GanglionAppExt for App {
    fn add_reply_type<T: TypedReply>(&mut self) -> &mut Self {
        let own =
            ReplyType { id: TypeId::of::<T>(), grammar: Grammar::of::<T>(), deliver: deliver::<T> };
        self.world_mut().get_resource_or_init::<ReplyTypes>().0.push(own);
        self
    }

    fn add_tool<A, R, M>(&mut self, system: impl IntoSystem<In<A>, R, M> + 'static) -> &mut Self
    where
        A: JsonSchema + DeserializeOwned + 'static,
        R: Serialize + 'static,
    {
        let mut system = IntoSystem::into_system(system);
        system.initialize(self.world_mut());
        let run = move |world: &mut World, entity: Entity, call: &ToolCall| {
            let conversation = world.get::<Conversation>(entity).filter(|it| it.offers(call));
            let Some(choice) = conversation.map(Conversation::next_tool_choice) else {
                return false;
            };
            world.insert_resource(ToolCaller(entity));
            let result = result_of(call, |arguments| {
                system.run_without_applying_deferred(arguments, world).map_err(|cause| {
                    log::error!("the tool `{}` could not be run: {cause}", type_name::<A>());
                    "the tool is not available.".into()
                })
            });
            world.remove_resource::<ToolCaller>();
            // Send the result before applying the system's commands, so that a save among them sees the
            // call as answered.
            world.trigger(Prompt::tool(entity, call, result).with_tool_choice(choice));
            system.apply_deferred(world);
            true
        };
        let mut tools = self.world_mut().get_resource_or_init::<ToolSystems>();
        tools.0.insert(A::schema_name().into(), Box::new(run));
        self
    }
}

impl Prompt {
    /// Constrains the reply to the JSON of a `T`, which then arrives as a [`Replied<T>`]. The type must
    /// be [registered](GanglionAppExt::add_reply_type) with the app.
    #[must_use]
    pub fn expecting<T: TypedReply>(mut self) -> Self {
        self.reply_type = Some((TypeId::of::<T>(), type_name::<T>()));
        self
    }
}

pub(super) fn deliver<T: TypedReply>(
    world: &mut World,
    entity: Entity,
    reply: &Completion,
) -> Result<()> {
    reply.parse::<T>().map(|value| world.trigger(Replied { entity, value }))
}
