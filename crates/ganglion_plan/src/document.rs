//! Shared parsing for hand-editable RON files, with errors that give the line.

use std::{fmt, fs::File, io::Read, ops::RangeInclusive, path::Path};

use ron::{error::SpannedError, extensions::Extensions};
use serde::{Deserialize, Deserializer, de::Error};

/// Far more than a profile or a plan takes, and far less than a model file that was given by mistake.
const MAX_FILE_BYTES: usize = 1 << 20;
/// Equal to the maximum number of layers in a model.
const MAX_LIST_LEN: usize = 1024;

/// What is wrong with a file, and where.
pub(crate) struct Fault {
    pub line: Option<usize>,
    pub problem: String,
}

impl Fault {
    pub fn new(problem: impl fmt::Display) -> Self {
        Self { line: None, problem: problem.to_string() }
    }
}

/// Reads a file, stopping one byte past the size limit so that [`decode`] can reject it.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|cause| Fault::new(format_args!("{cause}. Check the path")))
}

/// Decodes a file's text. A lone carriage return becomes a newline, since it would not end a RON comment.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, Fault> {
    if bytes.len() > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(Fault::new(format_args!(
            "the file is too large, at over {limit} MiB. Give the path of a .ron file"
        )));
    }
    let text = ganglion_text::decode_text_file(bytes).map_err(Fault::new)?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses `text`, in which `Some` may be left out. An error refers the user to the page `manual`.
pub(crate) fn parse<'a, T: Deserialize<'a>>(text: &'a str, manual: &str) -> Result<T, Fault> {
    let options = ron::Options::default().with_default_extension(Extensions::IMPLICIT_SOME);
    options.from_str(text).map_err(|SpannedError { code, span }| Fault {
        line: Some(span.end.line),
        problem: format!("{code}. See {manual} for the format"),
    })
}

/// Deserializes a number and checks its range. Ranges are wide enough for any hardware, but catch a
/// value in the wrong unit.
pub(crate) fn figure<'de, D: Deserializer<'de>, T: Deserialize<'de> + PartialOrd + fmt::Display>(
    input: D,
    key: &str,
    range: RangeInclusive<T>,
) -> Result<T, D::Error> {
    let value = T::deserialize(input)?;
    if !range.contains(&value) {
        let (least, most) = range.into_inner();
        let problem = format_args!("`{key}` is {value}, and must be from {least} to {most}");
        return Err(Error::custom(problem));
    }
    Ok(value)
}

/// Deserializes a list of bounded length, so that comparing every pair of entries stays cheap.
pub(crate) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    let list = Vec::deserialize(input)?;
    if list.len() > MAX_LIST_LEN {
        return Err(Error::custom(format_args!("a list has more than {MAX_LIST_LEN} entries")));
    }
    Ok(list)
}

/// Defines a `deserialize_with` function for each key. A figure is checked as it is parsed, since
/// only then does the parser know its line.
macro_rules! figures {
    ($($key:ident: $type:ty = $range:expr;)*) => {$(
        pub(super) fn $key<'de, D: serde::Deserializer<'de>>(input: D) -> Result<$type, D::Error> {
            $crate::document::figure(input, stringify!($key), $range)
        }
    )*};
}
pub(crate) use figures;

/// Writes "cannot `what` FILE, line N: `problem`".
pub(crate) fn describe(
    f: &mut fmt::Formatter<'_>,
    what: &str,
    (file, line): (Option<&str>, Option<usize>),
    problem: &str,
) -> fmt::Result {
    write!(f, "cannot {what}")?;
    file.iter().try_for_each(|file| write!(f, " {file}"))?;
    line.iter().try_for_each(|line| write!(f, ", line {line}"))?;
    write!(f, ": {problem}")
}
