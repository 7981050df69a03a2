//! The public API against its references. The scripts in `tests/fixtures` record what
//! `transformers`, `sentencepiece`, `mistral_common` and llama.cpp answer.

mod adjusting;
mod chats;
mod families;
mod fixtures;
#[cfg(feature = "grammar")]
mod forcing;
#[cfg(feature = "grammar")]
mod grammars;
mod loading;
mod memory;
mod parsing;
mod reasoning;
mod requests;
mod sampling;
#[cfg(feature = "grammar")]
mod schemas;
mod sentencepiece;
mod shared_data;
mod streaming;
mod tekken;
mod tokenizing;
