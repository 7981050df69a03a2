//! The back end on real ONNX Runtime, whose library `ORT_DYLIB_PATH` names.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod hexagon;
mod measure;
#[cfg(target_os = "linux")]
mod memory;
mod outputs;
mod refusals;
mod support;
