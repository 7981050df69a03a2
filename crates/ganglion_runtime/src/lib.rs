//! The Ganglion engine as a Bevy schedule.
//!
//! Weights stay on flash in neuron clusters, and come into a cache as tokens need them. Clusters,
//! cache segments, reads and compute queues are entities, and the stages of a token are systems.
//! The graph is in `schedule.rs`, with a module for each stage under `token` and `layer`. The state
//! is in `world`, the cache's books are in `cache`, and the choices that only affect speed are in
//! `policy`. `replay` runs those last two without a model. `neurons` adds the systems of a model
//! whose sparsity goes down to single neurons, and `accelerator` those that put an NPU to work.
//!
//! This crate is the inside of `bevy_ganglion`, which is what apps depend on.

mod accelerator;
mod cache;
mod census;
mod config;
mod error;
mod executor;
mod layer;
mod neurons;
mod policy;
mod replay;
mod request;
mod runtime;
mod saved_kv;
mod schedule;
mod submit;
mod token;
mod world;

pub use accelerator::{DenseOptions, DenseStatus, Lane, Timing};
pub use cache::{Heat, NeuronCluster, Placement};
pub use config::{Config, Hold, Interrupt, LoadWatcher, Verify};
pub use error::Error;
pub use executor::Executor;
pub use neurons::{Firing, Observation, Observer};
pub use policy::{
    Guesses, Misses, Pass, Policy, PolicyApp, Prediction, Reading, Split, Stage, UnknownPolicy,
};
pub use replay::{Record, Replayed, replay};
pub use request::{
    Cancel, Candidate, Counters, Draft, FinishReason, Generation, Owner, Priority, Request, Task,
    Update, Usage,
};
pub use runtime::Runtime;
pub use saved_kv::SavedKv;
pub use schedule::{Layer, LayerSet, Token, TokenSet};
pub use token::pressure::FreeMemory;
pub use world::Client;
