//! A conversation's turns, and the commands that change it.

use std::{
    mem,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use bevy_ganglion::{Conversation, Engine, FinishReason, Turn};

use crate::{
    failure::Result,
    interrupt,
    output::{self, note},
};

const HELP: &str = "\
/system [TEXT]  Set the system message, or show it
/retry          Regenerate the last reply
/clear          Clear the conversation, except for the system message
/save FILE      Save the conversation
/load FILE      Resume a saved conversation
/bye            Exit, like Ctrl-D
\"\"\"             Begin or end a multi-line message. Alt-Enter and pasting also keep lines together";

pub struct Session<'a> {
    engine: &'a Engine,
    conversation: Conversation,
    /// How many dropped turns the user has already been told about.
    left_out: usize,
}

impl<'a> Session<'a> {
    pub fn new(engine: &'a Engine, conversation: Conversation) -> Self {
        Self { engine, conversation, left_out: 0 }
    }

    pub fn say(&mut self, text: String) -> Result {
        self.conversation.push(Turn::user(text));
        if !self.answer()? {
            self.conversation.messages_mut().pop();
        }
        Ok(())
    }

    /// Runs a slash command, given without its slash, and returns whether the chat continues.
    pub fn run_command(&mut self, command: &str) -> Result<ControlFlow<()>> {
        let (name, rest) = command.split_once(char::is_whitespace).unwrap_or((command, ""));
        let leading =
            self.conversation.messages().iter().take_while(|it| it.role == "system").count();
        match (name, rest.trim()) {
            ("bye" | "exit" | "quit", "") => return Ok(ControlFlow::Break(())),
            ("help" | "?", _) => note(HELP),
            ("clear", "") => {
                self.conversation.messages_mut().truncate(leading);
                self.left_out = 0;
                note("The conversation is cleared.");
            }
            ("system", "") => match self.conversation.messages()[..leading].first() {
                Some(system) => note(system.plain_text()),
                None => note("There is no system message."),
            },
            ("system", text) => {
                self.conversation.messages_mut().splice(..leading, [Turn::system(text)]);
                note("The system message is set.");
            }
            ("retry", "") => self.retry()?,
            ("save" | "load", "") => note(format_args!("error: /{name} needs the name of a file")),
            ("save", file) => self.save(&path_of(file)),
            ("load", file) => self.load(&path_of(file)),
            _ => note(format_args!(
                "error: /{command} is not a command: see /help, or put it in \"\"\" to send it as text"
            )),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn retry(&mut self) -> Result {
        let Some(last) = self.conversation.messages().iter().rposition(|it| it.role == "user")
        else {
            note("error: there is no turn to answer again");
            return Ok(());
        };
        let earlier = self.conversation.messages_mut().split_off(last + 1);
        // The same seed would give the same reply.
        let seed = &mut self.conversation.sampling.seed;
        *seed = seed.wrapping_add(1);
        if !self.answer()? {
            self.conversation.messages_mut().extend(earlier);
        }
        Ok(())
    }

    fn save(&self, path: &Path) {
        if path.exists() && Conversation::read(path).is_err() {
            return note(format_args!(
                "error: {} is not a saved conversation, so it is left as it is",
                path.display()
            ));
        }
        match self.engine.save(&self.conversation, path) {
            Ok(()) => note(format_args!("Saved to {}.", path.display())),
            Err(error) => note(format_args!("error: {error}")),
        }
    }

    fn load(&mut self, path: &Path) {
        match self.engine.restore(path) {
            Ok(restored) => {
                (self.conversation, self.left_out) = (restored.conversation, 0);
                let count = self.conversation.messages().len();
                note(format_args!(
                    "Loaded {count} messages and their settings from {}.",
                    path.display()
                ));
            }
            Err(error) => note(format_args!("error: {error}")),
        }
    }

    /// Streams the reply, or returns `false` if the engine rejects the request. An interrupted
    /// reply stays in the conversation as far as it got.
    fn answer(&mut self) -> Result<bool> {
        let reply = match self.engine.reply(&self.conversation) {
            Ok(reply) => reply,
            Err(error) => {
                note(format_args!("error: {error}"));
                return Ok(false);
            }
        };
        let left_out = reply.left_out();
        if left_out > mem::replace(&mut self.left_out, left_out) {
            note(format_args!(
                "note: the context is full, so the oldest {left_out} turns are dropped"
            ));
        }
        let completion =
            interrupt::cancelling(reply.canceller(), || output::stream(self.engine, reply))?;
        let usage = completion.usage;
        let ending = match completion.finish_reason {
            FinishReason::Cancelled => "; stopped",
            FinishReason::Length => "; cut off at the limit",
            _ => "",
        };
        note(format_args!(
            "[{} tokens at {:.1} tokens/s; {} of the prompt's {} reused{ending}]",
            usage.generated_tokens(),
            usage.decode_tokens_per_second(),
            usage.reused_tokens(),
            usage.prompt_tokens(),
        ));
        self.conversation.push(completion.turn());
        Ok(true)
    }
}

/// A file as it would be typed in a shell: perhaps in quotes, or under `~`.
fn path_of(typed: &str) -> PathBuf {
    let bare = typed.trim_matches(['"', '\'']);
    let at_home = bare.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    at_home.unwrap_or_else(|| bare.into())
}
