//! Byte ranges of files (windows), concatenated into one logical file.

use std::ops::Range;

use crate::ALIGN;

struct Window {
    /// The window's range in the logical file.
    span: Range<u64>,
    /// Where it starts in its file.
    file_offset: u64,
}

/// The physical location of a byte of the logical file.
pub(crate) struct Place {
    pub window: usize,
    pub file_offset: u64,
    /// How many bytes the window has from there on.
    pub left: u64,
}

impl Place {
    /// The byte's offset within its aligned block.
    pub fn lead(&self) -> usize {
        (self.file_offset % ALIGN as u64) as usize
    }
}

pub(crate) struct Windows {
    windows: Vec<Window>,
    /// Whether some window is misaligned, so that its file's blocks do not line up with the logical file's.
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

    /// The extra slot capacity that a read at any aligned logical offset may need for padding.
    pub fn margin(&self) -> usize {
        match self.windows.len() {
            1 => self.locate(0).lead(),
            _ => usize::from(self.skewed) * ALIGN,
        }
    }
}
