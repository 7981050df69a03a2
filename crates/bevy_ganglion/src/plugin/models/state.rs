//! How far a model has come, and run conditions for that.

use bevy_ecs::prelude::*;

use super::Ganglion;
use crate::{Bytes, Error};

/// How far a model has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ModelState {
    /// None has been asked for, or it has been unloaded. Prompts wait for the next.
    Unloaded,
    /// It is on its way. Prompts wait for it.
    Loading(LoadProgress),
    /// It answers prompts.
    Ready,
    /// It could not be loaded, and prompts fail with this error. Conversations can still be saved
    /// and restored.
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

impl LoadProgress {
    /// The share of this stage that is done, from 0 to 1.
    pub fn fraction(&self) -> f32 {
        self.done.0 as f32 / self.total.0.max(1) as f32
    }
}

/// A run condition: the default model answers prompts.
pub fn model_ready(ganglion: Option<Res<Ganglion>>) -> bool {
    ganglion.is_some_and(|model| matches!(model.state(), ModelState::Ready))
}

/// A run condition: the default model is on its way.
pub fn model_loading(ganglion: Option<Res<Ganglion>>) -> bool {
    ganglion.is_some_and(|model| matches!(model.state(), ModelState::Loading(_)))
}

/// A run condition: the default model could not be loaded.
pub fn model_failed(ganglion: Option<Res<Ganglion>>) -> bool {
    ganglion.is_some_and(|model| matches!(model.state(), ModelState::Failed(_)))
}

/// A run condition: there is no default model.
pub fn model_unloaded(ganglion: Option<Res<Ganglion>>) -> bool {
    ganglion.is_none_or(|model| matches!(model.state(), ModelState::Unloaded))
}
