//! The header and the first section: messages and settings, as JSON.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt::Display,
    io::{self, Read, Seek, SeekFrom, Write},
    sync::Arc,
};

use ganglion_flash::Uncached;
use ganglion_model::{CONVERSATION_MAGIC as MAGIC, Checksum, checksum};
use ganglion_text::{Message, ToolCall};
use serde::{Deserialize, Serialize};

use crate::{
    Conversation, Error, ErrorKind, Result,
    engine::conversation::{Overrides, QueuedPrompt, ReplySettings},
};

/// The limit on the JSON section, which is read into memory whole. It holds millions of words.
const MAX_JSON_BYTES: u64 = 64 << 20;

/// A file has the oldest version that can hold it, so that as many builds as possible read it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Plain = 1,
    /// Its cache ends with the states of recurrent layers.
    Recurrent = 2,
    /// It has a setting that older builds would pass over, and may have such states.
    Steered = 3,
    /// It has a prompt with settings of its own, or open calls that its history does not show.
    Queued = 4,
    /// Its cache has only the latest pages of the layers with a sliding window.
    Windowed = 5,
    /// It has a prompt that must call a tool, or may not.
    ToolChoice = 6,
}

const NEWEST: u32 = Version::ToolChoice as u32;

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    messages: Cow<'a, [Message]>,
    waiting: Vec<Option<Message>>,
    #[serde(flatten)]
    settings: ReplySettings,
    /// The settings of queued prompts, by index, where they differ from the conversation's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    waiting_settings: BTreeMap<usize, ReplySettings>,
    /// The ids of the open calls, unless they are those that the history ends with.
    #[serde(skip_serializing_if = "Option::is_none")]
    open_calls: Option<Vec<String>>,
}

impl<'a> Stored<'a> {
    fn of(conversation: &'a Conversation) -> Self {
        let (settings, waiting) = (conversation.settings(), conversation.waiting.iter());
        let own_settings = waiting.clone().map(|prompt| &*prompt.settings).enumerate();
        // Two `Sampling`s can be equal and still differ in which settings were chosen, as JSON shows.
        let json = |settings: &ReplySettings| serde_json::to_vec(settings).ok();
        let usual = json(&settings);
        let ids = |calls: Vec<ToolCall>| calls.into_iter().map(|call| call.id).collect::<Vec<_>>();
        let open_calls = ids(conversation.open_calls());
        Self {
            messages: Cow::Borrowed(conversation.messages()),
            waiting: waiting.map(|prompt| prompt.turn.clone()).collect(),
            waiting_settings: (own_settings.filter(|(_, own)| json(own) != usual))
                .map(|(index, own)| (index, own.clone()))
                .collect(),
            settings,
            open_calls: (open_calls != ids(conversation.last_unanswered_calls()))
                .then_some(open_calls),
        }
    }

    fn version(&self) -> Version {
        let ReplySettings { thinking, grammar, sampling, .. } = &self.settings;
        if self.waiting_settings.values().any(|own| !own.tool_choice.is_auto()) {
            Version::ToolChoice
        } else if !self.waiting_settings.is_empty() || self.open_calls.is_some() {
            Version::Queued
        } else if thinking.is_some() || grammar.is_some() || sampling.penalizes_reply() {
            Version::Steered
        } else {
            Version::Plain
        }
    }

    fn into_conversation(mut self) -> Conversation {
        let usual = Arc::new(self.settings.clone());
        let waiting = self.waiting.into_iter().enumerate().map(|(index, turn)| {
            let own = self.waiting_settings.remove(&index);
            let own =
                own.map(|own| ReplySettings { overrides: Overrides::between(&own, &usual), ..own });
            QueuedPrompt { turn, settings: own.map_or_else(|| Arc::clone(&usual), Arc::new) }
        });
        let history = Conversation {
            messages: Arc::new(self.messages.into_owned()),
            waiting: waiting.collect(),
            open_call_ids: self.open_calls,
            ..Conversation::default()
        };
        history.with_settings(self.settings)
    }
}

/// The JSON of a conversation, and the version that it needs.
pub fn encode(conversation: &Conversation) -> Result<(String, Version)> {
    let conversation = conversation.snapshot();
    let stored = Stored::of(&conversation);
    // JSON can be written that cannot be read: NaN becomes null, and nesting has a limit.
    let readable = |json: String| serde_json::from_str::<Stored>(&json).map(|_| json);
    let json = serde_json::to_string(&stored).and_then(readable).map_err(|cause| {
        let message = format!(
            "the conversation could not be read back ({cause}), so it was not saved: check that \
             its sampling settings are numbers, and that no value is nested 100 deep"
        );
        Error::invalid(message)
    })?;
    if json.len() as u64 > MAX_JSON_BYTES {
        let message = format!("{}, so it was not saved: remove the oldest messages", too_long());
        return Err(Error::invalid(message));
    }
    Ok((json, stored.version()))
}

pub fn decode(json: &[u8]) -> Result<Conversation> {
    serde_json::from_slice(json).map(Stored::into_conversation).map_err(damaged)
}

pub fn check_version(version: u32) -> Result<()> {
    match version {
        1..=NEWEST => Ok(()),
        0 => Err(damaged("its version is 0")),
        _ => {
            let message = format!(
                "it is a conversation of version {version}, and this build reads up to \
                 {NEWEST}: update the app"
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}

pub fn write(json: &str, version: Version, file: &mut Uncached) -> io::Result<()> {
    let json = json.as_bytes();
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
    check_version(u32::from_le_bytes(file.read_bytes().map_err(unreadable)?))?;
    let sum = u32::from_le_bytes(file.read_bytes().map_err(unreadable)?);
    let len = u64::from_le_bytes(file.read_bytes().map_err(unreadable)?);
    if len.min(file.remaining().map_err(unreadable)?) > MAX_JSON_BYTES {
        return Err(damaged(too_long()));
    }
    let json = checked(file, len, sum).map_err(unreadable)?;
    decode(&json.ok_or_else(|| damaged("its messages do not match their checksum"))?)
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
        io::ErrorKind::UnexpectedEof => return damaged("the file ends before its messages do"),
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
