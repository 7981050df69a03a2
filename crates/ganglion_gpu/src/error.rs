//! The crate's error type.

use std::time::Duration;

/// Why a GPU could not be opened, or cannot be used any more.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no adapter, or only a software one, or its device could not be created.
    #[error("there is no GPU to use: {0}")]
    Missing(String),
    /// The device was reset, removed or destroyed.
    #[error("the GPU was lost (the device was reset, removed or destroyed)")]
    Lost,
    /// An allocation failed.
    #[error("the GPU is out of memory; lower `--dense-memory` (`dense_memory` in the library)")]
    OutOfMemory,
    /// The driver made no progress for this long.
    #[error("the GPU did not answer for {0:?}")]
    Timeout(Duration),
    /// The arithmetic overflowed, or an input was not a number.
    #[error("the GPU returned a result that is not finite")]
    NotFinite,
    /// wgpu rejected a call, or the driver failed.
    #[error("the GPU failed: {0}")]
    Failed(String),
}

impl From<wgpu::Error> for Error {
    fn from(error: wgpu::Error) -> Self {
        match error {
            wgpu::Error::OutOfMemory { .. } => Self::OutOfMemory,
            // A notice is one line.
            other => {
                Self::Failed(other.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
            }
        }
    }
}
