//! One pass over a checkpoint, in the order of its files, a piece at a time.

use std::{
    io::{self, Read},
    sync::atomic::AtomicBool,
};

use super::{
    pieces::{Matrix, Piece},
    pipeline::sized,
};
use crate::{
    Error, Result,
    source::{
        blob::Stream,
        checkpoint::Checkpoint,
        scales::{ScaleWindow, Scales},
    },
};

/// Unwanted bytes up to this many are read and dropped, which is quicker than a new request.
const MAX_GAP: u64 = 1 << 20;

pub(super) struct PieceReader<'a> {
    checkpoint: &'a Checkpoint,
    cancel: Option<&'a AtomicBool>,
    /// Those that are not yet read to their end.
    matrices: &'a [Matrix],
    next_row: usize,
    /// A stream over matrices that lie close together, and the offset that it has reached.
    run: Option<(Stream<'a>, u64)>,
    scales: ScaleWindow,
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
            scales: ScaleWindow::default(),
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
        let blob = &self.checkpoint.files[matrix.start.file];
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
        if let Some(scales) = matrix.scales {
            let scales = scales.after((rows.start * matrix.cols / matrix.from.block_len()) as u64);
            scales.apply(bytes, &self.checkpoint.files, &mut self.scales)?;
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

impl Matrix {
    /// Where a row starts in its file.
    fn start_of(&self, row: usize) -> u64 {
        let block_bytes = Scales::code_bytes(self.scales, self.from);
        self.start.offset + row as u64 * (self.cols / self.from.block_len()) as u64 * block_bytes
    }

    fn end(&self) -> u64 {
        self.start_of(self.rows)
    }

    fn leads_to(&self, next: &Self) -> bool {
        let near = self.end()..=self.end() + MAX_GAP;
        self.start.file == next.start.file && near.contains(&next.start.offset)
    }
}

/// Makes rows of the `cols` columns of a matrix whose elements take `size` bytes.
pub(super) fn transposed(matrix: &[u8], cols: usize, size: usize) -> Vec<u8> {
    let (mut turned, rows) = (vec![0; matrix.len()], matrix.len() / cols / size);
    for (row, elements) in matrix.chunks_exact(cols * size).enumerate() {
        for (col, element) in elements.chunks_exact(size).enumerate() {
            turned[(col * rows + row) * size..][..size].copy_from_slice(element);
        }
    }
    turned
}
