//! Why a GPU could not do its work.

use std::time::Duration;

/// Why a GPU could not be opened, or cannot be used any more.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no adapter, or none that is worth using.
    #[error("there is no GPU to use: {0}")]
    Missing(String),
    /// The device was reset, removed or destroyed.
    #[error("the GPU was lost")]
    Lost,
    /// An allocation was refused.
    #[error("the GPU is out of memory; give it less with `dense_memory`")]
    OutOfMemory,
    /// The driver made no progress for this long.
    #[error("the GPU did not answer for {0:?}")]
    Timeout(Duration),
    /// The arithmetic overflowed, or an input was not a number.
    #[error("the GPU gave a result that is not finite")]
    NotFinite,
    /// wgpu refused a call, or the driver failed.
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
