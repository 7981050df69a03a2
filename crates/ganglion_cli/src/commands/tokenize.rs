//! `ganglion tokenize`: the token ids that a model would receive.

use std::path::PathBuf;

use bevy_ganglion::Chat;
use clap::Args;
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    input::TextInput,
    loading, output,
};

/// Print the token ids of a text or a chat, without loading the model's weights
#[derive(Args)]
pub struct Tokenize {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    model: PathBuf,
    #[command(flatten)]
    input: Input,
    /// Print one JSON object with both the token ids and the text
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Input {
    /// Text to tokenize verbatim, without the chat template
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the text from this file
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// JSON file with a "messages" list, to render with the model's chat template and tokenize
    #[arg(long, value_name = "FILE.json")]
    messages: Option<PathBuf>,
}

impl Tokenize {
    pub fn execute(self) -> Result {
        let Input { prompt, prompt_file, messages } = self.input;
        let mut input = match messages.as_ref().or(prompt_file.as_ref()) {
            Some(path) => TextInput::open(path)?,
            None => TextInput::from_argument(prompt.unwrap_or_default()),
        };
        let text = input.whole_text()?;
        let tokenizer = loading::builder(&self.model).tokenizer()?;

        let (tokens, text) = if messages.is_some() {
            let chat = Chat::from_json(text.as_bytes());
            let chat = chat.map_err(|error| Failure::in_file(input.name(), error))?;
            let encoded = tokenizer.encode_chat(&chat);
            let encoded = encoded.map_err(|error| Failure::in_file(input.name(), error))?;
            (encoded.tokens, encoded.text)
        } else {
            input.note_kept_line_ends();
            let tokens = tokenizer.encode(&text)?;
            let text = tokenizer.decode(&tokens);
            (tokens, text)
        };

        if self.json {
            return output::print_json(&json!({ "tokens": tokens, "text": text }));
        }
        output::print(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(" ") + "\n")
    }
}
