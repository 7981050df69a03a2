//! One module for each subcommand: its arguments, and what it does with them.

pub mod bench;
pub mod cache;
pub mod chat;
pub mod completions;
pub mod inspect;
pub mod pack;
pub mod perplexity;
pub mod plan;
pub mod replay;
pub mod run;
pub mod serve;
pub mod tokenize;
pub mod tradeoff;
pub mod train_predictor;
