//! Writing to standard output and standard error, without the panic that `println!` raises when a
//! stream is closed.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    path::Path,
};

use bevy_ganglion::{Completion, Engine, Reply};
use ganglion_flash::{Destination, Uncached};
use serde::Serialize;

use crate::{
    failure::{Failure, Result},
    progress::during_prefill,
    terminal::write_text,
};

/// Writes a line to standard error.
pub fn note(line: impl Display) {
    _ = write_text(io::stderr(), &format!("{line}\n"));
}

/// Writes to standard output, and flushes it.
pub fn print(text: impl Display) -> Result {
    write_text(io::stdout().lock(), &text.to_string()).map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Failure::io("write to", "standard output", cause),
    })
}

/// Writes one line of JSON to standard output.
pub fn print_json(value: &impl Serialize) -> Result {
    let json = serde_json::to_string(value).map_err(|cause| Failure::Error(cause.to_string()))?;
    print(format_args!("{json}\n"))
}

/// Writes rows of a label and a value, with the values lined up.
pub fn print_table(rows: &[(&str, String)]) -> Result {
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    rows.iter().try_for_each(|(label, value)| print(format_args!("{label:width$}  {value}\n")))
}

/// The table row that shows a run's figures with sticky routing.
pub fn sticky_row(tokens_per_second: f64, mib_per_token: f64) -> (&'static str, String) {
    let figures = format!("{tokens_per_second:.1} tokens/s, {mib_per_token:.0} MiB per token");
    ("--routing sticky", format!("{figures} (changes the output slightly)"))
}

/// Writes rows of cells in columns. The first is left-aligned, and the others are right-aligned.
pub fn print_columns(rows: &[Vec<String>]) -> Result {
    print_aligned(rows, |column| column == 0)
}

/// Writes rows of cells in columns, right-aligned unless `is_left` is true for the column.
pub fn print_aligned(rows: &[Vec<String>], is_left: fn(usize) -> bool) -> Result {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    rows.iter().try_for_each(|row| {
        let cells = row.iter().enumerate().map(|(column, cell)| match is_left(column) {
            true => format!("{cell:<0$}  ", width(column)),
            false => format!("{cell:>0$}  ", width(column)),
        });
        print(format_args!("{}\n", cells.collect::<String>().trim_end()))
    })
}

/// Prints a note if real reads were slower than the simulated device's, which distorts its timings.
pub fn note_slow_reads(count: u64) {
    if count > 0 {
        note(format_args!("note: {count} reads were slower here than on the simulated device"));
    }
}

/// Replaces a file atomically with what `write` produces, so that a failure leaves the old file.
/// Symbolic links are followed. Anything other than a regular file, such as a terminal, is written
/// to directly.
pub fn replace_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result {
    let outcome = match path.metadata() {
        Ok(file) if !file.is_file() => File::create(path).and_then(|mut file| write(&mut file)),
        _ => Destination::new(path).and_then(Destination::begin).and_then(|(file, partial)| {
            let mut file = Uncached::new(file);
            write(&mut file).and_then(|()| partial.commit(file))
        }),
    };
    outcome.map_err(|cause| Failure::io("write", path.display(), cause))
}

/// Streams a reply to standard output, and ends the line. Its reasoning goes to standard error.
pub fn stream(engine: &Engine, mut reply: Reply) -> Result<Completion> {
    let first = during_prefill(engine, reply.prompt_tokens().len(), || reply.next());
    let mut is_thinking = false;
    for piece in first.into_iter().chain(&mut reply).map_while(Result::ok) {
        _ = write_text(io::stderr(), piece.thinking());
        is_thinking |= !piece.thinking().is_empty();
        if !piece.text().is_empty() && std::mem::take(&mut is_thinking) {
            note('\n');
        }
        print(piece.text())?;
    }
    print('\n')?;
    Ok(reply.finish()?)
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
