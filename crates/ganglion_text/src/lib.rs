//! Everything between a user's words and a model's logits: tokenizers, chat templates, sampling
//! and stop strings.
//!
//! A [`TextModel`] is loaded once from a model's own files and shared. A reply then takes four
//! small values, each of which owns its state: a [`Sampler`] turns logits into a token, a
//! [`StreamDecoder`] turns tokens into whole characters, a [`ReplyParser`] sets thinking and tool
//! calls aside, and a [`StopFilter`] decides how much of the answer is shown. One that follows a
//! [`Grammar`] takes a [`Matcher`] as well.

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
