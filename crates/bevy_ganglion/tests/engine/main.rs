//! The engine as a program uses it, on the tiny models in `assets/`.

#[cfg(feature = "onnx")]
mod accelerating;
mod building;
mod calibrating;
mod calling;
mod choosing;
mod conversing;
mod drafting;
mod embedding;
#[cfg(target_os = "linux")]
mod faults;
mod formats;
mod generating;
mod in_place;
mod laboratory;
mod lifecycle;
mod plugin;
mod prompt_cache;
mod saving;
mod serializing;
mod steering;
mod support;
#[cfg(feature = "typed")]
mod typed;
