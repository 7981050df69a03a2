//! The back end on real ONNX Runtime, whose library `ORT_DYLIB_PATH` names.

mod outputs;
mod support;
