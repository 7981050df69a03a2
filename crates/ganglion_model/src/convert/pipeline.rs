//! The pass over the weights.
//!
//! Workers take turns to read the next piece, then convert and write it side by side. The calling
//! thread flushes and reports progress. Workers wait when it falls behind, and that bounds the
//! dirty pages; their number is bounded by the size of their buffers.

use std::{
    sync::{Mutex, mpsc},
    thread,
};

use super::{
    Conversion,
    pieces::{Matrix, PieceReader},
    targets::targets,
    transcode::Transcoder,
    writer::PackWriter,
};
use crate::{Error, Layout, Result, source::checkpoint::Checkpoint};

/// For all the workers' buffers, and the pages that each has just dirtied.
const WORKER_BYTES: usize = 6 << 20;

/// What workers may write while a flush is under way.
const BACKLOG_BYTES: usize = 4 << 20;

pub(super) fn write_weights(
    checkpoint: &Checkpoint,
    layout: &Layout,
    pack: &PackWriter,
    conversion: &mut Conversion,
) -> Result<()> {
    let format = |slot| targets(layout, slot, 0).first().map(|target| target.tensor.format);
    let matrices = Matrix::list(checkpoint, format);
    let total = matrices.iter().map(Matrix::bytes).sum();

    let (mut largest_source, mut largest_output) = (1, 1);
    for matrix in &matrices {
        largest_source =
            largest_source.max(matrix.piece_rows() * matrix.from.row_bytes(matrix.cols));
        largest_output = largest_output.max(matrix.piece_rows() * matrix.to.row_bytes(matrix.cols));
    }
    // One more than was asked for, since one is always waiting to read.
    let affordable = WORKER_BYTES / (largest_source + 3 * largest_output);
    let workers = conversion.threads.saturating_add(1).min(affordable).max(1);

    let reader = Mutex::new(PieceReader::new(checkpoint, &matrices, conversion.cancel));
    let work = |done: &mpsc::SyncSender<Result<u64>>| {
        let (mut source, mut transcoder) =
            (Vec::with_capacity(largest_source), Transcoder::default());
        let mut step = || {
            let piece = reader.lock().ok()?.next(&mut source).transpose()?;
            let written = piece.and_then(|piece| transcoder.write(&piece, &source, layout, pack));
            Some(written.map(|()| source.len() as u64))
        };
        // Sending fails once the calling thread has given up.
        while step().is_some_and(|outcome| done.send(outcome).is_ok()) {}
    };

    conversion.report(0, total)?;
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::sync_channel(BACKLOG_BYTES / largest_output);
        for _ in 0..workers {
            let (work, sender) = (&work, sender.clone());
            thread::Builder::new()
                .name("ganglion-convert".to_owned())
                .spawn_scoped(scope, move || work(&sender))
                .map_err(Error::io("start a thread to write", pack.file.name()))?;
        }
        drop(sender);
        let mut done = 0;
        for outcome in receiver {
            done += outcome?;
            pack.file.flush_if_due()?;
            conversion.report(done, total)?;
        }
        Ok(())
    })
}
