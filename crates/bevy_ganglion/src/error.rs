//! One error for the whole library: a sentence for the user, and a kind for the program.

use std::{fmt, io};

use ganglion_plan::{Bytes, PlanError};
use ganglion_text::{GrammarError, TextError};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. It displays the file, the cause and the next step.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The part of an [`Error`] that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model, one of its files, or a saved conversation is not there.
    NotFound,
    /// A file is truncated, or contradicts its format or its checksums.
    Damaged,
    /// A file needs something that is not implemented, or is of another kind.
    Unsupported,
    /// The hub could not be reached, or refused.
    Download,
    /// The memory budget is below the least that would do.
    #[non_exhaustive]
    BudgetTooSmall {
        /// A budget that works with the same settings.
        least: Bytes,
    },
    /// The prompt does not fit the context.
    #[non_exhaustive]
    PromptTooLong {
        /// The length of the prompt, or an estimate if it was refused by its
        /// [bytes](crate::Request::max_prompt_bytes) or by the memory that it takes to render.
        tokens: usize,
        /// The length of the context.
        context: usize,
    },
    /// A setting, a prompt, a chat or a grammar cannot be used.
    InvalidInput,
    /// The system refused a read, a write, memory or a thread.
    System,
    /// A [`Cancel`](crate::Cancel) flag ended a conversion or a load, or a typed reply was ended early.
    Cancelled,
    /// The engine's thread has ended, and no request to it will succeed.
    Stopped,
}

impl Error {
    /// What sort of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Says which model this is about.
    pub(crate) fn about(self, model: &str) -> Self {
        Self::new(self.kind, format_args!("{model}: {self}"))
    }

    // These are not `From`, which would make the inner crates' errors part of the API.

    pub(crate) fn model(error: ganglion_model::Error) -> Self {
        use ganglion_model::Error::*;
        let kind = match error {
            OverBudget { needed, limit, .. } => {
                let least = Bytes::mib(limit.reserved.saturating_add(needed).div_ceil(1 << 20));
                let budget = Bytes(limit.budget);
                let message = format!(
                    "a memory budget of {budget} is too small: {error}, so this model needs at least {least}"
                );
                return Self::new(ErrorKind::BudgetTooSmall { least }, message);
            }
            Missing { .. } => ErrorKind::NotFound,
            Truncated { .. } | Damaged { .. } => ErrorKind::Damaged,
            Unsupported { .. } => ErrorKind::Unsupported,
            Download { .. } => ErrorKind::Download,
            Cancelled => ErrorKind::Cancelled,
            _ => ErrorKind::System,
        };
        Self::new(kind, error)
    }

    pub(crate) fn text(error: TextError) -> Self {
        let kind = match error {
            TextError::NoTokenizer => ErrorKind::NotFound,
            TextError::Malformed { .. } => ErrorKind::Damaged,
            TextError::Unsupported { .. } => ErrorKind::Unsupported,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }

    pub(crate) fn grammar(error: GrammarError) -> Self {
        let is_built = error != GrammarError::NotBuilt;
        Self::new(if is_built { ErrorKind::InvalidInput } else { ErrorKind::Unsupported }, error)
    }

    pub(crate) fn plan(error: PlanError) -> Self {
        let kind = match error {
            PlanError::BudgetTooSmall { least, .. } => ErrorKind::BudgetTooSmall { least },
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }

    pub(crate) fn runtime(error: ganglion_runtime::Error) -> Self {
        use ganglion_runtime::Error::*;
        let kind = match error {
            PromptTooLong { tokens, context } => ErrorKind::PromptTooLong { tokens, context },
            EmptyPrompt
            | UnknownToken { .. }
            | NoDraft
            | BestOf(_)
            | Logprobs(_)
            | Grammar(_)
            | Sampling(_)
            | Schedule(_)
            | Policy(_)
            | OfflinePolicy(_)
            | LivePolicy(_)
            | Routing(_)
            | Inspection(_)
            | CacheTooSmall { .. }
            | NoCacheSize => ErrorKind::InvalidInput,
            Damaged { .. } | Changed { .. } | Model(_) | NotFinite => ErrorKind::Damaged,
            Read { ref cause, .. } if cause.kind() == io::ErrorKind::UnexpectedEof => {
                ErrorKind::Damaged
            }
            Cancelled => ErrorKind::Cancelled,
            _ => ErrorKind::System,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
