//! The library's error type: a message for the user, and a kind for the program.

use std::{fmt, io};

use ganglion_plan::{Bytes, PlanError};
use ganglion_text::{GrammarError, TextError};

/// A `Result` with this crate's [`Error`] as its default error type.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from the engine or the plugin. Its message names the file involved, the cause and what to
/// do next. Match on [`kind`](Self::kind) to handle it in code.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The category of an [`Error`], for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model, one of its files, or a saved conversation does not exist.
    NotFound,
    /// A file is truncated or corrupt: it is malformed, or does not match its checksums.
    Damaged,
    /// A file is of the wrong kind or needs something that is not implemented, or a request needs a
    /// cargo feature that is off.
    Unsupported,
    /// The Hugging Face Hub could not be reached, or rejected the request.
    Download,
    /// The memory budget is below the minimum for this model and these settings.
    #[non_exhaustive]
    BudgetTooSmall {
        /// The minimum budget with the same settings.
        least: Bytes,
    },
    /// The prompt does not fit the context.
    #[non_exhaustive]
    PromptTooLong {
        /// The length of the prompt in tokens. It is an estimate if the prompt was rejected before
        /// tokenization, for its [size in bytes](crate::Request::max_prompt_bytes) or for the memory
        /// needed to render its template.
        tokens: usize,
        /// The context length, in tokens.
        context: usize,
    },
    /// A setting, a prompt, a chat or a grammar is invalid.
    InvalidInput,
    /// The operating system failed a read or a write, or could not provide memory or a thread.
    System,
    /// A [`Cancel`](crate::Cancel) flag stopped a conversion or a load, or a typed reply was cancelled
    /// before it was complete.
    Cancelled,
    /// The engine's thread has ended, so every later request to this engine will fail too.
    Stopped,
}

impl Error {
    /// The category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Prefixes the message with the name of the model or file that it concerns.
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
