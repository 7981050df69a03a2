//! The engine as a program uses it, on the tiny models in `assets/`.

#[cfg(feature = "onnx")]
mod accelerating;
mod building;
mod calibrating;
mod conversing;
mod generating;
mod lifecycle;
mod plugin;
mod saving;
mod support;
