//! The ways in which a command ends early, and the exit code of each.

use std::{fmt::Display, io, process::ExitCode};

use bevy_ganglion::ErrorKind;

use crate::{interrupt, output::note};

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// The arguments are invalid.
    Usage(String),
    /// The command failed.
    Error(String),
    /// The user pressed Ctrl-C.
    Interrupted,
    /// The reader of standard output closed it.
    OutputClosed,
}

impl Failure {
    /// An error in the contents of `file`.
    pub fn in_file(file: impl Display, problem: impl Display) -> Self {
        Self::Error(format!("{file}: {problem}"))
    }

    pub fn io(action: &str, file: impl Display, cause: io::Error) -> Self {
        Self::Error(format!("cannot {action} {file}: {cause}. Check the path, then try again"))
    }

    pub fn report(self) -> ExitCode {
        if let Self::Usage(message) | Self::Error(message) = &self {
            note(format_args!("error: {message}"));
        }
        ExitCode::from(match self {
            Self::OutputClosed => 0,
            Self::Error(_) => 1,
            Self::Usage(_) => 2,
            Self::Interrupted => interrupt::EXIT_CODE,
        })
    }
}

impl From<bevy_ganglion::Error> for Failure {
    fn from(error: bevy_ganglion::Error) -> Self {
        match error.kind() {
            ErrorKind::Cancelled => Self::Interrupted,
            ErrorKind::BudgetTooSmall { least, .. } => {
                Self::Error(format!("{error}. Try --memory {least}"))
            }
            _ => Self::Error(error.to_string()),
        }
    }
}

impl From<ganglion_model::Error> for Failure {
    fn from(error: ganglion_model::Error) -> Self {
        match error {
            ganglion_model::Error::Cancelled => Self::Interrupted,
            _ => Self::Error(error.to_string()),
        }
    }
}
