//! The public API against its references. The scripts in `tests/fixtures` record what
//! `transformers`, `sentencepiece` and llama.cpp answer.

mod chats;
mod fixtures;
mod loading;
mod memory;
mod reasoning;
mod sampling;
mod sentencepiece;
mod shared_data;
mod streaming;
mod tokenizing;
