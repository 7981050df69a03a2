//! The prompt of `ganglion run`: an argument or a file, followed by whatever is piped in.

use std::{
    io::{self, IsTerminal},
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use crate::{
    failure::{Failure, Result},
    input::TextInput,
    output::note,
};

/// How long standard input may stay open before the user is told what is being waited for.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct PromptInput {
    parts: Vec<TextInput>,
    /// Whether the prompt is used verbatim: line endings are kept, and the parts have no separator.
    is_raw: bool,
}

impl PromptInput {
    pub fn open(text: Option<String>, file: Option<&Path>, is_raw: bool) -> Result<Self> {
        let stdin = Path::new("-");
        let is_stdin = |file: &Path| file == stdin || names_stdin(file);
        let is_piped = !io::stdin().is_terminal() && !file.is_some_and(is_stdin);
        let given = match text {
            Some(text) => Some(TextInput::from_argument(text)),
            None => file.map(TextInput::open).transpose()?,
        };
        let parts = match (given, is_piped) {
            (Some(given), true) => vec![given, noting_a_wait(|| TextInput::open(stdin))?],
            (Some(given), false) => vec![given],
            (None, true) => vec![TextInput::open(stdin)?],
            (None, false) => {
                let problem = "there is no prompt: give -p or --prompt-file, or pipe one in";
                return Err(Failure::Usage(problem.to_owned()));
            }
        };
        if is_raw {
            parts.iter().for_each(TextInput::note_kept_line_ends);
        }
        Ok(Self { parts, is_raw })
    }

    /// The part of the prompt that has been read so far.
    pub fn text(&self) -> Result<String> {
        let read = if self.is_raw { TextInput::text } else { TextInput::prose };
        let mut texts = self.parts.iter().map(read).collect::<Result<Vec<_>>>()?;
        texts.retain(|text| !text.is_empty());
        Ok(match <[_; 1]>::try_from(texts) {
            Ok([only]) => only,
            Err(texts) => texts.join(if self.is_raw { "" } else { "\n\n" }),
        })
    }

    /// A part that has not been read to its end.
    pub fn unfinished(&mut self) -> Option<&mut TextInput> {
        self.parts.iter_mut().find(|part| !part.is_whole())
    }
}

/// Runs `read`, and prints a note if it blocks. A script that never closes standard input would
/// otherwise hang silently.
fn noting_a_wait<T>(read: impl FnOnce() -> T) -> T {
    let (reading, ended) = mpsc::channel::<()>();
    // The note is a courtesy, so a thread that cannot be started is no error.
    _ = thread::Builder::new().spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            note(
                "note: waiting for standard input, which is added to the prompt. If there is none, \
                 run with </dev/null",
            );
        }
    });
    let outcome = read();
    drop(reading);
    outcome
}

/// Whether `file` is standard input by another name. It must not be opened to find out: a named
/// pipe loses its text when its reader closes it.
#[cfg(unix)]
fn names_stdin(file: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    identity(file).is_some_and(|own| Some(own) == identity(Path::new("/dev/stdin")))
}

#[cfg(not(unix))]
fn names_stdin(_: &Path) -> bool {
    false
}
