//! From GGUF rows to a panel.
//!
//! A piece of 16 bytes is loaded from each row and transposed into four vectors, each with one word
//! of every row. Those are a panel's units of four bytes, and are recoded in all lanes at once.
//! One loop walks any format's list of fields, so a format adds no code.

use bytemuck::cast;

use super::{
    PANEL_ROWS, PIECE,
    fields::{self, Field},
    recode::{CodeWidth, Codes},
};
use crate::{
    Format,
    simd::{Kernel, Simd, unit},
};

/// The bytes that one piece from each of the sixteen rows takes in a panel.
const SQUARE: usize = PIECE * PANEL_ROWS;

/// The size of a cache line.
const LINE: usize = 64;

/// How far ahead of its writes the panel is prefetched. When rows are converted in the buffer that
/// they were read into, this is far enough to fetch the next panel's rows.
const WRITE_AHEAD: usize = 32 << 10;

/// Each of the `rows` is a sixteenth of the `panel`.
pub(super) struct Transpose<'a> {
    pub format: Format,
    pub rows: &'a [&'a [u8]; PANEL_ROWS],
    pub panel: &'a mut [u8],
}

impl Kernel for Transpose<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { format, rows, panel } = self;
        let (len, size) = (panel.len() / PANEL_ROWS, format.block_bytes());
        assert!(len.is_multiple_of(size), "rows must be whole blocks");
        if len < PIECE {
            return transpose_short(simd, format, rows, panel);
        }
        let rows = Rows::new(simd, rows, len);
        match format {
            Format::F32 => return rows.copy::<4>(0, panel),
            Format::F16 | Format::Bf16 => return rows.copy::<2>(0, panel),
            _ => {}
        }
        let (fields, start) = (fields::of(format), panel.as_ptr());
        let (mut at, mut prefetched, mut rest) = (0, 0, panel);
        while at < len {
            for &(bytes, field) in fields {
                while prefetched < at + bytes {
                    rows.prefetch(prefetched, start);
                    prefetched += LINE;
                }
                let out;
                (out, rest) = rest.split_at_mut(bytes * PANEL_ROWS);
                rows.field(field, at, out);
                at += bytes;
            }
        }
    }
}

/// Pads rows of a few floats to a whole piece.
#[inline(always)]
fn transpose_short<S: Simd>(simd: S, format: Format, rows: &[&[u8]; PANEL_ROWS], panel: &mut [u8]) {
    let mut padded = [[0; PIECE]; PANEL_ROWS];
    for (padded, row) in padded.iter_mut().zip(rows) {
        padded[..row.len()].copy_from_slice(row);
    }
    let rows = Rows::new(simd, &padded.each_ref().map(|row| &row[..]), PIECE);
    let square = if format == Format::F32 { rows.units::<4>(0) } else { rows.units::<2>(0) };
    panel.copy_from_slice(&square[..panel.len()]);
}

/// Rows of one length, which is at least a piece.
struct Rows<'a, S> {
    simd: S,
    rows: [&'a [u8]; PANEL_ROWS],
}

impl<'a, S: Simd> Rows<'a, S> {
    /// Cutting every row to `len` lets a piece's sixteen loads share one check of their bounds.
    #[inline(always)]
    fn new(simd: S, whole: &[&'a [u8]; PANEL_ROWS], len: usize) -> Self {
        let mut rows = *whole;
        for row in &mut rows {
            *row = &row[..len];
        }
        Self { simd, rows }
    }

    /// Prefetches the cache line at byte `at` of the next sixteen rows, which the next call is
    /// likely to use, and as many bytes of `panel`. The streams are too short for the hardware
    /// prefetcher.
    #[inline(always)]
    fn prefetch(&self, at: usize, panel: *const u8) {
        let [first, second] = [self.rows[0].as_ptr(), self.rows[1].as_ptr()];
        let stride = second.addr().wrapping_sub(first.addr());
        for row in 0..PANEL_ROWS {
            let next = first.wrapping_add(stride.wrapping_mul(PANEL_ROWS + row));
            self.simd.prefetch(next.wrapping_add(at), false);
            self.simd
                .prefetch(panel.wrapping_add(WRITE_AHEAD + at * PANEL_ROWS + row * LINE), false);
        }
    }

    /// Fills `out` with the field that starts `at` a byte of the rows.
    #[inline(always)]
    fn field(&self, field: Field, at: usize, out: &mut [u8]) {
        match (field, out.len() / PANEL_ROWS) {
            (Field::Bytes, 1) => self.copy_short::<1, 1>(at, out),
            (Field::Bytes, 4) => self.copy_short::<1, 4>(at, out),
            (Field::Bytes, 6) => self.copy_short::<1, 6>(at, out),
            (Field::Bytes, 12) => self.copy_short::<1, 12>(at, out),
            (Field::Bytes, _) => self.copy::<1>(at, out),
            (Field::Halves, 2) => self.copy_short::<2, 2>(at, out),
            (Field::Halves, _) => self.copy_short::<2, 4>(at, out),
            (Field::Words, _) => self.copy::<4>(at, out),
            (Field::Signed, _) => self.flip_signs(at, out),
            // Naming each kind gives it a loop of its own.
            (Field::InOrder(CodeWidth::One), _) => self.recode_words(CodeWidth::One, at, out),
            (Field::InOrder(CodeWidth::Two), _) => self.recode_words(CodeWidth::Two, at, out),
            (Field::Shared(Codes::OneBit), _) => self.recode(Codes::OneBit, at, out),
            (Field::Shared(Codes::TwoBits), _) => self.recode(Codes::TwoBits, at, out),
            (Field::Shared(Codes::FourBits), _) => self.recode(Codes::FourBits, at, out),
            (Field::Shared(Codes::AlternateFourBits), _) => {
                self.recode(Codes::AlternateFourBits, at, out);
            }
        }
    }

    /// A field of at least a piece. Its last piece overlaps the one before, if it must.
    #[inline(always)]
    fn copy<const UNIT: usize>(&self, at: usize, out: &mut [u8]) {
        let (last, mut offset) = (out.len() / PANEL_ROWS - PIECE, 0);
        loop {
            out[offset * PANEL_ROWS..][..SQUARE].copy_from_slice(&self.units::<UNIT>(at + offset));
            if offset == last {
                break;
            }
            offset = last.min(offset + PIECE);
        }
    }

    /// A field of `LEN` bytes, from the piece that starts with it, or else from that which ends
    /// with it, so that nothing is read past a row's end.
    #[inline(always)]
    fn copy_short<const UNIT: usize, const LEN: usize>(&self, at: usize, out: &mut [u8]) {
        let out = &mut out[..LEN * PANEL_ROWS];
        if at + PIECE <= self.rows[0].len() {
            out.copy_from_slice(&self.units::<UNIT>(at)[..LEN * PANEL_ROWS]);
        } else {
            out.copy_from_slice(&self.units::<UNIT>(at + LEN - PIECE)[SQUARE - LEN * PANEL_ROWS..]);
        }
    }

    #[inline(always)]
    fn flip_signs(&self, at: usize, out: &mut [u8]) {
        for (index, out) in out.as_chunks_mut::<SQUARE>().0.iter_mut().enumerate() {
            let mut words = self.words(at + index * PIECE);
            for word in &mut words {
                *word = self.simd.subtract_bytes(*word, 0x80);
            }
            *out = cast(words);
        }
    }

    #[inline(always)]
    fn recode_words(&self, width: CodeWidth, at: usize, out: &mut [u8]) {
        for (out, word) in out.as_chunks_mut::<LINE>().0.iter_mut().zip(self.words(at)) {
            *out = cast(width.recode::<false, S>(self.simd, word));
        }
    }

    #[inline(always)]
    fn recode(&self, codes: Codes, at: usize, out: &mut [u8]) {
        let out = out.as_chunks_mut::<SQUARE>().0;
        for run in 0..out.len() / 2 {
            let at = at + run * 2 * PIECE;
            let words = cast([self.words(at), self.words(at + PIECE)]);
            let [front, back] = codes.places(run);
            [out[front], out[back]] = cast(codes.recode::<false, S>(self.simd, words));
        }
    }

    /// The piece `at` a byte of the rows, as a panel holds it in units of `UNIT` bytes.
    #[inline(always)]
    fn units<const UNIT: usize>(&self, at: usize) -> [u8; SQUARE] {
        let mut words = self.words(at);
        for word in &mut words {
            *word = match UNIT {
                1 => self.simd.unzip_bytes(*word),
                2 => self.simd.unzip_halves(*word),
                _ => *word,
            };
        }
        cast(words)
    }

    /// The four words of the piece `at` a byte of the rows, with a row in each lane.
    #[inline(always)]
    fn words(&self, at: usize) -> [S::Ints; 4] {
        let mut pieces = [&[0; PIECE]; PANEL_ROWS];
        for (piece, row) in pieces.iter_mut().zip(&self.rows) {
            *piece = unit(row, at, 0);
        }
        self.simd.load_transposed(pieces)
    }
}
