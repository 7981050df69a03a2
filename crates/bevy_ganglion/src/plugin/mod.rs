//! The Bevy plugin.
//!
//! A frame only moves values into channels and out of them. Whatever takes time (loading,
//! templates, tokenizing, files, waiting for the engine) is a job for the host thread of one of the
//! [`models`]. Those answer [`conversations`] and one-off [`questions`].

mod conversations;
#[cfg(feature = "diagnostic")]
mod diagnostics;
mod events;
#[cfg(feature = "lifecycle")]
mod lifecycle;
mod live_reply;
mod models;
mod prompt;
mod questions;
#[cfg(feature = "typed")]
mod typed;

use std::{mem, sync::Mutex};

use bevy_app::{App, First, MainScheduleOrder, Plugin};
use bevy_ecs::{
    prelude::*,
    schedule::{ScheduleLabel, SingleThreadedExecutor},
};

use crate::{EngineBuilder, engine::thread::lock};
pub use conversations::ReplyState;
use conversations::{calls::ToolSystems, saves};
#[cfg(feature = "diagnostic")]
pub use diagnostics::GanglionDiagnosticsPlugin;
pub use events::*;
use live_reply::ReplyTypes;
#[cfg(feature = "asset")]
pub use models::asset::ModelAsset;
pub use models::{
    Ganglion, LanguageModel, LoadProgress, LoadStage, ModelState, Script, UsedBy, UsesModel,
    model_failed, model_loading, model_ready, model_unloaded,
};
pub use prompt::Prompt;
pub use questions::AskExt;
#[cfg(feature = "typed")]
pub use typed::{GanglionAppExt, Replied, ToolCaller, TypedReply};

/// Loads models in the background, and answers the [`Prompt`]s of every
/// [`Conversation`](crate::Conversation) entity.
///
/// ```no_run
/// # use bevy_app::prelude::*;
/// # use bevy_ganglion::prelude::*;
/// let engine = Engine::builder("granite.pack").memory(Bytes::mib(384));
/// App::new().add_plugins(GanglionPlugin::new(engine));
/// ```
///
/// The resource [`Ganglion`] has the default model's state and controls. `GanglionPlugin::default()`
/// starts with no model. Dropping the app cancels any load, finishes the requested saves, joins every
/// thread and frees the engines' memory.
#[derive(Debug, Default)]
pub struct GanglionPlugin {
    /// A plugin is built through a shared reference, once.
    model: Mutex<LanguageModel>,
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
    /// A plugin that loads the engine that `builder` describes.
    pub fn new(builder: EngineBuilder) -> Self {
        Self { model: Mutex::new(LanguageModel::new(builder)) }
    }

    /// A plugin with a [`Script`] in place of a model.
    pub fn scripted(script: Script) -> Self {
        Self { model: Mutex::new(LanguageModel::scripted(script)) }
    }
}

impl Plugin for GanglionPlugin {
    fn build(&self, app: &mut App) {
        Ganglion::insert(app.world_mut(), mem::take(&mut lock(&self.model)));
        conversations::require_state(app.world_mut());
        if let Some(mut order) = app.world_mut().get_resource_mut::<MainScheduleOrder>() {
            order.insert_after(First, GanglionUpdate);
        }
        let systems = (
            #[cfg(feature = "lifecycle")]
            lifecycle::follow_lifecycle,
            #[cfg(feature = "asset")]
            models::asset::resolve_assets,
            models::follow_models,
            saves::finish_file_jobs,
            saves::finish_restores,
            conversations::advance_replies,
            questions::answer_questions,
        );
        app.init_resource::<ReplyTypes>()
            .init_resource::<ToolSystems>()
            .init_resource::<saves::FileJobs>()
            .add_systems(GanglionUpdate, systems.chain().in_set(GanglionSystems))
            .edit_schedule(GanglionUpdate, |it| _ = it.set_executor(SingleThreadedExecutor::new()))
            .add_observer(conversations::on_prompt)
            .add_observer(conversations::on_stop)
            .add_observer(conversations::on_discard)
            .add_observer(saves::on_save)
            .add_observer(saves::on_restore)
            .add_observer(questions::on_stop)
            .add_observer(models::on_insert)
            .add_observer(models::on_memory_warning);

        #[cfg(feature = "asset")]
        models::asset::build(app);
        #[cfg(feature = "lifecycle")]
        app.add_message::<bevy_window::AppLifecycle>();
        #[cfg(feature = "reflect")]
        app.register_type::<crate::Conversation>();
    }

    #[cfg(feature = "asset")]
    fn finish(&self, app: &mut App) {
        models::asset::finish(app);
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
