//! Why a back end could not do its work.

use crate::Provider;

/// Why a back end could not be opened, or could not compute a job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cargo feature is off.
    #[error("this program was built without ONNX Runtime; build it with the cargo feature `onnx`")]
    NotBuilt,
    /// The library is missing, is something else, or is too old.
    #[error(
        "cannot load ONNX Runtime: {0}; install version 1.23 or later (`pip install onnxruntime`) \
         and set ORT_DYLIB_PATH to its library"
    )]
    Library(String),
    /// Nobody has said whether the library may send usage data.
    #[error(
        "ONNX Runtime was not started, since it would send usage data to Microsoft; set \
         ORT_DISABLE_TELEMETRY=1 to forbid that, and ORT_DYLIB_PATH to its library"
    )]
    Telemetry,
    /// The library has no such provider, or the provider found no device.
    #[error("ONNX Runtime's {provider} provider is not available: {cause}")]
    Provider {
        /// The one that was asked for.
        provider: Provider,
        /// What is wrong, and what to do.
        cause: String,
    },
    /// A block or a job contradicts itself, or a graph is not loaded.
    #[error("the dense back end was given {0}")]
    Invalid(String),
    /// A graph could not be built or run.
    #[error("the dense back end failed: {0}")]
    Failed(String),
    /// The arithmetic overflowed, or an input was not a number.
    #[error("the dense back end gave an output that is not finite")]
    NotFinite,
}
