//! The engine's world, and the handle that steps it.

use std::sync::Arc;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_flash::Options;
use ganglion_kernels::Kernels;
use ganglion_model::Pack;
use ganglion_plan::Plan;
use ganglion_text::TextModel;
use ganglion_trace::Recorder;

use crate::{
    Error, Executor, Request, Retention, Token,
    policy::LookAheadPlugin,
    schedule::SchedulePlugin,
    world::{Batch, Compute, Inbox, Reply, Settings, load},
};

/// How a [`Runtime`] runs. Nothing here but the plan's KV format changes a result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where the memory goes. It must have been made for the packs that are run.
    pub plan: Plan,
    /// The instruction set.
    pub kernels: Kernels,
    /// What runs a layer's systems.
    pub executor: Executor,
    /// How flash is read.
    pub flash: Options,
    /// Which clusters are kept.
    pub retention: Retention,
    /// Whether clusters are read ahead of their layer.
    pub prefetch: bool,
    /// The most tokens in one step.
    pub max_rows: usize,
    /// Where spans go.
    pub recorder: Recorder,
}

impl Config {
    /// The fastest settings for `plan`.
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            kernels: Kernels::detect(),
            executor: Executor::default(),
            flash: Options::default(),
            retention: Retention::default(),
            prefetch: true,
            max_rows: 1024,
            recorder: Recorder::off(),
        }
    }
}

/// A loaded model, in a world of its own.
///
/// [`submit`](Self::submit) requests, and [`step`](Self::step) until it returns false. The thread
/// that steps is one of those that compute. A runtime stays on the thread that made it.
pub struct Runtime {
    app: App,
    replies: QueryState<(), With<Reply>>,
    notices: Vec<String>,
}

impl Runtime {
    /// Reads the fixed weights of `pack`, and as many clusters as the plan has room for.
    ///
    /// A `draft` model must share the vocabulary of `text`.
    ///
    /// # Errors
    ///
    /// If a pack cannot be read or is damaged, or the system refuses memory.
    pub fn new(
        pack: &Pack,
        draft: Option<&Pack>,
        text: Arc<TextModel>,
        config: Config,
    ) -> Result<Self, Error> {
        let mut app = App::empty();
        app.insert_resource(Compute::new(&config))
            .add_plugins((SchedulePlugin(config.executor), config.retention));
        if config.prefetch {
            app.add_plugins(LookAheadPlugin);
        }
        let world = app.world_mut();
        let mut notices = Vec::new();
        let model = load(world, pack, &config, false, &mut notices)?;
        let draft = draft.map(|pack| load(world, pack, &config, true, &mut notices)).transpose()?;
        world.insert_resource(Batch::new(model));
        world.insert_resource(Settings {
            plan: config.plan,
            max_rows: config.max_rows.max(1),
            text,
            model,
            draft,
        });
        let replies = world.query_filtered();
        Ok(Self { app, replies, notices })
    }

    /// Queues a request for the next step.
    pub fn submit(&mut self, request: Request) {
        self.app.world_mut().resource_mut::<Inbox>().0.push(request);
    }

    /// Runs the [`Token`] schedule once, and says whether any request is still live.
    pub fn step(&mut self) -> bool {
        let world = self.app.world_mut();
        world.run_schedule(Token);
        world.clear_trackers();
        self.replies.iter(world).next().is_some()
    }

    /// The slower ways of reading that had to be taken, as lines for the user.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The app that holds the engine's world, for adding and replacing systems.
    pub fn app_mut(&mut self) -> &mut App {
        &mut self.app
    }
}
