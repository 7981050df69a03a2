//! The `ganglion` binary as a script uses it, on the tiny models in `assets/`.

mod cache;
mod chat;
mod dense;
#[cfg(feature = "gpu")]
mod gpu;
mod grammars;
mod laboratory;
mod limits;
#[cfg(target_os = "linux")]
mod machine;
mod outputs;
mod plan;
mod predictors;
mod refusals;
mod run;
mod serve;
mod shared_data;
mod support;
#[cfg(target_os = "linux")]
mod terminal;
mod tools;
