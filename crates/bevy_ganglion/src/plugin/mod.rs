//! The engine as a guest in a Bevy app.
//!
//! A frame only moves values into channels and out of them. Whatever takes time (loading,
//! templates, tokenizing, files, waiting for the engine) is a job for one [`host`] thread.

mod events;
mod ganglion;
mod host;
mod replies;
mod saves;

use std::sync::{Mutex, PoisonError};

use bevy_app::{App, First, MainScheduleOrder, Plugin};
use bevy_ecs::{
    prelude::*,
    schedule::{ScheduleLabel, SingleThreadedExecutor},
};

use crate::EngineBuilder;
pub use events::*;
pub use ganglion::{Ganglion, LoadProgress, LoadStage, ModelState};
pub use replies::ReplyState;

/// Loads a model in the background, and answers the [`Prompt`]s of every
/// [`Conversation`](crate::Conversation) entity.
///
/// ```no_run
/// # use bevy_app::prelude::*;
/// # use bevy_ganglion::prelude::*;
/// let engine = Engine::builder("granite.pack").memory(Bytes::mib(384));
/// App::new().add_plugins(GanglionPlugin::new(engine));
/// ```
///
/// The resource [`Ganglion`] has the model's state, and its controls. Dropping the app ends any
/// load, finishes the saves that were asked for, joins every thread and frees the engine's memory.
#[derive(Debug)]
pub struct GanglionPlugin {
    /// A plugin is built through a shared reference, once.
    builder: Mutex<Option<EngineBuilder>>,
}

/// The schedule of the plugin's systems, which runs in each frame straight after [`First`].
///
/// It is single-threaded, since waking a task pool would cost more than its systems do.
#[derive(ScheduleLabel, Clone, Debug, PartialEq, Eq, Hash)]
pub struct GanglionUpdate;

/// The plugin's systems, in [`GanglionUpdate`]. They trigger the events that an app observes.
#[derive(SystemSet, Clone, Debug, PartialEq, Eq, Hash)]
pub struct GanglionSystems;

impl GanglionPlugin {
    /// A plugin for the engine that `builder` describes.
    pub fn new(builder: EngineBuilder) -> Self {
        Self { builder: Mutex::new(Some(builder)) }
    }
}

impl Plugin for GanglionPlugin {
    fn build(&self, app: &mut App) {
        let builder = self.builder.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Some(builder) = builder else { return };
        replies::require_state(app.world_mut());
        let systems = (ganglion::read_news, saves::finish_restores, replies::advance);
        let systems = systems.chain().in_set(GanglionSystems).run_if(resource_exists::<Ganglion>);
        if let Some(mut order) = app.world_mut().get_resource_mut::<MainScheduleOrder>() {
            order.insert_after(First, GanglionUpdate);
        }
        app.insert_resource(Ganglion::start(builder))
            .add_systems(GanglionUpdate, systems)
            .edit_schedule(GanglionUpdate, |it| _ = it.set_executor(SingleThreadedExecutor::new()))
            .add_observer(replies::on_prompt)
            .add_observer(replies::on_stop)
            .add_observer(replies::on_discard)
            .add_observer(saves::on_save)
            .add_observer(saves::on_restore);
    }
}

/// Triggers `event`, unless an observer of an earlier one has despawned its entity.
fn announce<E>(commands: &mut Commands, event: E)
where
    E: for<'a> EntityEvent<Trigger<'a>: Default>,
{
    commands.queue(move |world: &mut World| {
        if world.get_entity(event.event_target()).is_ok() {
            world.trigger(event);
        }
    });
}
