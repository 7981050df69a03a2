//! Tokenizers, chat templates, sampling, constrained decoding and reply parsing. This crate depends
//! on no other Ganglion crate.
//!
//! A [`TextModel`] is loaded once from a model's files and shared. Each reply then passes through
//! four small stateful values: a [`Sampler`] turns logits into a token, a [`StreamDecoder`] turns
//! tokens into whole characters, a [`ReplyParser`] separates reasoning and tool calls from the
//! answer, and a [`StopFilter`] cuts the answer at a stop string. A reply that is constrained by a
//! [`Grammar`] also needs a [`Matcher`].

mod calls;
mod chat;
mod dialect;
mod error;
mod file;
mod grammar;
mod hash;
mod load;
mod model;
mod parser;
mod python_json;
mod reasoning;
mod sampling;
mod stop;
mod stream;
mod template;
mod tokenizer;

pub use calls::{ToolCall, ToolChoice};
pub use chat::{Chat, EncodedChat, Message};
pub use dialect::Steering;
pub use error::TextError;
pub use file::decode_text_file;
pub use grammar::{Grammar, GrammarError, Matcher, TokenIndex};
pub use load::pooling::Pooling;
pub use model::TextModel;
pub use parser::{Parsed, ReplyParser, ThinkingAndCalls};
pub use python_json::quote_non_finite;
pub use sampling::{
    Adjustments, Logprobs, Sampler, Sampling, SamplingError, candidate_seed, token_log_probability,
    token_probability,
};
pub use stop::{Filtered, StopFilter};
pub use stream::StreamDecoder;
