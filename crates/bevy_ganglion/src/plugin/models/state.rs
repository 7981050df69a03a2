//! A model's loading state, and run conditions for it.

use bevy_ecs::prelude::*;

use super::Ganglion;
use crate::{Bytes, Error};

/// A model's loading state.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ModelState {
    /// No model has been requested, or it has been unloaded. Prompts wait for the next model.
    Unloaded,
    /// The model is loading. Prompts wait for it.
    Loading(LoadProgress),
    /// The model is ready to answer prompts.
    Ready,
    /// It could not be loaded, and prompts fail with this error. Conversations can still be saved
    /// and restored.
    Failed(Error),
}

/// The progress of one stage of loading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// The current stage.
    pub stage: LoadStage,
    /// The bytes processed so far in this stage.
    pub done: Bytes,
    /// The total bytes in this stage, or zero if that is not known.
    pub total: Bytes,
}

/// The stages of loading, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadStage {
    /// Reading the model's metadata and its tokenizer.
    #[default]
    Opening,
    /// Downloading or converting the model to a pack. A pack, or a GGUF file that runs in place, skips this.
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

/// A run condition: the default model is ready.
pub fn model_ready(ganglion: Option<Res<Ganglion>>) -> bool {
    ganglion.is_some_and(|model| matches!(model.state(), ModelState::Ready))
}

/// A run condition: the default model is loading.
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
