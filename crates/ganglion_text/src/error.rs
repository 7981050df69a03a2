//! Errors from a model's tokenizer and template files, and from the text or chat being encoded.

use std::fmt::Display;

/// A failure to load a tokenizer, read a text file or render a chat.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TextError {
    /// None of the files holds a tokenizer.
    #[error(
        "the model has no tokenizer.json; save one with `transformers` \
         (`AutoTokenizer.save_pretrained`), or use a GGUF file of the model"
    )]
    NoTokenizer,
    /// A file is corrupt, or is not in the format that its name implies.
    #[error("{file} is damaged: {cause}; download or export the model again")]
    Malformed {
        /// The file's name.
        file: &'static str,
        /// What is wrong with it.
        cause: String,
    },
    /// A file asks for something that is not implemented.
    #[error("{file} needs {feature}, which is not supported; use a model with {supported}")]
    Unsupported {
        /// The file's name.
        file: &'static str,
        /// The unsupported feature.
        feature: String,
        /// The supported alternatives.
        supported: String,
    },
    /// Text is in an unsupported encoding.
    #[error("the text is {found}; save it as UTF-8")]
    Encoding {
        /// The encoding, as far as it could be detected.
        found: String,
    },
    /// A messages file does not hold a chat.
    #[error(
        "not a chat: {cause}; write an object such as \
         {{\"messages\": [{{\"role\": \"user\", \"content\": \"Hello\"}}]}}"
    )]
    NotAChat {
        /// What is wrong, and where.
        cause: String,
    },
    /// A chat was given to a model without a template.
    #[error("the model has no chat template; give it a raw prompt")]
    NoTemplate,
    /// The template rejected the chat: it called `raise_exception`, or it omits a role or the
    /// tools.
    #[error("the model's chat template rejects these messages: {reason}")]
    ChatRejected {
        /// The template's message, or a description of what it omits.
        reason: String,
    },
    /// A request's tools, calls or settings are malformed or contradict each other.
    #[error("{cause}")]
    Request {
        /// What is wrong, and where.
        cause: String,
    },
    /// The template could not be compiled or run.
    #[error(
        "the chat template in {file} failed: {cause}; check the messages, or give a raw prompt"
    )]
    Template {
        /// The file that holds the template.
        file: &'static str,
        /// What failed, and on which line.
        cause: String,
    },
    /// A prompt is so much longer than the context that its tokens were only estimated.
    #[error(
        "the prompt has about {tokens} tokens, and the context holds {context}: shorten the prompt, \
         or allow a longer context or more memory"
    )]
    TooLong {
        /// The estimated length of the prompt, in tokens.
        tokens: usize,
        /// The length of the context, in tokens.
        context: usize,
    },
    /// Rendering the chat would exceed the memory reserved for it.
    #[error(
        "the chat template needs more than the {} KiB of memory reserved for rendering these \
         messages: shorten them, allow a longer context, or give a raw prompt",
        bytes >> 10
    )]
    OutOfMemory {
        /// The memory limit, in bytes.
        bytes: usize,
    },
    /// Tokenizing the text would exceed the tokenizer's limits on work or size.
    #[error("the text cannot be tokenized: {cause}; give it in shorter parts")]
    TooCostly {
        /// The limit that was reached.
        cause: &'static str,
    },
}

impl TextError {
    pub(crate) fn malformed(file: &'static str, cause: impl Display) -> Self {
        Self::Malformed { file, cause: cause.to_string() }
    }

    pub(crate) fn unsupported(
        file: &'static str,
        feature: impl Display,
        supported: impl Display,
    ) -> Self {
        Self::Unsupported { file, feature: feature.to_string(), supported: supported.to_string() }
    }
}
