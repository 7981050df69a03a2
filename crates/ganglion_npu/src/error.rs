//! The crate's error type.

use crate::Provider;

/// Why a back end could not be opened, or could not compute a job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cargo feature `onnx` is not enabled.
    #[error("this program was built without ONNX Runtime; build it with the cargo feature `onnx`")]
    NotBuilt,
    /// The ONNX Runtime library is missing or too old, or the file is not that library.
    #[error(
        "cannot load ONNX Runtime: {0}; install version 1.23 or later (`pip install onnxruntime`) \
         and set ORT_DYLIB_PATH to its library"
    )]
    Library(String),
    /// `ORT_DISABLE_TELEMETRY` is set to neither 1 nor 0.
    #[error(
        "ONNX Runtime was not started, since it would send usage data to Microsoft; set \
         ORT_DISABLE_TELEMETRY=1 to disable that (or 0 to allow it), and ORT_DYLIB_PATH to its library"
    )]
    Telemetry,
    /// The library has no such provider, or the provider found no device.
    #[error("ONNX Runtime's {provider} provider is not available: {cause}")]
    Provider {
        /// The provider that was requested.
        provider: Provider,
        /// What is wrong, and what to do.
        cause: String,
    },
    /// A block or a job is malformed, or a graph is not loaded.
    #[error("the NPU back end was given {0}")]
    Invalid(String),
    /// A graph could not be built or run.
    #[error("the NPU back end failed: {0}")]
    Failed(String),
    /// The arithmetic overflowed, or an input was not a number.
    #[error("the NPU back end returned an output that is not finite")]
    NotFinite,
}
