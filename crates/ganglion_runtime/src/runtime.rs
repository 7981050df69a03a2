//! The engine's world, and the handle that steps it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use bevy_app::App;
use bevy_ecs::{prelude::*, system::RunSystemOnce};
use ganglion_model::ModelFile;
use ganglion_plan::{Cores, Placement, Plan};
use ganglion_text::{Grammar, GrammarError, TextModel};

use crate::{
    Cancel, Config, Counters, DenseStatus, Error, FreeMemory, Interrupt, Layer, LiveStats, Notices,
    Request, Routing, Task, Token,
    accelerator::Accelerator,
    error::panic_message,
    executor::diagram,
    replay::ActiveRecording,
    saved_kv::{Layout, fingerprint},
    sequences::{
        Loan, MemoryPressure, PromptCache, Reply,
        backlog::{self, Backlog},
        grammar::unused_room,
        keep_all, keep_finished, prepare_layers,
    },
    setup::{build_app, load},
    step::{Batch, CurrentPlan, Reserved, Throttle, Tracer},
    weights::{
        ClusterCache, IoQueue, Model,
        fill::{Filling, Pace, fill},
    },
};

/// A loaded model, in a world of its own.
///
/// [`submit`](Self::submit) requests, and call [`step`](Self::step) until it returns false. The calling
/// thread takes part in the compute. A runtime stays on the thread that created it.
pub struct Runtime {
    pub(crate) app: App,
    pub(crate) fingerprint: u64,
    /// How many tickets have been handed out.
    pub(crate) tickets: u64,
    replies: QueryState<(), With<Reply>>,
    models: QueryState<(&'static Model, &'static IoQueue, &'static Counters)>,
    dense: Arc<DenseStatus>,
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let world = self.app.world_mut();
        if world.contains_resource::<PromptCache>() && !std::thread::panicking() {
            _ = world.run_system_once::<_, (), _>(keep_all);
        }
        world.query::<&IoQueue>().iter(world).for_each(|queue| queue.arena.close());
    }
}

impl Runtime {
    /// Reads the weights of `file` that every token needs, as far as the `plan` has room for them.
    ///
    /// A `draft` model must share the vocabulary of `text`.
    ///
    /// # Errors
    ///
    /// If a file cannot be read or is corrupt, or the operating system cannot provide memory.
    pub fn new(
        file: &dyn ModelFile,
        draft: Option<&dyn ModelFile>,
        text: Arc<TextModel>,
        mut plan: Plan,
        mut config: Config,
    ) -> Result<Self, Error> {
        config.check_live()?;
        let placement = match plan.tuning.pinned {
            true => Cores::detect().place(plan.threads),
            false => Placement::anywhere(plan.threads),
        };
        config.flash.depth = plan.tuning.read_depth;
        config.flash.reader_core = config.flash.reader_core.or(placement.reader_core());
        let manifest = file.manifest();
        let accelerator = Accelerator::open(manifest, &mut plan, &config);
        let is_accelerated = accelerator.is_some();

        if config.routing != Routing::Exact && config.footprint(file, plan.kv).routes.is_none() {
            config.notices.say("the model has no experts to choose among, so its routing is exact");
            config.routing = Routing::Exact;
        }

        let (mut app, predictor, warm_up) =
            build_app(file, draft, &config, accelerator, &plan, &placement)?;
        let world = app.world_mut();
        load(world, (file, draft), text, &plan, &config).map_err(Error::from_system)?;
        let is_trained = config.uses_trained_predictor(file);
        let departures = (predictor.as_deref(), is_trained, is_accelerated);
        let fingerprint = fingerprint(manifest, plan.kv, departures) ^ u64::from(file.identity());
        world.insert_resource(CurrentPlan(plan));
        warm_up.map_or(Ok(()), |warm_up| warm_up(world)).map_err(Error::from_system)?;
        let (replies, models) = (world.query_filtered(), world.query());
        let mut runtime =
            Self { app, fingerprint, tickets: 0, replies, models, dense: config.dense.status };
        if let Some(options) = config.prompt_cache {
            let (folder, layout) =
                (options.folder.display().to_string(), Layout::of(runtime.model()));
            let cache = PromptCache::open(options, (fingerprint, layout), config.notices);
            let cache =
                cache.map_err(|cause| Error::PromptCache { folder, cause: cause.into() })?;
            runtime.app.insert_resource(cache);
        }
        runtime.publish_stats();
        // Prepare the schedule now, so that a policy that forces serial execution is among the first notices.
        // A schedule that cannot be built fails the requests later.
        _ = runtime.app.world_mut().schedule_scope(Layer, prepare_layers);
        Ok(runtime)
    }

    /// Queues a request for the next step.
    pub fn submit(&mut self, request: Request) {
        let number = self.tickets + 1;
        self.tickets += match &request.task {
            Task::Generate(generation) => generation.candidates() as u64,
            _ => 1,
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

    /// Runs the [`Token`] schedule once, and returns whether any request is still unfinished.
    ///
    /// While the runtime is suspended, or ahead of its [speed limit](Self::set_token_interval), this does
    /// little except end cancelled requests.
    pub fn step(&mut self) -> bool {
        let Throttle { suspended, rebalancing, .. } = *self.throttle();
        if !suspended && !rebalancing {
            self.load_wanted_prompt();
        }
        let world = self.app.world_mut();
        world.run_schedule(Token);
        if world.contains_resource::<PromptCache>() {
            _ = world.run_system_cached::<(), _, _>(keep_finished);
        }
        world.clear_trackers();
        // An interrupt that arrives while room is being made for a prompt cache entry applies to the next step.
        if !world.get_resource().is_some_and(PromptCache::is_reading) {
            world.resource::<Interrupt>().lower();
        }
        let batch = world.resource::<Batch>();
        // Background reads must not delay a reply's first token.
        if !batch.outputs.is_empty() {
            self.fill_at(Pace::BetweenSteps);
        }
        self.publish_stats();
        let has_requests = self.has_requests();
        if !has_requests {
            self.app.world().resource::<LiveStats>().set_unread_tokens(0);
        }
        has_requests
    }

    fn publish_stats(&mut self) {
        let world = self.app.world();
        let mut memory =
            world.resource::<CurrentPlan>().0.step_bytes(world.resource::<Reserved>().now);
        let mut all = Counters::default();
        for (model, queue, &counters) in self.models.iter(world) {
            memory += queue.arena.live_bytes() + model.kv.in_use();
            all = all.plus(counters);
        }
        let wasted = all.prefetches.saturating_sub(all.useful_prefetches);
        world.resource::<Tracer>().0.set_reads(all.flash_bytes, all.prefetches, wasted);
        world.resource::<LiveStats>().publish(memory, all);
    }

    /// Reads a little more of the cache's initial contents, and returns whether to call again. Call it
    /// between requests. It does nothing while suspended, or under a [speed limit](Self::set_token_interval).
    pub fn fill(&mut self) -> bool {
        let Throttle { suspended, interval, .. } = *self.throttle();
        let has_more = !suspended && interval.is_none() && self.fill_at(Pace::Idle);
        self.publish_stats();
        has_more
    }

    fn fill_at(&mut self, pace: Pace) -> bool {
        let world = self.app.world_mut();
        // Any error here would also stop the next step, which reports it.
        if world.resource::<Filling>().0
            && world.run_system_cached_with::<_, (), _, _>(fill, pace).is_err()
        {
            world.insert_resource(Filling(false));
        }
        world.resource::<Filling>().0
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

    /// Switches to a `plan` for the same workload and another budget. Memory above the new budget has been
    /// freed when this returns. A reply that is already longer than the new context ends.
    pub fn set_plan(&mut self, mut plan: Plan) {
        self.dense.release(&mut plan);
        let world = self.app.world_mut();
        world
            .query::<&mut ClusterCache>()
            .iter_mut(world)
            .for_each(|mut it| it.follow(&plan.tuning));
        world.insert_resource(CurrentPlan(plan));
        self.rebalance();
    }

    /// Changes [`Config::free_memory`].
    pub fn watch_memory(&mut self, free_memory: Option<FreeMemory>) {
        self.app.insert_resource(MemoryPressure::new(free_memory));
    }

    /// Stops all work, and frees the weights, the activations and an accelerator's sessions. The KV
    /// caches stay.
    pub fn suspend(&mut self) {
        self.throttle().suspended = true;
        self.rebalance();
    }

    /// Resumes work after [`suspend`](Self::suspend).
    pub fn resume(&mut self) {
        self.throttle().suspended = false;
    }

    /// Limits each reply to one token per `interval` on average, starting from its next token.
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
        self.app
            .world_mut()
            .remove_resource::<ActiveRecording>()
            .map_or(Ok(()), ActiveRecording::finish)
    }

    /// Calls `compile` with the number of bytes that the pool has freed for it, and retries with more for as
    /// long as it needs more and the pool can supply it. No step runs in the meantime.
    ///
    /// # Errors
    ///
    /// Returns the error of the last call to `compile`.
    pub fn lend_to_compiler<T>(
        &mut self,
        mut compile: impl FnMut(usize) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        let most = self.app.world_mut().run_system_once(unused_room).unwrap_or(0);
        Grammar::in_least_memory(most, |bytes| {
            self.free_up(bytes);
            compile(bytes)
        })
    }

    /// Leaves this many `bytes` of the pool unused, until the next step.
    pub(crate) fn free_up(&mut self, bytes: usize) {
        self.app.insert_resource(Loan(bytes));
        self.rebalance();
        self.app.insert_resource(Loan(0));
    }

    /// Takes a step that computes nothing, to bring memory in line with the plan.
    pub(crate) fn rebalance(&mut self) {
        self.throttle().rebalancing = true;
        self.step();
        self.throttle().rebalancing = false;
    }

    fn throttle(&mut self) -> Mut<'_, Throttle> {
        self.app.world_mut().resource_mut()
    }

    /// The [`Layer`] schedule as a Mermaid flowchart, or `None` if the engine's own executor cannot run it.
    pub fn layer_diagram(&mut self) -> Option<String> {
        self.app.world_mut().schedule_scope(Layer, |world, schedule| {
            prepare_layers(world, schedule).ok()?;
            diagram(schedule, world)
        })
    }

    /// How much memory the slots for weights take now.
    pub fn weight_bytes(&mut self) -> usize {
        let world = self.app.world_mut();
        world.query::<&IoQueue>().iter(world).map(|queue| queue.arena.live_bytes()).sum()
    }

    /// The [`Config::notices`] so far.
    pub fn notices(&self) -> &[String] {
        self.app.world().resource::<Notices>().all()
    }

    /// Runs a read-only `system` on the engine's world.
    ///
    /// # Errors
    ///
    /// If the system panics, or a parameter is missing from the world. The engine keeps running.
    pub fn inspect<T: 'static>(
        &mut self,
        system: impl ReadOnlySystem<In = (), Out = T>,
    ) -> Result<T, Error> {
        let run = AssertUnwindSafe(|| self.app.world_mut().run_system_once(system));
        let result = catch_unwind(run).map_err(|cause| panic_message(&*cause).to_owned());
        result.and_then(|it| it.map_err(|cause| cause.to_string())).map_err(Error::Inspection)
    }

    /// The app that holds the engine's world, for adding and replacing systems.
    pub fn app_mut(&mut self) -> &mut App {
        &mut self.app
    }
}
