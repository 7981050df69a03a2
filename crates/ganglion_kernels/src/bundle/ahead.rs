//! Software prefetching for scattered rows. The hardware prefetcher cannot predict where the next
//! row starts, and a row ends at about the point where it would detect the stream.

use super::PASS;
use crate::simd::Simd;

/// How far the cursor runs ahead of the kernel, in bytes over all the rows of a pass.
const LEAD: usize = 6144;
const LINE: usize = 64;

/// A cursor that goes along the rows of one pass after another.
///
/// It asks for one line of each row in turn. Memory serves that faster than one row at a time.
#[derive(Default)]
pub(super) struct RowPrefetcher<'a> {
    /// The rows from the cursor's pass on.
    rows: &'a [&'a [u8]],
    row_bytes: usize,
    /// How far into those rows it has come, and is meant to come.
    offset: usize,
    goal: usize,
}

impl<'a> RowPrefetcher<'a> {
    #[inline(always)]
    pub(super) fn start<S: Simd>(simd: S, rows: &'a [&'a [u8]], row_bytes: usize) -> Self {
        let mut ahead = Self { rows, row_bytes, offset: 0, goal: 0 };
        ahead.advance(simd, LEAD / rows.len().clamp(1, PASS));
        ahead
    }

    /// Keeps up with a kernel that reads `bytes` more of each row in its pass.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.goal += bytes;
        while self.offset < self.goal && !self.rows.is_empty() {
            // A row need not start on a line, so its last byte may have one to itself.
            let at = (self.offset + 1).min(self.row_bytes).wrapping_sub(1);
            let (pass, later) = self.rows.split_at(self.rows.len().min(PASS));
            for row in pass {
                simd.prefetch(row.as_ptr().wrapping_add(at), false);
            }
            if self.offset < self.row_bytes {
                self.offset += LINE;
            } else {
                (self.rows, self.offset, self.goal) = (later, 0, self.goal - self.row_bytes);
            }
        }
    }
}
