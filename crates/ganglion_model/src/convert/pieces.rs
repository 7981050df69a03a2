//! One pass over a checkpoint, in the order of its files, a few panels' worth of rows at a time.

use std::{
    io::{self, Read},
    ops::Range,
    sync::atomic::AtomicBool,
};

use ganglion_kernels::{Format, PANEL_ROWS};

use super::{
    pipeline::{Load, sized},
    staging::strip_len,
    targets::targets,
};
use crate::{
    BundleRow, Error, Layout, Part, Result,
    family::Form,
    part::{Shape, Slot},
    source::{
        blob::Stream,
        checkpoint::{Checkpoint, Start},
        mxfp4,
    },
};

/// The size that a piece aims at, before and after conversion.
const PIECE_BYTES: usize = 512 << 10;

/// Unwanted bytes up to this many are read and dropped, which is quicker than a new request.
const MAX_GAP: u64 = 1 << 20;

/// A matrix of the checkpoint: a tensor, or one expert's part of it.
pub(super) struct Matrix {
    pub slot: Slot,
    pub expert: usize,
    pub rows: usize,
    pub cols: usize,
    /// The length of a row in the pack, where zeros may follow its weights.
    pub padded_cols: usize,
    pub from: Format,
    pub to: Format,
    /// Which row of the bundles it gives, if it goes into bundles.
    pub bundle_row: Option<BundleRow>,
    /// Whether its columns become those rows.
    pub is_transposed: bool,
    /// The size of a head, if its rows are ordered for a RoPE that turns adjacent pairs.
    pub paired_head: Option<usize>,
    /// The slot that has half of its rows, and how many of them each takes at a turn.
    pub partner: Option<(Slot, usize)>,
    pub form: Form,
    file: usize,
    offset: u64,
    /// Where its blocks' scales lie, if that is apart from their codes.
    scales: Option<Start>,
}

impl Matrix {
    /// One expert's matrix in `slot`, unless the pack has no place for it.
    pub fn new(
        layout: &Layout,
        slot: Slot,
        expert: usize,
        shape: Shape,
        from: Format,
    ) -> Option<Self> {
        let target = targets(layout, slot, expert).first()?.tensor;
        let bundle_row = match slot.part {
            Part::Gate => Some(BundleRow::Gate),
            Part::Up => Some(BundleRow::Up),
            Part::Down => Some(BundleRow::Down),
            _ => None,
        };
        Some(Self {
            slot,
            expert,
            rows: shape.rows,
            cols: shape.cols,
            padded_cols: if slot.part == Part::PredictorSecond { target.cols } else { shape.cols },
            from,
            to: target.format,
            bundle_row: layout.layers[slot.layer].clusters[0].bundle().and(bundle_row),
            is_transposed: false,
            paired_head: None,
            partner: None,
            form: Form::default(),
            file: 0,
            offset: 0,
            scales: None,
        })
    }

    /// Every matrix that has a place in the pack, in the order of the files.
    pub fn list(checkpoint: &Checkpoint, layout: &Layout) -> Vec<Self> {
        let mut matrices = Vec::new();
        for (&slot, stored) in &checkpoint.tensors {
            let shape = checkpoint.shape(slot);
            let attention = checkpoint.architecture.layers[slot.layer].mixer.attention();
            let head = attention.map(|attention| attention.head_dim);
            let turn = head.filter(|_| slot.part == Part::Query).unwrap_or(1);
            let partner = stored.partner.map(|part| (part.of(slot.layer), turn));
            let shape = Shape { rows: shape.rows * partner.map_or(1, |_| 2), ..shape };
            let is_paired = checkpoint.pairs_adjacent && slot.part.is_rotated();
            matrices.extend(stored.starts.iter().filter_map(|(&expert, &(start, scales))| {
                let matrix = Self::new(layout, slot, expert, shape, stored.format)?;
                let is_down = matrix.bundle_row == Some(BundleRow::Down);
                Some(Self {
                    is_transposed: is_down && !checkpoint.down_by_neuron,
                    paired_head: head.filter(|_| is_paired),
                    partner,
                    form: stored.form,
                    scales,
                    file: start.file,
                    offset: start.offset,
                    ..matrix
                })
            }));
        }
        matrices.sort_by_key(|matrix| (matrix.file, matrix.offset));
        matrices
    }

    /// What the largest pieces of `matrices` take to convert.
    pub fn load<'a>(matrices: impl IntoIterator<Item = &'a Self>) -> Load {
        let (mut source, mut written) = (0, 0);
        for matrix in matrices {
            let copies = 1 + usize::from(matrix.form.is_transposed);
            source = source.max(copies * matrix.piece_rows() * matrix.from.row_bytes(matrix.cols));
            written = written.max(matrix.piece_rows() * matrix.encoded_row_bytes());
        }
        Load { held: source + 2 * written, written }
    }

    pub fn encoded_row_bytes(&self) -> usize {
        self.to.row_bytes(self.padded_cols)
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let piece =
            |first| Piece { matrix: self, rows: first..self.rows.min(first + self.piece_rows()) };
        (0..self.rows).step_by(self.piece_rows()).map(piece)
    }

    /// Its size in the source, with any scales that lie apart.
    pub fn bytes(&self) -> u64 {
        self.rows as u64 * self.from.row_bytes(self.cols) as u64
    }

    /// The rows in a piece: whole panels, and whole heads, turns or strips where it has those. A
    /// matrix that is stored transposed has no row until all of it is read.
    pub fn piece_rows(&self) -> usize {
        if self.form.is_transposed {
            return self.rows;
        }
        let head = self.paired_head.or(self.partner.map(|(_, turn)| turn));
        let head = head.unwrap_or(if self.is_transposed { strip_len(self.to) } else { 1 });
        let unit = head * (PANEL_ROWS >> head.trailing_zeros().min(PANEL_ROWS.trailing_zeros()));
        let unit = unit * self.partner.map_or(1, |_| 2);
        let row_bytes = self.from.row_bytes(self.cols).max(self.encoded_row_bytes());
        ((PIECE_BYTES / row_bytes / unit).max(1) * unit).min(self.rows.next_multiple_of(unit))
    }

    /// Where a row starts in its file.
    fn start_of(&self, row: usize) -> u64 {
        let apart = self.scales.map_or(0, |_| self.cols / self.from.block_len());
        self.offset + row as u64 * (self.from.row_bytes(self.cols) - apart) as u64
    }

    fn end(&self) -> u64 {
        self.start_of(self.rows)
    }

    fn leads_to(&self, next: &Self) -> bool {
        self.file == next.file && (self.end()..=self.end() + MAX_GAP).contains(&next.offset)
    }
}

/// Some rows of a matrix.
pub(super) struct Piece<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
}

pub(super) struct PieceReader<'a> {
    checkpoint: &'a Checkpoint,
    cancel: Option<&'a AtomicBool>,
    /// Those that are not yet read to their end.
    matrices: &'a [Matrix],
    next_row: usize,
    /// A stream over matrices that lie close together, and the offset that it has reached.
    run: Option<(Stream<'a>, u64)>,
    scales: mxfp4::Scales,
}

impl<'a> PieceReader<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        matrices: &'a [Matrix],
        cancel: Option<&'a AtomicBool>,
    ) -> Self {
        Self {
            checkpoint,
            cancel,
            matrices,
            next_row: 0,
            run: None,
            scales: mxfp4::Scales::default(),
        }
    }

    /// Starts after the pieces that come to `bytes`.
    pub fn skip(mut self, mut bytes: u64) -> Self {
        while let [matrix, later @ ..] = self.matrices {
            if bytes < matrix.bytes() {
                self.next_row = (bytes / (matrix.bytes() / matrix.rows as u64)) as usize;
                break;
            }
            (self.matrices, bytes) = (later, bytes - matrix.bytes());
        }
        self
    }

    /// Reads the next piece into `bytes`, as GGUF's rows. After an error there are no more.
    pub fn next(&mut self, bytes: &mut Vec<u8>) -> Result<Option<Piece<'a>>> {
        let matrices = std::mem::take(&mut self.matrices);
        let [matrix, later @ ..] = matrices else { return Ok(None) };
        let blob = &self.checkpoint.files[matrix.file];
        let (mut stream, position) = match self.run.take() {
            Some(run) => run,
            None => {
                let run = matrices.chunk_by(Matrix::leads_to).next().and_then(<[_]>::last);
                let start = matrix.start_of(self.next_row);
                (blob.pass(start..run.unwrap_or(matrix).end(), self.cancel)?, start)
            }
        };

        let rows = self.next_row..matrix.rows.min(self.next_row + matrix.piece_rows());
        let (start, end) = (matrix.start_of(rows.start), matrix.start_of(rows.end));
        sized(bytes, rows.len() * matrix.from.row_bytes(matrix.cols));
        io::copy(&mut stream.by_ref().take(start - position), &mut io::sink())
            .and_then(|_| stream.read_exact(&mut bytes[..(end - start) as usize]))
            .map_err(Error::io("read", blob.name()))?;
        if let Some(Start { file, offset }) = matrix.scales {
            let at = |row: usize| offset + (row * matrix.cols / matrix.from.block_len()) as u64;
            let scales =
                self.scales.read(&self.checkpoint.files, file, at(rows.start)..at(rows.end))?;
            mxfp4::join(scales, bytes);
        }
        if matrix.form.is_transposed {
            *bytes = transposed(bytes, matrix.rows, matrix.from.block_bytes());
        }

        let is_last = rows.end == matrix.rows;
        if !is_last || later.first().is_some_and(|next| matrix.leads_to(next)) {
            self.run = Some((stream, end));
        }
        (self.matrices, self.next_row) = if is_last { (later, 0) } else { (matrices, rows.end) };
        Ok(Some(Piece { matrix, rows }))
    }
}

/// Makes rows of the `cols` columns of a matrix whose elements take `size` bytes.
fn transposed(matrix: &[u8], cols: usize, size: usize) -> Vec<u8> {
    let (mut turned, rows) = (vec![0; matrix.len()], matrix.len() / cols / size);
    for (row, elements) in matrix.chunks_exact(cols * size).enumerate() {
        for (col, element) in elements.chunks_exact(size).enumerate() {
            turned[(col * rows + row) * size..][..size].copy_from_slice(element);
        }
    }
    turned
}
