//! The crate's error type. Every message names the file, the cause and the next step.

use std::io;

/// A `Result` that defaults to this crate's error type.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be read or converted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model, or one of its files, was not found.
    #[error("{file}: not found. {advice}")]
    Missing {
        /// A path, hub id or URL.
        file: String,
        /// The next step.
        advice: String,
    },
    /// A file is shorter than its header says.
    #[error(
        "{file} is truncated: it has {found} bytes, and needs at least {needed}. \
         Download, copy or convert it again"
    )]
    Truncated {
        /// A path or URL.
        file: String,
        /// Its minimum expected size in bytes.
        needed: u64,
        /// Its actual size in bytes.
        found: u64,
    },
    /// A file is corrupt: it is inconsistent, violates its format or fails a checksum.
    #[error("{file} is damaged: {problem}. Download, copy or convert it again")]
    Damaged {
        /// A path or URL.
        file: String,
        /// What was found.
        problem: String,
    },
    /// A file or a request is not supported.
    #[error("{file}: {problem}. {advice}")]
    Unsupported {
        /// A path, hub id or URL.
        file: String,
        /// What was found.
        problem: String,
        /// The next step.
        advice: String,
    },
    /// The Hub could not be reached, or denied the request.
    #[error("cannot download {file}: {problem}. {advice}")]
    Download {
        /// A hub id or URL.
        file: String,
        /// What happened.
        problem: String,
        /// The next step.
        advice: String,
    },
    /// The disk does not have enough free space for the pack.
    #[error(
        "{file} needs {} MiB, and its disk has {} MiB free. Free some space (`ganglion cache` \
         lists converted models), or use another disk (GANGLION_CACHE moves the cache)",
        needed.div_ceil(1 << 20),
        free >> 20
    )]
    NoSpace {
        /// The pack's path.
        file: String,
        /// Its size in bytes.
        needed: u64,
        /// The bytes that are free.
        free: u64,
    },
    /// Parsing a file would take more memory than the [limit](crate::Source::parse_within).
    #[error("reading {file} takes about {} MiB", needed.div_ceil(1 << 20))]
    OverBudget {
        /// A path, hub id or URL.
        file: String,
        /// The bytes needed to parse this file and those parsed before it.
        needed: u64,
        /// The limit.
        limit: crate::ParseLimit,
    },
    /// An I/O operation failed.
    #[error("cannot {action} {file}: {cause}. {}", advice_for(cause))]
    Io {
        /// The operation, as a verb such as `"read"`.
        action: &'static str,
        /// A path.
        file: String,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The cancel flag was set.
    #[error("the conversion was cancelled")]
    Cancelled,
}

fn advice_for(cause: &io::Error) -> &'static str {
    /// `EMFILE`, which has this number on every Unix.
    const TOO_MANY_OPEN_FILES: i32 = 24;
    match cause.kind() {
        _ if cfg!(unix) && cause.raw_os_error() == Some(TOO_MANY_OPEN_FILES) => {
            "Raise `ulimit -n`, or split the pack into fewer parts"
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "Free some space",
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "Check its permissions, or use another folder"
        }
        _ => "Check the path and its disk, then try again",
    }
}

impl Error {
    pub(crate) fn missing(file: impl ToString, advice: impl ToString) -> Self {
        Self::Missing { file: file.to_string(), advice: advice.to_string() }
    }

    pub(crate) fn damaged(file: impl ToString, problem: impl ToString) -> Self {
        Self::Damaged { file: file.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn unsupported(
        file: impl ToString,
        problem: impl ToString,
        advice: impl ToString,
    ) -> Self {
        let (file, problem, advice) = (file.to_string(), problem.to_string(), advice.to_string());
        Self::Unsupported { file, problem, advice }
    }

    /// For `map_err`. One of our own errors that travelled through [`io::Read`] comes out as it was.
    pub(crate) fn io(action: &'static str, file: impl ToString) -> impl Fn(io::Error) -> Self {
        move |cause| match cause.downcast::<Self>() {
            Ok(ours) => ours,
            Err(cause) => Self::Io { action, file: file.to_string(), cause },
        }
    }

    /// Fails unless a file of `found` bytes reaches to `needed`.
    pub(crate) fn check_len(file: &str, needed: u64, found: u64) -> Result<()> {
        if needed > found {
            return Err(Self::Truncated { file: file.to_owned(), needed, found });
        }
        Ok(())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
