//! The Ganglion engine as a Bevy schedule.
//!
//! Weights stay on flash, and are read into memory as tokens need them. Weight groups, cache segments, I/O
//! requests and XPU (processor) queues are entities, and the stages of a token are systems. Start at
//! `schedule.rs`, which defines the graph. `docs/architecture.md` has a walkthrough and a glossary.
//!
//! Each folder holds one feature's components, systems and plugin, and imports only from those below it:
//!
//! | Module | Has |
//! |---|---|
//! | `runtime`, `config`, `accelerator`, `buffers`, `restore` | The handle, which adds the plugins |
//! | `baselines` | The policies that the default is compared with |
//! | `replay` | Recording a run, and running a policy over it without weights |
//! | `policy` | The choices that only affect speed |
//! | `sequences` | Admission, batches, drafts and sampling |
//! | `prompt_cache`, `saved_kv` | KV caches on flash |
//! | `layers` | The forward pass |
//! | `queues` | The CPU, an NPU and a GPU, which compute clusters |
//! | `weights` | Groups, segments and reads |
//! | `kv` | Pages and recurrent states |
//! | `step` | A step's rows and activations |
//! | `compute` | Buffers, and sharing kernels' work among threads |
//! | `schedule`, `stage` | The sets and their order |
//! | `executor` | The threads |
//!
//! This crate is an implementation detail of `bevy_ganglion`. Applications should depend on that instead.

mod accelerator;
mod baselines;
mod buffers;
mod client;
mod compute;
mod config;
mod error;
mod executor;
mod kv;
mod layers;
mod notices;
mod policy;
mod prompt_cache;
mod queues;
mod replay;
mod request;
mod restore;
mod runtime;
mod saved_kv;
mod schedule;
mod sequences;
mod setup;
mod stage;
mod stats;
mod step;
mod usage;
mod weights;

pub use baselines::UnknownPolicy;
pub use buffers::BUFFERS;
pub use client::Client;
pub use config::Config;
pub use error::Error;
pub use executor::{Executor, Workers};
pub use layers::{Observation, Observer, Prediction, Routing, Sticky};
pub use notices::Notices;
pub use policy::{Pass, Policy};
pub use prompt_cache::PromptCacheOptions;
pub use queues::{DenseOptions, DenseStatus, Timing, WorkKind, XpuQueue};
pub use replay::{Record, Replayed, replay, wait_for_reads};
pub use request::{
    Cancel, Candidate, Draft, FinishReason, Generation, Owner, Priority, Request, Task, Update,
};
pub use runtime::Runtime;
pub use saved_kv::SavedKv;
pub use schedule::{Layer, LayerSet, Stage, Token, TokenSet};
pub use sequences::{FreeMemory, HeadWatcher};
pub use stage::PolicyApp;
pub use stats::{LiveStats, Stats};
pub use step::{Hold, Interrupt, Tracer};
pub use usage::{Counters, Usage};
pub use weights::{
    Firing, Guesses, Heat, IoRequest, LoadWatcher, Misses, NeuronCache, NeuronCluster, Place,
    Placement, Reading, Residency, Segment, SegmentKind, Split, Verify,
};
