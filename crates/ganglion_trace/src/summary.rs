//! Data kept per step, token or run. It has its own memory, so it stays correct after the span buffer is full.

/// The phase of inference that a step belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Processing a prompt.
    Prefill,
    /// Generating a reply.
    Decode,
}

impl Phase {
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct OpenStep {
    pub phase: Phase,
    pub rows: usize,
    pub start: u64,
}

/// The steps of one phase together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Steps {
    pub rows: u64,
    pub nanos: u64,
}

impl Steps {
    pub fn add(&mut self, step: OpenStep, end: u64) {
        self.rows = self.rows.saturating_add(step.rows as u64);
        self.nanos += end - step.start;
    }
}

/// What a run has read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reads {
    pub bytes: u64,
    pub prefetches: u64,
    /// Prefetches that their layer did not use.
    pub wasted: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub at: u64,
    pub latency: u64,
    pub sequence: u32,
    pub phase: Phase,
    text_end: u32,
}

/// Bytes of text set aside for each token: twice what English takes.
const TEXT_PER_TOKEN: usize = 8;
const MAX_NOTES: usize = 32;
const LONGEST_NOTE: usize = 400;

#[derive(Default)]
pub(crate) struct Summary {
    pub step: Option<OpenStep>,
    /// By phase, without the open step.
    pub steps: [Steps; 2],
    pub has_decoded: bool,
    pub reads: Reads,
    /// When the first prefill ran out of its share of the buffer, if it did.
    pub prefill_cut: Option<u64>,
    pub tokens: Vec<Token>,
    pub dropped_tokens: u64,
    text: String,
    pub is_text_cut: bool,
    pub notes: Vec<(Box<str>, Box<str>)>,
    note_room: usize,
}

impl Summary {
    pub fn new(token_bytes: usize, note_bytes: usize) -> Self {
        let tokens = token_bytes / (size_of::<Token>() + TEXT_PER_TOKEN);
        let entry = size_of::<(Box<str>, Box<str>)>();
        let notes = MAX_NOTES.min(note_bytes / 2 / entry);
        Self {
            tokens: Vec::with_capacity(tokens),
            text: String::with_capacity(tokens * TEXT_PER_TOKEN),
            notes: Vec::with_capacity(notes),
            note_room: note_bytes - notes * entry,
            ..Self::default()
        }
    }

    pub fn add_token(&mut self, at: u64, sequence: u32, text: &str, latency: u64, phase: Phase) {
        if self.tokens.len() == self.tokens.capacity() {
            self.dropped_tokens += 1;
            return;
        }
        self.is_text_cut |= self.text.len() + text.len() > self.text.capacity();
        if !self.is_text_cut {
            self.text.push_str(text);
        }
        self.tokens.push(Token { at, latency, sequence, phase, text_end: self.text.len() as u32 });
    }

    pub fn text(&self, token: usize) -> &str {
        let start = token.checked_sub(1).map_or(0, |before| self.tokens[before].text_end);
        &self.text[start as usize..self.tokens[token].text_end as usize]
    }

    pub fn describe(&mut self, key: &str, value: &str) {
        let value: Box<str> = match value.floor_char_boundary(LONGEST_NOTE) {
            end if end < value.len() => format!("{}…", &value[..end]).into(),
            _ => value.into(),
        };
        let known = self.notes.iter().position(|(known, _)| **known == *key);
        let freed = known.map_or(0, |index| key.len() + self.notes[index].1.len());
        let Some(room) = (self.note_room + freed).checked_sub(key.len() + value.len()) else {
            return;
        };
        match known {
            Some(index) => self.notes[index].1 = value,
            None if self.notes.len() < self.notes.capacity() => {
                self.notes.push((key.into(), value));
            }
            None => return,
        }
        self.note_room = room;
    }
}
