//! `ganglion chat`: a conversation.
//!
//! Each turn sends the whole of it, and the engine computes only what it has not seen.

use std::{
    io::{self, BufRead, IsTerminal, Read},
    mem,
    path::PathBuf,
};

use bevy_ganglion::{Bytes, FinishReason, Reply, Request, Turn};
use clap::Args;
use rustyline::{DefaultEditor, error::ReadlineError};

use crate::{
    failure::{Failure, Result},
    interrupt,
    loading::{self, DEFAULT_MODEL, Loading},
    options::{Generating, Replying, note_missing_template},
    output::{self, note},
};

/// Talk with a model. Ctrl-C stops a reply, and Ctrl-D leaves
#[derive(Args)]
pub struct Chat {
    /// A hub id, ollama:NAME, a folder, a GGUF file or a pack
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    #[command(flatten)]
    reply: Replying,
    #[command(flatten)]
    engine: Generating,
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
            "Ctrl-C stops a reply, and Ctrl-D leaves. Context {context} tokens, seed {seed}."
        ));

        let mut editor = DefaultEditor::new().map_err(unreadable)?;
        let mut conversation = self.reply.conversation().with_sampling(sampling);
        conversation.grammar = grammar;
        let mut left_out = 0;
        while let Some(line) = read_line(&mut editor, Request::max_prompt_bytes(context))? {
            conversation.push(Turn::user(line));
            match engine.reply(&conversation) {
                Ok(reply) => {
                    if reply.left_out() > mem::replace(&mut left_out, reply.left_out()) {
                        note(format_args!(
                            "note: the context is full, so the oldest {left_out} turns are dropped"
                        ));
                    }
                    conversation.push(answer(reply)?);
                }
                Err(error) => {
                    note(format_args!("error: {error}"));
                    conversation.messages_mut().pop();
                }
            }
        }
        Ok(())
    }
}

/// Streams the reply. One that is cut short stays in the conversation as far as it went.
fn answer(reply: Reply) -> Result<Turn> {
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
    Ok(completion.turn())
}

/// The next line that is not blank, or `None` at the end of the input.
fn read_line(editor: &mut DefaultEditor, max_bytes: usize) -> Result<Option<String>> {
    loop {
        let is_typed = io::stdin().is_terminal();
        match if is_typed { editor.readline("> ") } else { read_piped(max_bytes) } {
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

/// The editor would read a line from a pipe to its end, however far off that is.
fn read_piped(max_bytes: usize) -> rustyline::Result<String> {
    let mut line = Vec::new();
    match io::stdin().lock().take(max_bytes as u64 + 1).read_until(b'\n', &mut line)? {
        0 => Err(ReadlineError::Eof),
        len if len > max_bytes => {
            Err(io::Error::other(format!("a line is over {} long", Bytes::from(max_bytes))).into())
        }
        _ => Ok(line.lines().next().transpose()?.unwrap_or_default()),
    }
}

fn unreadable(cause: ReadlineError) -> Failure {
    Failure::Error(format!("cannot read standard input: {cause}"))
}
