//! The header and the first section: messages and settings, as JSON.

use std::{
    borrow::Cow,
    collections::VecDeque,
    fmt::Display,
    io::{self, Read, Seek, SeekFrom, Write},
    sync::Arc,
};

use ganglion_flash::Uncached;
use ganglion_model::{Checksum, checksum};
use ganglion_text::{Message, Sampling};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Conversation, Error, ErrorKind, Grammar, Priority, Result};

const MAGIC: [u8; 8] = *b"GNGLCONV";
/// Millions of words. It is read whole.
const MAX_JSON_BYTES: u64 = 64 << 20;

/// A file has the oldest version that can hold it, so that as many builds as possible read it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Plain = 1,
    /// Its cache ends with the states of recurrent layers.
    Recurrent = 2,
    /// It has a setting that older builds would pass over, and may have such states.
    Steered = 3,
}

const NEWEST: u32 = Version::Steered as u32;

impl Version {
    /// What a conversation's messages and settings need.
    pub fn of(conversation: &Conversation) -> Self {
        let Conversation { thinking, grammar, sampling, .. } = conversation;
        let is_steered = thinking.is_some() || grammar.is_some() || sampling.penalizes_reply();
        if is_steered { Self::Steered } else { Self::Plain }
    }
}

/// The stored form, apart from [`Conversation`] so that the API and the format can move apart.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    messages: Cow<'a, [Message]>,
    waiting: VecDeque<Option<Message>>,
    sampling: Sampling,
    variables: Map<String, Value>,
    tools: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    thinking: Option<bool>,
    max_tokens: Option<usize>,
    stops: Vec<String>,
    ignore_end: bool,
    priority: Priority,
    #[serde(skip_serializing_if = "Option::is_none")]
    grammar: Option<ganglion_text::Grammar>,
}

/// The JSON of a conversation.
pub fn encode(conversation: &Conversation) -> Result<Vec<u8>> {
    let copy = conversation.snapshot();
    let stored = Stored {
        messages: Cow::Borrowed(conversation.messages()),
        waiting: copy.waiting,
        sampling: copy.sampling,
        variables: copy.variables,
        tools: copy.tools,
        thinking: copy.thinking,
        max_tokens: copy.max_tokens,
        stops: copy.stops,
        ignore_end: copy.ignore_end,
        priority: copy.priority,
        grammar: copy.grammar.map(|grammar| grammar.0),
    };
    // JSON can be written that cannot be read: NaN becomes null, and nesting has a limit.
    let readable = |json: Vec<u8>| serde_json::from_slice::<Stored>(&json).map(|_| json);
    let json = serde_json::to_vec(&stored).and_then(readable).map_err(|cause| {
        let message = format!(
            "the conversation could not be read back ({cause}), so it was not saved: check that \
             its sampling settings are numbers, and that no value is nested 100 deep"
        );
        Error::new(ErrorKind::InvalidInput, message)
    })?;
    if json.len() as u64 > MAX_JSON_BYTES {
        let message = format!("{}, so it was not saved: remove the oldest", too_long());
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(json)
}

pub fn write(json: &[u8], version: Version, file: &mut Uncached) -> io::Result<()> {
    let (sum, len) = (checksum(json).to_le_bytes(), (json.len() as u64).to_le_bytes());
    file.write_all(&[&MAGIC[..], &(version as u32).to_le_bytes(), &sum, &len, json].concat())
}

pub fn read(file: &mut Uncached) -> Result<Conversation> {
    let mut magic = Vec::new();
    file.take(MAGIC.len() as u64).read_to_end(&mut magic).map_err(unreadable)?;
    if !MAGIC.starts_with(&magic) {
        let message = "it is not a saved conversation: check the path";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    match u32::from_le_bytes(file.read_bytes().map_err(unreadable)?) {
        1..=NEWEST => {}
        0 => return Err(damaged("its version is 0")),
        version => {
            let message = format!(
                "it is a conversation of version {version}, and this build reads up to \
                 {NEWEST}: update the app"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }
    let sum = u32::from_le_bytes(file.read_bytes().map_err(unreadable)?);
    let len = u64::from_le_bytes(file.read_bytes().map_err(unreadable)?);
    if len.min(file.remaining().map_err(unreadable)?) > MAX_JSON_BYTES {
        return Err(damaged(too_long()));
    }
    let json = checked(file, len, sum).map_err(unreadable)?;
    let json = json.ok_or_else(|| damaged("its messages do not match their checksum"))?;

    let stored: Stored = serde_json::from_slice(&json).map_err(damaged)?;
    Ok(Conversation {
        messages: Arc::new(stored.messages.into_owned()),
        waiting: stored.waiting,
        sampling: stored.sampling,
        variables: stored.variables,
        tools: stored.tools,
        thinking: stored.thinking,
        max_tokens: stored.max_tokens,
        stops: stored.stops,
        ignore_end: stored.ignore_end,
        priority: stored.priority,
        grammar: stored.grammar.map(Grammar),
        owner: Default::default(),
    })
}

/// The next `len` bytes, if they have the checksum `sum`. None is kept until that is known.
fn checked(file: &mut Uncached, len: u64, sum: u32) -> io::Result<Option<Vec<u8>>> {
    if len > file.remaining()? {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let (start, mut found) = (file.stream_position()?, Checksum::default());
    io::copy(&mut file.take(len), &mut found)?;
    if found.finish() != sum {
        return Ok(None);
    }
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.take(len).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

pub fn unreadable(cause: io::Error) -> Error {
    let kind = match cause.kind() {
        io::ErrorKind::UnexpectedEof => return damaged("it ends before its messages do"),
        io::ErrorKind::NotFound => ErrorKind::NotFound,
        _ => ErrorKind::System,
    };
    Error::new(kind, format_args!("cannot read the conversation: {cause}. Check the path"))
}

fn too_long() -> String {
    format!("its messages take over {} MiB", MAX_JSON_BYTES >> 20)
}

fn damaged(cause: impl Display) -> Error {
    let message =
        format!("the saved conversation is damaged: {cause}. Use a backup, or start a new one");
    Error::new(ErrorKind::Damaged, message)
}
