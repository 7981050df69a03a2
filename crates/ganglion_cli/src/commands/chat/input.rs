//! Reading the user's turns, from a terminal or a pipe.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use bevy_ganglion::Bytes;
use rustyline::{Cmd, DefaultEditor, KeyCode, KeyEvent, Modifiers, error::ReadlineError};

use crate::failure::{Failure, Result};

/// What begins and ends a turn of several lines.
const QUOTES: &str = "\"\"\"";

pub enum Line {
    /// A slash command, without its slash.
    Command(String),
    Turn(String),
}

pub struct Input {
    editor: DefaultEditor,
    max_bytes: usize,
}

impl Input {
    pub fn new(max_bytes: usize) -> Result<Self> {
        let mut editor = DefaultEditor::new().map_err(unreadable)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        Ok(Self { editor, max_bytes })
    }

    /// The next line that is not blank, or `None` at the end of the input. Ctrl-C discards what has
    /// been typed.
    pub fn next(&mut self) -> Result<Option<Line>> {
        loop {
            match self.read() {
                Ok(Line::Turn(text)) if text.trim().is_empty() => {}
                Ok(line) => return Ok(Some(line)),
                Err(ReadlineError::Interrupted) => {}
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(unreadable(error)),
            }
        }
    }

    fn read(&mut self) -> rustyline::Result<Line> {
        let line = self.read_line("> ")?;
        let line = line.trim_start_matches('\u{feff}');
        if let Some(first) = line.strip_prefix(QUOTES) {
            return self.read_quoted(first).map(Line::Turn);
        }
        // A path, or a comment in pasted code, is not a command.
        let is_word = |word: &str| word == "?" || word.bytes().all(|it| it.is_ascii_alphabetic());
        let command = line.strip_prefix('/').filter(|rest| {
            rest.split(char::is_whitespace).next().is_some_and(|it| !it.is_empty() && is_word(it))
        });
        let Some(command) = command else { return Ok(Line::Turn(line.to_owned())) };
        Ok(Line::Command(match command.split_once(QUOTES) {
            Some((name, first)) => name.to_owned() + &self.read_quoted(first)?,
            None => command.to_owned(),
        }))
    }

    /// Reads on from the `first` line to the closing quotes, or to the end of the input.
    fn read_quoted(&mut self, first: &str) -> rustyline::Result<String> {
        let mut text = first.to_owned();
        while !text.trim_end().ends_with(QUOTES) {
            match self.read_line(". ") {
                Ok(line) => text.extend(["\n", &line]),
                Err(ReadlineError::Eof) => break,
                Err(error) => return Err(error),
            }
            self.check_length("a turn", text.len())?;
        }
        let text = text.trim_end();
        Ok(text.strip_suffix(QUOTES).unwrap_or(text).trim_matches('\n').to_owned())
    }

    fn read_line(&mut self, prompt: &str) -> rustyline::Result<String> {
        if io::stdin().is_terminal() {
            // The editor echoes to standard output, so it would write the typing into a file of replies.
            if io::stdout().is_terminal() {
                let line = self.editor.readline(prompt)?;
                return self.editor.add_history_entry(&line).map(|_| line);
            }
            io::stderr().write_all(prompt.as_bytes())?;
        }
        // The editor would read a line from a pipe to its end, however far off that is.
        let mut line = Vec::new();
        match io::stdin().lock().take(self.max_bytes as u64 + 1).read_until(b'\n', &mut line)? {
            0 => Err(ReadlineError::Eof),
            len => {
                self.check_length("a line", len)?;
                Ok(line.lines().next().transpose()?.unwrap_or_default())
            }
        }
    }

    fn check_length(&self, what: &str, bytes: usize) -> io::Result<()> {
        if bytes > self.max_bytes {
            return Err(io::Error::other(format!(
                "{what} is over {} long",
                Bytes::from(self.max_bytes)
            )));
        }
        Ok(())
    }
}

fn unreadable(cause: ReadlineError) -> Failure {
    Failure::Error(format!("cannot read standard input: {cause}"))
}
