//! The engine's world, and the handle that steps it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_model::Pack;
use ganglion_plan::{Cores, Placement, Plan};
use ganglion_text::TextModel;

use crate::{
    Cancel, Config, DenseStatus, Error, FreeMemory, Layer, Request, Task, Token,
    accelerator::Accelerator,
    cache::Classes,
    census,
    executor::{build, diagram, prepare},
    neurons::Sparsity,
    policy::Stages,
    replay::{Tape, record_plugin},
    saved_kv::fingerprint,
    schedule::{SchedulePlugin, model_plugin, recurrent_plugin},
    token::{
        backlog::{self, Backlog},
        pressure::MemoryPressure,
    },
    world::{Batch, Compute, EmbeddingTable, Reply, Settings, Throttle, Tracer, hold_table, load},
};

/// A loaded model, in a world of its own.
///
/// [`submit`](Self::submit) requests, and [`step`](Self::step) until it returns false. The thread
/// that steps is one of those that compute. A runtime stays on the thread that made it.
pub struct Runtime {
    pub(crate) app: App,
    pub(crate) fingerprint: u64,
    /// How many tickets have been handed out.
    pub(crate) tickets: u64,
    replies: QueryState<(), With<Reply>>,
    notices: Vec<String>,
    dense: Arc<DenseStatus>,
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
        mut plan: Plan,
        mut config: Config,
    ) -> Result<Self, Error> {
        config.policy.check_live()?;
        let placement = match plan.tactics.pinned {
            true => Cores::detect().place(plan.threads),
            false => Placement::anywhere(plan.threads),
        };
        config.flash.depth = plan.tactics.read_depth;
        config.flash.reader_core = config.flash.reader_core.or(placement.reader_core());
        let mut notices = Vec::new();
        let accelerator = Accelerator::open(pack.manifest(), &mut plan, &config, &mut notices);
        let (mut app, accelerated) = (App::empty(), accelerator.is_some());
        app.add_plugins(SchedulePlugin { executor: config.executor, accelerated })
            .insert_resource(Compute::new(&plan, &config, &placement))
            .insert_resource(MemoryPressure::new(config.free_memory))
            .insert_resource(Tracer(config.recorder.clone()));
        let sparsity_of = |pack: &Pack| Sparsity::of(pack.manifest(), &config);
        let sparsity = sparsity_of(pack);
        config.policy.build(&mut app, sparsity);
        model_plugin(&mut app, sparsity, draft.map_or(Sparsity::None, sparsity_of));
        let models = [pack].into_iter().chain(draft).map(|pack| &pack.manifest().architecture);
        if models.flat_map(|model| &model.layers).any(|layer| layer.mixer.attention().is_none()) {
            recurrent_plugin(&mut app);
        }
        if let Some(accelerator) = accelerator {
            accelerator.install(&mut app, pack.manifest());
        }
        if let Some(observer) = config.observer.clone() {
            app.insert_resource(observer);
        }
        if let Some(census) = config.census.clone() {
            census::plugin(&mut app, census);
        }
        if config.record.is_some() {
            record_plugin(&mut app);
        }
        let world = app.world_mut();
        world.schedule_scope(Token, |world, schedule| build(schedule, world))?;
        let model = load(world, pack, &plan, &config, false, &mut notices)?;
        let draft =
            draft.map(|pack| load(world, pack, &plan, &config, true, &mut notices)).transpose()?;
        let &Stages { predictor, mapped, .. } = world.resource();
        let mut layers = pack.manifest().architecture.layers.iter();
        let is_trained = layers.any(|layer| layer.ffn.predictor.is_some_and(|it| it.trained));
        notices.extend(predictor_notice(sparsity, is_trained, mapped, &config).map(String::from));
        let trained = if is_trained && config.trained_predictor { "trained" } else { "" };
        let dense = if accelerated { "accelerated" } else { "" };
        let departures = format!("{}{trained}{dense}", predictor.unwrap_or_default());
        let fingerprint = fingerprint(pack.manifest(), plan.kv, &departures);
        world.insert_resource(Batch::new(model));
        world.insert_resource(Settings {
            plan,
            kept_prompts: config.kept_prompts,
            interrupt: config.interrupt,
            text,
            model,
            draft,
        });
        if accelerated {
            Accelerator::warm_up(world)?;
        }
        let (replies, dense) = (world.query_filtered(), config.dense.status);
        notices.extend(dense.warning().map(String::from));
        Ok(Self { app, fingerprint, tickets: 0, replies, notices, dense })
    }

    /// Queues a request for the next step.
    pub fn submit(&mut self, request: Request) {
        let number = self.tickets + 1;
        self.tickets += match &request.task {
            Task::Generate(generation) => generation.candidates() as u64,
            Task::Score { .. } => 1,
        };
        self.throttle().wake = None;
        backlog::enqueue(self.app.world_mut(), request, number);
    }

    /// Cancels every request. All have ended after the next step.
    pub fn cancel_all(&mut self) {
        let world = self.app.world_mut();
        world.query::<&Cancel>().iter(world).for_each(Cancel::cancel);
        backlog::cancel_all(world);
    }

    /// Runs the [`Token`] schedule once, and says whether any request is still live.
    ///
    /// While it is suspended, or ahead of its [cap](Self::set_token_interval), this does little
    /// but end the requests that were cancelled.
    pub fn step(&mut self) -> bool {
        let world = self.app.world_mut();
        world.run_schedule(Token);
        world.clear_trackers();
        world.resource::<Settings>().interrupt.lower();
        self.has_requests()
    }

    fn has_requests(&mut self) -> bool {
        let world = self.app.world();
        self.replies.iter(world).next().is_some() || !world.resource::<Backlog>().is_empty()
    }

    /// When the next step is due, or `None` if there is nothing to do until told otherwise.
    pub fn next_step(&mut self) -> Option<Instant> {
        if !self.has_requests() || self.throttle().suspended {
            return None;
        }
        let world = self.app.world();
        let throttle = world.resource::<Throttle>();
        let resting = world.resource::<Batch>().runs.is_empty();
        Some(throttle.wake.filter(|_| resting).unwrap_or_else(Instant::now))
    }

    /// Changes to a `plan` for the same workload and another budget. Any memory that it lacks has
    /// been given back when this returns. A reply that is longer than its context ends there.
    pub fn set_plan(&mut self, mut plan: Plan) {
        self.dense.release(&mut plan);
        let world = self.app.world_mut();
        world.resource_mut::<Classes>().follow(&plan.tactics);
        let (holds_table, mut settings) = (plan.holds_table, world.resource_mut::<Settings>());
        settings.plan = plan;
        let model = settings.model;
        if let Some(mut table) = world.get_mut::<EmbeddingTable>(model).filter(|_| !holds_table) {
            table.whole = None;
        }
        self.tidy();
        if holds_table {
            hold_table(self.app.world_mut(), model);
        }
    }

    /// Changes [`Config::free_memory`].
    pub fn watch_memory(&mut self, free_memory: Option<FreeMemory>) {
        self.app.insert_resource(MemoryPressure::new(free_memory));
    }

    /// Stops all work, and frees the cached clusters, the activations and an accelerator's sessions.
    /// The fixed weights and the KV caches stay.
    pub fn suspend(&mut self) {
        self.throttle().suspended = true;
        self.tidy();
    }

    /// Goes on from where [`suspend`](Self::suspend) left off.
    pub fn resume(&mut self) {
        self.throttle().suspended = false;
    }

    /// Keeps each reply to one token in every `interval`, on average, counted from its next.
    pub fn set_token_interval(&mut self, interval: Option<Duration>) {
        let world = self.app.world_mut();
        world.query::<&mut Reply>().iter_mut(world).for_each(|mut reply| reply.last_tokens = None);
        let mut throttle = self.throttle();
        (throttle.interval, throttle.wake) = (interval, None);
    }

    /// Ends the recording, if one is being made, and puts its file in place.
    ///
    /// # Errors
    ///
    /// If any of it could not be written.
    pub fn finish_recording(&mut self) -> Result<(), Error> {
        self.app.world_mut().remove_resource::<Tape>().map_or(Ok(()), Tape::finish)
    }

    /// Takes a step that computes nothing, to bring memory in line with the plan.
    pub(crate) fn tidy(&mut self) {
        self.throttle().tidying = true;
        self.step();
        self.throttle().tidying = false;
    }

    fn throttle(&mut self) -> Mut<'_, Throttle> {
        self.app.world_mut().resource_mut()
    }

    /// The [`Layer`] schedule as a Mermaid flowchart, unless it is not one that the engine's own
    /// executor runs.
    pub fn layer_diagram(&mut self) -> Option<String> {
        self.app.world_mut().schedule_scope(Layer, |world, schedule| {
            let pool = Arc::clone(&world.resource::<Compute>().pool);
            prepare(schedule, world, &pool).ok()?;
            diagram(schedule, world)
        })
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

/// A line for the user, if the predictor or the paging is not what they may take it for.
fn predictor_notice(
    sparsity: Sparsity,
    is_trained: bool,
    mapped: bool,
    config: &Config,
) -> Option<&'static str> {
    match (is_trained, config.trained_predictor) {
        (true, false) => Some("the pack's trained predictor is not used unless it is asked for"),
        _ if mapped && sparsity == Sparsity::Predicted => {
            Some("mapped weights are not checked, and keep to the budget only under a kernel limit")
        }
        _ if mapped => Some("the model has no predictor, so it is read and not mapped"),
        (false, true) => Some("the pack has no trained predictor to use"),
        _ => None,
    }
}
