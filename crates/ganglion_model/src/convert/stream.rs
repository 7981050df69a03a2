//! Writes a checkpoint's weights, which are read once and in order.

use std::sync::Mutex;

use super::{
    Conversion, Progress,
    combiner::Combiner,
    journal::Journal,
    panels::PanelWriter,
    pieces::Matrix,
    pipeline::{Load, Pipeline},
    reader::PieceReader,
    staging::{Bundler, Stager},
    writer::PackWriter,
};
use crate::{Layout, Result, source::checkpoint::Checkpoint};

pub(super) fn write_weights(
    checkpoint: &Checkpoint,
    layout: &Layout,
    pack: &PackWriter,
    journal: &mut Journal,
    conversion: Conversion,
) -> Result<()> {
    let matrices = Matrix::list(checkpoint, layout);
    let (cancel, done) = (conversion.cancel, journal.done());
    // With how many bytes it has given.
    let reader = Mutex::new((PieceReader::new(checkpoint, &matrices, cancel).skip(done), done));
    let bundled = || layout.bundled().map(|(cluster, _)| cluster);
    let total = matrices.iter().map(Matrix::bytes).chain(bundled().map(|it| it.extent.len)).sum();
    let mut pipeline = Pipeline::resume(pack.file, conversion, Progress { done, total })?;

    let load = Matrix::load(&matrices);
    loop {
        let (strips, due) = (Combiner::new(pack.file), journal.due());
        pipeline.run(load, |(source, panels, stager): &mut (Vec<u8>, PanelWriter, Stager)| {
            let piece = {
                let (reader, given) = &mut *reader.lock().ok().filter(|reader| reader.1 < due)?;
                reader.next(source).transpose()?.inspect(|_| *given += source.len() as u64)
            };
            let written = piece.and_then(|piece| match piece.matrix.bundle_row {
                Some(_) => stager.write(&piece, source, layout, pack, &strips),
                None => panels.write(&piece, source, layout, pack),
            });
            Some(written.map(|()| source.len() as u64))
        })?;
        strips.finish()?;
        match pipeline.progress() {
            progress if progress.done >= due => journal.save(pack, progress)?,
            _ => break journal.close(pack, cancel)?,
        }
    }

    if bundled().next().is_none() {
        return Ok(());
    }
    pack.file.flush()?;
    let has_strips = matrices.iter().any(|matrix| matrix.has_strips);
    let load = Load::of_clusters(bundled());
    pipeline.each(load, layout.bundled(), |bundler: &mut Bundler, cluster| {
        bundler.write(cluster, has_strips, pack)
    })
}
