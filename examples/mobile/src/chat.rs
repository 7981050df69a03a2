//! The code that both platforms share: the Bevy app, and its responses to lifecycle events.

use std::{mem, path::PathBuf};

use bevy_app::prelude::*;
use bevy_ecs::prelude::*;
use bevy_ganglion::{Error, ErrorKind, ModelSource, prelude::*};

/// What a frame produces for the host to display.
pub enum Output {
    Text(String),
    Finished,
    Error(String),
}

#[derive(Resource, Default)]
struct Screen(Vec<Output>);

/// A conversation that is saved to a file, so that it outlives the process.
pub struct Chat {
    app: App,
    entity: Entity,
    file: PathBuf,
}

impl Chat {
    /// Starts to load the model, and to restore the conversation in `file` if there is one.
    pub fn open(pack: ModelSource, budget: Bytes, file: PathBuf) -> Self {
        let mut app = App::new();
        app.add_plugins(GanglionPlugin::new(Engine::builder(pack).memory(budget)))
            .init_resource::<Screen>();
        show(&mut app, |reply: &ReplyText| Some(Output::Text(reply.text.clone())));
        show(&mut app, |_: &ReplyFinished| Some(Output::Finished));
        show(&mut app, |failed: &ReplyFailed| complain(Some(&failed.error)));
        show(&mut app, |failed: &ModelFailed| complain(Some(&failed.error)));
        show(&mut app, |changed: &BudgetChanged| complain(changed.result.as_ref().err()));
        show(&mut app, |saved: &ConversationSaved| complain(saved.result.as_ref().err()));
        show(&mut app, |restored: &ConversationRestored| {
            complain(restored.result.as_ref().err().filter(|it| it.kind() != ErrorKind::NotFound))
        });

        let conversation = Conversation::new([Turn::system("Be brief.")]).with_max_tokens(128);
        let entity = app.world_mut().spawn(conversation).id();
        app.world_mut().trigger(RestoreConversation::new(entity, &file));
        Self { app, entity, file }
    }

    pub fn say(&mut self, text: &str) {
        self.app.world_mut().trigger(Prompt::user(self.entity, text));
    }

    /// Runs one frame.
    pub fn update(&mut self) -> Vec<Output> {
        self.app.update();
        mem::take(&mut self.app.world_mut().resource_mut::<Screen>().0)
    }

    pub fn set_memory(&mut self, budget: Bytes) {
        self.ganglion().set_memory(budget);
    }

    /// Suspends and saves, because the system may kill a background process without warning.
    pub fn enter_background(&mut self) {
        self.ganglion().suspend();
        self.app.world_mut().trigger(SaveConversation::new(self.entity, &self.file));
    }

    pub fn enter_foreground(&mut self) {
        self.ganglion().resume();
    }

    fn ganglion(&mut self) -> Mut<'_, Ganglion> {
        self.app.world_mut().resource_mut()
    }
}

/// Displays whatever `describe` returns for each event of type `E`.
fn show<E: Event>(app: &mut App, describe: fn(&E) -> Option<Output>) {
    app.add_observer(move |event: On<E>, mut screen: ResMut<Screen>| {
        screen.0.extend(describe(event.event()));
    });
}

fn complain(error: Option<&Error>) -> Option<Output> {
    error.map(|error| Output::Error(error.to_string()))
}
