//! The component that holds a model.

use std::{
    mem,
    sync::{Arc, Mutex},
};

use async_channel::{Receiver, Sender, unbounded};
use bevy_ecs::prelude::*;
use ganglion_runtime::{Interrupt, LiveStats};

use super::{
    LoadProgress, ModelState, Script,
    host::{Host, catch_panic},
    load::{Epoch, HostMessage, Limits, Loading, Reporter},
};
use crate::{
    Budget, BudgetChanged, Bytes, Cancel, Engine, EngineBuilder, ModelFailed, ModelLoaded,
    ModelUnloaded, Result, Stats,
    engine::{lifecycle::token_interval, thread::lock},
};

/// The maximum number of messages from one model's host thread that are processed per frame.
const NEWS_PER_FRAME: usize = 256;

/// Holds at most one model, with its state and its controls.
///
/// The resource [`Ganglion`](crate::Ganglion) contains the default one. To run another model with its
/// own budget, spawn this component, and point conversations at its entity with
/// [`UsesModel`](crate::UsesModel). Despawning it unloads the model.
///
/// No method blocks. A change that is requested during loading is applied when loading ends.
#[derive(Component, Debug)]
pub struct LanguageModel {
    state: ModelState,
    /// What it was last told to load.
    source: Option<Source>,
    /// Replaced by each load and unload, which ends the [`Epoch`]s that were taken of it.
    current: Arc<()>,
    pub(super) loading: Option<Loading>,
    /// The interrupt flag and statistics of the engine that is loaded or loading.
    engine: Option<(Interrupt, LiveStats)>,
    limits: Option<Limits>,
    news: (Sender<(Epoch, HostMessage)>, Receiver<(Epoch, HostMessage)>),
    is_suspended: bool,
    is_app_suspended: bool,
    /// Once it has been set, it overrides each builder's.
    speed_limit: Option<Option<f32>>,
    /// Last, since dropping it may wait for the load that `loading` cancels.
    pub(in crate::plugin) host: Host,
}

#[derive(Debug)]
enum Source {
    Builder(Box<EngineBuilder>),
    Script(Mutex<Script>),
}

/// Starts with no model loaded.
impl Default for LanguageModel {
    fn default() -> Self {
        Self {
            state: ModelState::Unloaded,
            source: None,
            current: Arc::default(),
            loading: None,
            engine: None,
            limits: None,
            news: unbounded(),
            is_suspended: false,
            is_app_suspended: false,
            speed_limit: None,
            host: Host::default(),
        }
    }
}

impl LanguageModel {
    /// Creates the component. It starts to [`load`](Self::load) the model once it has been spawned.
    pub fn new(builder: EngineBuilder) -> Self {
        let mut this = Self::default();
        this.load(builder);
        this
    }

    /// Creates the component with a [`Script`] in place of a model.
    pub fn scripted(script: Script) -> Self {
        let mut this = Self::default();
        this.load_script(script);
        this
    }

    /// Loads a model in the background, and then triggers [`ModelLoaded`] or [`ModelFailed`]. Any
    /// current model is unloaded first, so the two are never in memory together.
    ///
    /// A reply that has already produced text ends as [`Cancelled`](crate::FinishReason::Cancelled).
    /// All other prompts go to the new model.
    pub fn load(&mut self, builder: EngineBuilder) {
        self.source = Some(Source::Builder(Box::new(builder)));
        self.start();
    }

    /// As [`load`](Self::load), with a script in place of a model.
    pub fn load_script(&mut self, script: Script) {
        self.source = Some(Source::Script(Mutex::new(script)));
        self.start();
    }

    /// Loads the last model again, after a failure or an [`unload`](Self::unload). It does nothing
    /// if there has been none.
    pub fn reload(&mut self) {
        self.loading = None;
        match &mut self.source {
            None => return,
            // A cancel flag cannot be reset, so replace it.
            Some(Source::Builder(builder)) if builder.callbacks.cancel.is_cancelled() => {
                builder.callbacks.cancel = Cancel::new();
            }
            Some(_) => {}
        }
        self.start();
    }

    fn start(&mut self) {
        self.begin_epoch(ModelState::Loading(LoadProgress::default()));
        let reporter = self.reporter();
        let Some(Source::Builder(builder)) = &self.source else {
            self.host.send(|hosted| hosted.unload());
            return reporter.tell(HostMessage::Loaded(None, Vec::new()));
        };
        let next = builder.duplicate();
        self.engine = Some((next.config.interrupt.clone(), next.config.stats.clone()));
        self.loading = Some(Loading::start(next, &self.host, reporter));
        self.apply_speed_limit();
        if self.is_suspended() {
            self.apply_suspension();
        }
    }

    /// Cancels any load, and frees the model. [`ModelUnloaded`] is triggered when its memory has been
    /// returned to the operating system. Unanswered prompts wait for the next model.
    pub fn unload(&mut self) {
        self.begin_epoch(ModelState::Unloaded);
        let reporter = self.reporter();
        self.host.send(move |hosted| {
            hosted.unload();
            reporter.tell(HostMessage::Unloaded);
        });
    }

    /// Whether the model is loading, is ready or has failed, or there is none.
    pub fn state(&self) -> &ModelState {
        &self.state
    }

    /// The current memory budget, or `None` until the model is ready.
    pub fn memory(&self) -> Option<Bytes> {
        self.limits.map(|limits| limits.memory)
    }

    /// The context length in tokens, or `None` until the model is ready.
    pub fn context(&self) -> Option<usize> {
        self.limits.map(|limits| limits.context)
    }

    /// The engine's [`stats`](Engine::stats), which are all zero while no model is loaded.
    pub fn stats(&self) -> Stats {
        self.engine.as_ref().map(|(_, stats)| stats.get()).unwrap_or_default()
    }

    /// Changes the memory budget, as [`Engine::set_memory`] does. [`BudgetChanged`] reports the result.
    pub fn set_memory(&mut self, budget: impl Into<Budget>) {
        let budget = budget.into();
        self.change_budget(move |engine| engine.set_memory(budget));
    }

    /// Suspends the model, as [`Engine::suspend`] does. This takes effect even if the app runs no
    /// further frame, and also applies to models that are loaded here later.
    pub fn suspend(&mut self) {
        self.is_suspended = true;
        self.apply_suspension();
    }

    /// Resumes the model, as [`Engine::resume`] does, unless [all models](crate::Ganglion::suspend) are suspended.
    pub fn resume(&mut self) {
        self.is_suspended = false;
        self.apply_suspension();
    }

    /// Whether [`suspend`](Self::suspend) was called since the last [`resume`](Self::resume), or
    /// [all models](crate::Ganglion::suspend) are suspended.
    pub fn is_suspended(&self) -> bool {
        self.is_suspended || self.is_app_suspended
    }

    /// Limits each reply's tokens/s, as [`Engine::set_speed_limit`] does. The limit also applies to
    /// models that are loaded here later.
    ///
    /// # Errors
    ///
    /// If the limit is out of range.
    pub fn set_speed_limit(&mut self, tokens_per_second: Option<f32>) -> Result<()> {
        token_interval(tokens_per_second)?;
        self.speed_limit = Some(tokens_per_second);
        self.apply_speed_limit();
        Ok(())
    }

    /// Follows the suspension of the whole app, and says whether that has changed.
    pub(super) fn follow_app(&mut self, is_suspended: bool) -> bool {
        let has_changed = mem::replace(&mut self.is_app_suspended, is_suspended) != is_suspended;
        if has_changed {
            self.apply_suspension();
        }
        has_changed
    }

    pub(super) fn shed_memory(&self) {
        if self.has_engine() {
            self.change_budget(Engine::shed_memory);
        }
    }

    pub(super) fn has_engine(&self) -> bool {
        self.engine.is_some()
    }

    pub(super) fn epoch(&self) -> Epoch {
        Epoch::of(&self.current)
    }

    pub(super) fn script(&self) -> Option<&Mutex<Script>> {
        if let Some(Source::Script(script)) = &self.source { Some(script) } else { None }
    }

    pub(super) fn play_script(&self) {
        self.script().into_iter().for_each(|script| lock(script).play(self.is_suspended()));
    }

    /// Triggers the events for what the host has told, and says whether there was anything.
    pub(super) fn read_news(&mut self, entity: Entity, commands: &mut Commands) -> bool {
        if let Some(error) = self.host.failure.clone().filter(|_| self.loading.is_some()) {
            self.reporter().tell(HostMessage::Failed(error));
        }
        let progress = self.loading.as_ref().and_then(|loading| loading.progress.try_recv().ok());
        progress.into_iter().for_each(|progress| self.state = ModelState::Loading(progress));
        let has_news = progress.is_some() || !self.news.1.is_empty();
        for _ in 0..NEWS_PER_FRAME {
            let Ok((epoch, news)) = self.news.1.try_recv() else { break };
            match news {
                HostMessage::Unloaded => commands.trigger(ModelUnloaded { entity }),
                HostMessage::Budget(result) => {
                    self.limits = result.clone().ok().filter(|_| !epoch.is_over()).or(self.limits);
                    commands.trigger(BudgetChanged { entity, result: result.map(|it| it.memory) });
                }
                _ if epoch.is_over() => {}
                HostMessage::Loaded(limits, notices) => {
                    self.loading.take().into_iter().for_each(Loading::end);
                    (self.state, self.limits) = (ModelState::Ready, limits);
                    commands.trigger(ModelLoaded { entity, notices });
                }
                HostMessage::Failed(error) => {
                    self.loading.take().into_iter().for_each(Loading::end);
                    (self.state, self.engine) = (ModelState::Failed(error.clone()), None);
                    commands.trigger(ModelFailed { entity, error });
                }
            }
        }
        has_news
    }

    fn begin_epoch(&mut self, state: ModelState) {
        (self.state, self.current) = (state, Arc::default());
        (self.loading, self.engine, self.limits) = (None, None, None);
        self.script().into_iter().for_each(|script| lock(script).stop());
    }

    fn reporter(&self) -> Reporter {
        Reporter(self.news.0.clone(), self.epoch())
    }

    fn change_budget(&self, change: impl FnOnce(&Engine) -> Result<()> + Send + 'static) {
        let reporter = self.reporter();
        self.interrupt(move |engine| {
            let change = |engine| change(engine).map(|()| Limits::of(engine));
            reporter.tell(HostMessage::Budget(catch_panic(|| engine.and_then(change))));
        });
    }

    // These two fail only if there is no engine to control, which its replies will report.

    fn apply_suspension(&self) {
        match self.is_suspended() {
            true => self.interrupt(|engine| _ = engine.and_then(Engine::suspend)),
            false => self.host.send(|hosted| _ = hosted.engine().and_then(Engine::resume)),
        }
    }

    fn apply_speed_limit(&self) {
        let Some(limit) = self.speed_limit else { return };
        self.host.send(move |hosted| _ = hosted.engine().and_then(|it| it.set_speed_limit(limit)));
    }

    /// Sends a job, and stops the engine's step at once, even if a save is waiting for it ahead of the job.
    fn interrupt(&self, job: impl FnOnce(Result<&Engine>) + Send + 'static) {
        let hold = self.engine.as_ref().map(|(interrupt, _)| interrupt.hold());
        self.host.send(move |hosted| {
            job(hosted.engine());
            drop(hold);
        });
    }
}
