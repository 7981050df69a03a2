//! Errors in reading or writing a recording.

use std::io;
use std::path::{Path, PathBuf};

/// A recording could not be read or written. The message names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct RecordingError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("cannot read it: {0}; check the path")]
    Read(io::Error),
    #[error("cannot write the recording: {0}; choose a writable folder with free space")]
    Write(io::Error),
    #[error(
        "this is neither a recording nor a route trace; make one with `ganglion run --record`, or \
         give a CSV file that starts with `# route_trace v1`"
    )]
    Foreign,
    #[error(
        "the file has format version {found}, but this build reads up to {known}; upgrade Ganglion"
    )]
    Version { found: u64, known: u64 },
    #[error("its arrays are compressed; save them with `numpy.savez`, not `savez_compressed`")]
    Compressed,
    #[error("the recording is corrupt: {0}; copy or record it again")]
    Damaged(String),
    #[error("invalid route trace: {0}; correct it, or use the original, unedited file")]
    Route(String),
    #[error("invalid data for a recording: {0}")]
    Refused(String),
}

impl Problem {
    pub fn at(self, path: &Path) -> RecordingError {
        RecordingError { path: path.into(), problem: self }
    }
}

/// Returns the formatted message as an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(super) use ensure;
