//! One load of an engine, from its builder to the news of how it went.

use std::sync::{Arc, Weak};

use async_channel::{Receiver, Sender, bounded};

use super::{
    LoadProgress, LoadStage,
    host::{Host, catch_panic},
};
use crate::{Bytes, Cancel, Engine, EngineBuilder, Error, Result};

/// Stands for one load of one model, and dangles once that has been unloaded or replaced.
#[derive(Clone, Debug, Default)]
pub struct Epoch(Weak<()>);

impl Epoch {
    pub fn of(current: &Arc<()>) -> Self {
        Self(Arc::downgrade(current))
    }

    pub fn is_over(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl PartialEq for Epoch {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

#[derive(Debug)]
pub enum HostMessage {
    /// With its notices. A script has no limits.
    Loaded(Option<Limits>, Vec<String>),
    Failed(Error),
    Budget(Result<Limits>),
    Unloaded,
}

/// Sends a model the news of one of its epochs.
#[derive(Clone, Debug)]
pub struct Reporter(pub Sender<(Epoch, HostMessage)>, pub Epoch);

impl Reporter {
    pub fn tell(&self, news: HostMessage) {
        _ = self.0.try_send((self.1.clone(), news));
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory: Bytes,
    pub context: usize,
}

impl Limits {
    pub fn of(engine: &Engine) -> Self {
        Self { memory: engine.memory(), context: engine.context() }
    }
}

/// A load that has not ended. Dropping it cancels the load.
#[derive(Debug)]
pub struct Loading {
    cancel: Option<Cancel>,
    /// The latest report. A queue of them would have the frame free memory that the loading thread
    /// allocated, and so wait for the allocator's lock while that thread is busiest.
    pub progress: Receiver<LoadProgress>,
    /// The builder, for as long as it has assets that the `AssetServer` has yet to find.
    pub unresolved: Option<EngineBuilder>,
    /// Whether those have been looked for.
    #[cfg_attr(not(feature = "asset"), expect(dead_code, reason = "it is for that feature"))]
    pub has_looked: bool,
    /// The host waits for this, so that the jobs which follow the load apply to its engine.
    resolved: Sender<Result<EngineBuilder>>,
}

impl Loading {
    /// Has `host` drop its engine and then build another, so that the two are never in memory together.
    pub fn start(builder: EngineBuilder, host: &Host, reporter: Reporter) -> Self {
        let (resolved, awaited) = bounded::<Result<EngineBuilder>>(1);
        let (latest, progress) = bounded(1);
        host.send(move |hosted| {
            hosted.unload();
            let Ok(builder) = awaited.recv_blocking() else { return };
            let workers = hosted.workers.clone();
            let builder =
                builder.map(|builder| builder.configure(|config| config.workers = workers));
            hosted.engine = catch_panic(|| build(builder?, &latest));
            reporter.tell(hosted.engine().map_or_else(HostMessage::Failed, loaded));
        });
        let cancel = Some(builder.callbacks.cancel.clone());
        let mut this =
            Self { cancel, progress, unresolved: Some(builder), has_looked: false, resolved };
        this.go_on_if_resolved();
        this
    }

    pub fn go_on_if_resolved(&mut self) {
        let is_resolved = |builder: &mut EngineBuilder| {
            builder.draft_model.iter().chain([&builder.model]).all(|it| it.handle().is_none())
        };
        if let Some(builder) = self.unresolved.take_if(is_resolved) {
            _ = self.resolved.try_send(Ok(builder));
        }
    }

    #[cfg(feature = "asset")]
    pub fn fail(&mut self, error: Error) {
        self.unresolved = None;
        _ = self.resolved.try_send(Err(error));
    }

    /// Finishes the load without raising the builder's cancel flag.
    pub fn end(mut self) {
        self.cancel = None;
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        self.cancel.iter().for_each(Cancel::cancel);
    }
}

fn build(mut builder: EngineBuilder, progress: &Sender<LoadProgress>) -> Result<Engine> {
    builder.callbacks.check_cancelled()?;
    let report = |stage| {
        let progress = progress.clone();
        move |done, total| _ = progress.force_send(LoadProgress { stage, done, total })
    };
    builder.callbacks.also_report(report(LoadStage::Converting), report(LoadStage::Reading));
    builder.build()
}

fn loaded(engine: &Engine) -> HostMessage {
    let mut notices = engine.notices().to_vec();
    if !engine.tokenizer().has_template() {
        notices.push("the model has no chat template, so messages are joined as plain text".into());
    }
    HostMessage::Loaded(Some(Limits::of(engine)), notices)
}
