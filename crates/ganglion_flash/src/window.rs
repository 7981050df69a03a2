//! Windows of files, laid end to end and read as one run of bytes.

use std::ops::Range;

use crate::ALIGN;

struct Window {
    /// Its place in the run.
    span: Range<u64>,
    /// Where it starts in its file.
    file_offset: u64,
}

/// Where a byte of the run lies.
pub(crate) struct Place {
    pub window: usize,
    pub file_offset: u64,
    /// How many bytes the window has from there on.
    pub left: u64,
}

impl Place {
    /// How far it is into its block.
    pub fn lead(&self) -> usize {
        (self.file_offset % ALIGN as u64) as usize
    }
}

pub(crate) struct Windows {
    windows: Vec<Window>,
    /// Whether the blocks of some file are not blocks of the run.
    skewed: bool,
}

impl Windows {
    /// Takes each window's offset and length. There is at least one.
    pub fn new(windows: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut end = 0_u64;
        let place = |(file_offset, len)| {
            let start = end;
            end = end.saturating_add(len);
            Window { span: start..end, file_offset }
        };
        let windows: Vec<_> = windows.into_iter().map(place).collect();
        let aligned = |offset: u64| offset.is_multiple_of(ALIGN as u64);
        let skewed = !windows.iter().all(|it| aligned(it.span.start) && aligned(it.file_offset));
        Self { windows, skewed }
    }

    pub fn len(&self) -> u64 {
        self.windows.last().map_or(0, |window| window.span.end)
    }

    /// What to call a window's file in a message.
    pub fn name(&self, window: usize) -> String {
        match self.windows.len() {
            1 => "the file".into(),
            _ => format!("the file of part {}", window + 1),
        }
    }

    /// An offset past the end belongs to the last window.
    pub fn locate(&self, offset: u64) -> Place {
        let before = self.windows.partition_point(|window| window.span.end <= offset);
        let window = before.min(self.windows.len() - 1);
        let Window { span, file_offset } = &self.windows[window];
        let file_offset = file_offset.wrapping_add(offset - span.start);
        Place { window, file_offset, left: span.end.saturating_sub(offset) }
    }

    /// Where `len` bytes from `offset` start in a slot if their blocks are read into it one after
    /// another, or `None` if that would leave gaps among them.
    pub fn lead(&self, offset: u64, len: usize) -> Option<usize> {
        let place = self.locate(offset);
        let in_one = len as u64 <= place.left || place.window == self.windows.len() - 1;
        (in_one || !self.skewed).then(|| place.lead())
    }

    /// The room that a slot needs besides the bytes, for any read that starts a block of the run.
    pub fn margin(&self) -> usize {
        match self.windows.len() {
            1 => self.locate(0).lead(),
            _ => usize::from(self.skewed) * ALIGN,
        }
    }
}
