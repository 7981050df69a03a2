//! What can be wrong with a model's text files, or with the text given to it.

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
    /// A file is not what its name says.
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
        /// What it asks for.
        feature: String,
        /// What could stand in its place.
        supported: String,
    },
    /// Text is in an encoding that is not read.
    #[error("the text is {found}; save it as UTF-8")]
    Encoding {
        /// The encoding, as far as it can be told.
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
    /// The template called `raise_exception`, or does not know a role: the chat is at fault.
    #[error("the model's chat template rejects these messages: {reason}")]
    ChatRejected {
        /// The template's own words.
        reason: String,
    },
    /// A request's tools, calls or settings contradict each other, or cannot be read.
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
    /// A prompt is so far past the context that it was not tokenized whole.
    #[error(
        "the prompt has about {tokens} tokens, and the context holds {context}: shorten the prompt, \
         or allow a longer context or more memory"
    )]
    TooLong {
        /// An estimate of its length.
        tokens: usize,
        /// The length of the context.
        context: usize,
    },
    /// A chat cannot be rendered in the memory that there is for it.
    #[error(
        "the chat template needs more than the {} KiB of memory that there is for rendering these \
         messages: shorten them, allow a longer context, or give a raw prompt",
        bytes >> 10
    )]
    OutOfMemory {
        /// The limit.
        bytes: usize,
    },
    /// The tokenizer cannot get through a text within its bounds on time and size.
    #[error("the text cannot be tokenized: {cause}; give it in shorter parts")]
    TooCostly {
        /// The bound that was reached.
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
