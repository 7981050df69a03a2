//! The training tokens and the held-out tokens.

use bevy_ganglion::Tokenizer;
use ganglion_train::MIN_SAMPLES;

use super::TrainPredictor;
use crate::{
    failure::{Failure, Result},
    input::{self, TextInput},
    process,
};

const MIN_HELD_OUT: usize = 128;
/// Each held-out token takes a full row of logits on disk.
const MAX_HELD_OUT: usize = 4096;
/// If the text is too short for both maximums, one token in this many is held out.
const HELD_OUT_PARTS: usize = 10;

pub struct Texts {
    pub training: Vec<u32>,
    pub held_out: Vec<u32>,
}

pub struct Inputs {
    text: TextInput,
    held_out: Option<TextInput>,
}

impl Texts {
    pub fn open(command: &TrainPredictor) -> Result<Inputs> {
        let text = TextInput::open(&command.text)?;
        Ok(Inputs { text, held_out: command.held_out.as_deref().map(TextInput::open).transpose()? })
    }

    pub fn memory(command: &TrainPredictor) -> u64 {
        input::token_memory(&command.text, command.tokens.saturating_add(MAX_HELD_OUT))
    }
}

impl Inputs {
    /// Tokenizes the texts, keeping at most `most` tokens for training.
    pub fn tokenize(self, tokenizer: &Tokenizer, most: usize) -> Result<Texts> {
        let read = |mut input: TextInput, least: usize, most| {
            let tokens = input.tokens(tokenizer, most)?;
            if tokens.len() < least {
                let found = tokens.len();
                let problem =
                    format!("it has {found} tokens, and needs {least}: give a longer text");
                return Err(Failure::in_file(input.name(), problem));
            }
            Ok(tokens)
        };
        let texts = if let Some(held_out) = self.held_out {
            let held_out = read(held_out, MIN_HELD_OUT, MAX_HELD_OUT)?;
            Texts { training: read(self.text, MIN_SAMPLES, most)?, held_out }
        } else {
            let least = MIN_SAMPLES + MIN_HELD_OUT;
            let mut training = read(self.text, least, most.saturating_add(MAX_HELD_OUT))?;
            let held = (training.len() / HELD_OUT_PARTS).clamp(MIN_HELD_OUT, MAX_HELD_OUT);
            let held_out = training.split_off(most.min(training.len() - held));
            Texts { training, held_out }
        };
        process::release_heap();
        Ok(texts)
    }
}
