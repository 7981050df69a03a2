//! `ganglion chat`: a conversation.
//!
//! Each turn sends the whole conversation, and the engine prefills only the tokens that are not in
//! its KV cache.

mod input;
mod session;

use std::path::PathBuf;

use bevy_ganglion::Request;
use clap::Args;

use crate::{
    failure::Result,
    loading::{self, DEFAULT_MODEL, Loading},
    options::{GenerationOptions, ReplyOptions, note_missing_template},
    output::note,
};
use input::{Input, Line};
use session::Session;

/// Chat with a model in the terminal. Ctrl-C stops a reply, and Ctrl-D exits
#[derive(Args)]
pub struct Chat {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    engine: GenerationOptions,
}

impl Chat {
    pub fn execute(self) -> Result {
        let sampling = self.reply.sampling()?;
        let (builder, grammar) =
            self.reply.form.apply(loading::builder(&self.model), self.engine.budget(), 1)?;
        let engine = Loading::start(self.engine.apply(builder)?)?.finish()?;
        note_missing_template(engine.tokenizer());
        let (context, seed) = (engine.context(), sampling.seed);
        note(format_args!(
            "/help lists the commands. Ctrl-C stops a reply, and Ctrl-D exits. Context {context} tokens, seed {seed}."
        ));

        let mut input = Input::new(Request::max_prompt_bytes(context))?;
        let mut conversation = self.reply.conversation().with_sampling(sampling);
        conversation.grammar = grammar;
        let mut session = Session::new(&engine, conversation);
        while let Some(line) = input.next()? {
            match line {
                Line::Turn(text) => session.say(text)?,
                Line::Command(command) if session.run_command(&command)?.is_break() => break,
                Line::Command(_) => {}
            }
        }
        Ok(())
    }
}
