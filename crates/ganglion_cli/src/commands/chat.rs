//! `ganglion chat`: a conversation.
//!
//! Each turn sends the whole of it, and the engine computes only what it has not seen.

use std::path::PathBuf;

use bevy_ganglion::{Engine, FinishReason, Message, Request, Sampling};
use clap::Args;
use rustyline::{DefaultEditor, error::ReadlineError};

use crate::{
    failure::{Failure, Result},
    interrupt,
    loading::{self, DEFAULT_MODEL, Loading},
    options::{Generating, Replying, note_missing_template},
    output::{self, note},
};

/// The room that is kept for a reply, in tokens, unless that is over a quarter of the context.
const REPLY_ROOM: usize = 512;

/// Talk with a model. Ctrl-C stops a reply, and Ctrl-D leaves
#[derive(Args)]
pub struct Conversation {
    /// A hub id, a folder, a GGUF file or a pack
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    #[command(flatten)]
    reply: Replying,
    #[command(flatten)]
    engine: Generating,
}

impl Conversation {
    pub fn execute(self) -> Result {
        let sampling = self.reply.sampling()?;
        let engine = Loading::start(self.engine.apply(loading::builder(&self.model)))?.finish()?;
        note_missing_template(engine.tokenizer());
        let (context, seed) = (engine.context(), sampling.seed);
        note(format_args!(
            "Ctrl-C stops a reply, and Ctrl-D leaves. Context {context} tokens, seed {seed}."
        ));

        let mut editor = DefaultEditor::new().map_err(unreadable)?;
        let mut turns = Vec::new();
        while let Some(line) = read_line(&mut editor)? {
            turns.push(Message::user(line));
            match self.make_room(&mut turns, &engine) {
                Ok(request) => turns.push(self.answer(request, sampling, &engine)?),
                Err(error) => {
                    note(format_args!("error: {error}"));
                    turns.pop();
                }
            }
        }
        Ok(())
    }

    /// Drops the oldest exchanges until there is room for a reply, and returns the request for it.
    /// If the last turn cannot be answered even alone, none is dropped.
    fn make_room(
        &self,
        turns: &mut Vec<Message>,
        engine: &Engine,
    ) -> bevy_ganglion::Result<Request> {
        let context = engine.context();
        let room = REPLY_ROOM.min(context / 4).min(self.reply.max_tokens.unwrap_or(usize::MAX));
        let request = |first: usize| self.reply.request_for(&turns[first..], engine.tokenizer());
        let fits = |&first: &usize| {
            engine.check(&request(first)).is_ok_and(|tokens| tokens + room <= context)
        };
        let last = turns.len() - 1;
        engine.check(&request(last))?;
        let first = (0..last).step_by(2).find(fits).unwrap_or(last);
        let request = request(first);
        if first > 0 {
            note(format_args!(
                "note: the context is full, so the oldest {first} turns are dropped"
            ));
            turns.drain(..first);
        }
        Ok(request)
    }

    /// Streams the reply. One that is cut short stays in the conversation as far as it went.
    fn answer(&self, request: Request, sampling: Sampling, engine: &Engine) -> Result<Message> {
        let reply = engine.generate(self.reply.limit(request).sampling(sampling))?;
        let completion = interrupt::cancelling(reply.canceller(), || output::stream(reply))?;
        let usage = completion.usage;
        let ending = match completion.finish_reason {
            FinishReason::Cancelled => "; stopped",
            FinishReason::Length => "; cut off at the limit",
            _ => "",
        };
        note(format_args!(
            "[{} tokens at {:.1}/s; {} of the prompt's {} reused{ending}]",
            usage.generated_tokens(),
            usage.decode_tokens_per_second(),
            usage.reused_tokens(),
            usage.prompt_tokens(),
        ));
        Ok(Message::assistant(completion.text))
    }
}

/// The next line that is not blank, or `None` at the end of the input.
fn read_line(editor: &mut DefaultEditor) -> Result<Option<String>> {
    loop {
        match editor.readline("> ") {
            Ok(line) if line.trim().is_empty() => {}
            Ok(line) => {
                editor.add_history_entry(&line).map_err(unreadable)?;
                return Ok(Some(line.trim_start_matches('\u{feff}').to_owned()));
            }
            Err(ReadlineError::Interrupted) => {}
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(unreadable(error)),
        }
    }
}

fn unreadable(cause: ReadlineError) -> Failure {
    Failure::Error(format!("cannot read standard input: {cause}"))
}
