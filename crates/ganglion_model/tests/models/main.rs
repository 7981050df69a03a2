//! Models as users bring them, converted and checked against `transformers` and the formats' rules.

mod bundles;
mod cache;
mod checkpoints;
mod families;
#[cfg(target_os = "linux")]
mod faults;
mod fixtures;
mod found;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "hub")]
mod hub_gguf;
mod logits;
#[cfg(feature = "hub")]
mod mock_hub;
mod moved;
mod packs;
mod parts;
#[cfg(feature = "hub")]
mod resuming;
mod rewrites;
mod sparse_families;
mod writers;
