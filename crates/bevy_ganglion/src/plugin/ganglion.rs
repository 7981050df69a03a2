//! The model, as systems see it.

use bevy_ecs::prelude::*;

use super::{
    BudgetChanged, ModelFailed,
    host::{Host, Job, News},
};
use crate::{Budget, Bytes, EngineBuilder, Error, Result, engine::lifecycle::token_interval};

/// The most news that one frame takes in.
const NEWS_PER_FRAME: usize = 256;

/// The state of the model, and the controls that a phone's life calls for.
///
/// No method waits. A change that is asked for during loading is made when that ends.
#[derive(Resource, Debug)]
pub struct Ganglion {
    pub(super) host: Host,
    state: ModelState,
    limits: Option<Limits>,
    is_suspended: bool,
}

/// How far the model has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ModelState {
    /// It is on its way. Prompts wait for it.
    Loading(LoadProgress),
    /// It answers prompts.
    Ready,
    /// It could not be loaded. Conversations can still be saved and restored.
    Failed(Error),
}

/// How far one stage of loading has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// What is being done.
    pub stage: LoadStage,
    /// How much of it has been.
    pub done: Bytes,
    /// How much there is, or nothing if that is not known.
    pub total: Bytes,
}

/// The stages of loading, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadStage {
    /// Reading the model's metadata and its tokenizer.
    #[default]
    Opening,
    /// Making a pack, from a download or from files. A pack skips this.
    Converting,
    /// Reading the weights that start in memory.
    Reading,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub memory: Bytes,
    pub context: usize,
}

impl LoadProgress {
    /// The share of this stage that is done, from 0 to 1.
    pub fn fraction(&self) -> f32 {
        self.done.0 as f32 / self.total.0.max(1) as f32
    }
}

impl Ganglion {
    pub(super) fn start(builder: EngineBuilder) -> Self {
        let state = ModelState::Loading(LoadProgress::default());
        Self { host: Host::spawn(builder), state, limits: None, is_suspended: false }
    }

    /// Whether the model is loading, is ready or has failed.
    pub fn state(&self) -> &ModelState {
        &self.state
    }

    /// The memory budget that the engine keeps to, once it is ready.
    pub fn memory(&self) -> Option<Bytes> {
        self.limits.map(|limits| limits.memory)
    }

    /// The most tokens in a prompt and its reply together, once the engine is ready.
    pub fn context(&self) -> Option<usize> {
        self.limits.map(|limits| limits.context)
    }

    /// Asks for [`Engine::set_memory`](crate::Engine::set_memory), which [`BudgetChanged`] answers.
    pub fn set_memory(&mut self, budget: impl Into<Budget>) {
        self.host.send(Job::SetMemory(budget.into(), self.host.interrupt.hold()));
    }

    /// Asks for [`Engine::suspend`](crate::Engine::suspend). It happens even if no frame follows.
    pub fn suspend(&mut self) {
        self.is_suspended = true;
        self.host.send(Job::Suspend(self.host.interrupt.hold()));
    }

    /// Asks for [`Engine::resume`](crate::Engine::resume).
    pub fn resume(&mut self) {
        self.is_suspended = false;
        self.host.send(Job::Resume);
    }

    /// Whether [`suspend`](Self::suspend) was called since the last [`resume`](Self::resume).
    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// Asks for [`Engine::set_speed_limit`](crate::Engine::set_speed_limit).
    ///
    /// # Errors
    ///
    /// If the limit is out of range.
    pub fn set_speed_limit(&mut self, tokens_per_second: Option<f32>) -> Result<()> {
        token_interval(tokens_per_second)?;
        self.host.send(Job::SetSpeedLimit(tokens_per_second));
        Ok(())
    }
}

pub(super) fn read_news(mut ganglion: ResMut<Ganglion>, mut commands: Commands) {
    for _ in 0..NEWS_PER_FRAME {
        let Some(news) = ganglion.host.news() else { break };
        match news {
            News::Progress(progress) => ganglion.state = ModelState::Loading(progress),
            News::Loaded(limits, event) => {
                (ganglion.state, ganglion.limits) = (ModelState::Ready, Some(limits));
                commands.trigger(event);
            }
            News::Failed(error) => {
                (ganglion.state, ganglion.limits) = (ModelState::Failed(error.clone()), None);
                commands.trigger(ModelFailed { error });
            }
            News::Budget(result) => {
                ganglion.limits = result.as_ref().ok().copied().or(ganglion.limits);
                commands.trigger(BudgetChanged { result: result.map(|limits| limits.memory) });
            }
            News::Saved(event) => commands.trigger(event),
        }
    }
}
