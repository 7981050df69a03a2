//! Writes the newest version. An archive holds one array after another, but a run adds to all of
//! them at once, so each grows in a spill file of its own until the end.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use ganglion_flash::{Destination, Uncached};
use rawzip::ZipArchiveWriter;

use super::error::Problem;
use super::format::{self, COLUMNS, Column, Header, RECORD_OFFSETS, STEP_OFFSETS, UNKNOWN};
use super::{CacheTuning, Choice, Geometry, LayerShape, RecordingError, Row, check, npy};

const COLUMN_BUFFER: usize = 8 << 10;
const COPY_BUFFER: usize = 128 << 10;
/// The maximum page cache use of all the spill files together, and of the archive.
const WINDOW: usize = 512 << 10;

/// Streams a run to a file, in constant memory.
///
/// The file appears at [`finish`](Self::finish). Until then, or if the writer is dropped, an existing
/// file at its path is left unchanged. A call with invalid arguments returns an error and records
/// nothing.
pub struct RecordingWriter {
    path: PathBuf,
    destination: Destination,
    columns: Columns,
    layers: Vec<LayerShape>,
    hidden: usize,
    /// The rows of the open step, and how many of its layers are written.
    step: Option<(usize, usize)>,
    /// For each layer, the bits of one mask.
    mask_bits: Vec<usize>,
    /// The index of the last layer written, and its routes whose masks are still to come.
    unmasked: (usize, usize),
}

impl RecordingWriter {
    /// The maximum memory that a writer uses, on the heap and in the page cache together.
    pub const MEMORY_BYTES: usize = 2 << 20;

    /// Starts a recording, and returns an error at once if `path` cannot be written.
    pub fn create(
        path: impl AsRef<Path>,
        geometry: &Geometry,
        tuning: Option<CacheTuning>,
    ) -> Result<Self, RecordingError> {
        let path = path.as_ref();
        let mask_bits = check::geometry(geometry).map_err(|why| Problem::Refused(why).at(path))?;
        let failed = |error| Problem::Write(error).at(path);
        let destination = Destination::new(path).map_err(failed)?;
        let mut columns = Columns::new(&destination).map_err(failed)?;
        columns.attempt(|columns| columns.geometry(geometry, tuning)).map_err(failed)?;
        let (layers, hidden) = (geometry.layers.clone(), geometry.hidden);
        Ok(Self {
            path: path.into(),
            destination,
            columns,
            layers,
            hidden,
            step: None,
            mask_bits,
            unmasked: (0, 0),
        })
    }

    /// Starts a [`Step`](super::Step), and ends the previous step even if some of its layers were not written.
    pub fn begin_step(
        &mut self,
        rows: &[Row],
        decode: bool,
        cache_bytes: Option<u64>,
        cold_share: Option<f32>,
    ) -> Result<(), RecordingError> {
        self.check_masks_written()?;
        check::cache_bytes(cache_bytes).map_err(|why| self.refused(why))?;
        check::cold_share(cold_share).map_err(|why| self.refused(why))?;
        self.step = Some((rows.len(), 0));
        self.write(|columns| {
            columns.offsets(STEP_OFFSETS)?;
            columns.integers(Column::StepDecode, [decode.into()])?;
            columns.integers(
                Column::StepCacheBytes,
                [cache_bytes.map_or(UNKNOWN, u64::cast_signed)],
            )?;
            columns.floats(Column::StepColdShare, [cold_share.unwrap_or(f32::NAN)])?;
            columns.integers(Column::RowSequence, rows.iter().map(|row| row.sequence.into()))?;
            columns.integers(Column::RowPosition, rows.iter().map(|row| row.position.into()))?;
            columns.integers(
                Column::RowToken,
                rows.iter().map(|it| it.token.map_or(UNKNOWN, i64::from)),
            )
        })
    }

    /// Adds the step's next [`LayerRecord`](super::LayerRecord), without allocating. If the layer
    /// is read by neuron, the next call must be [`neurons`](Self::neurons).
    pub fn layer(
        &mut self,
        choices: &[Choice],
        next_scores: &[f32],
        scores: &[f32],
        inputs: &[f32],
    ) -> Result<(), RecordingError> {
        self.check_masks_written()?;
        let refused = |why| self.refused(why);
        let (rows, index) = self.step.ok_or_else(|| refused("no step has begun".into()))?;
        let lens = [next_scores, scores, inputs].map(<[f32]>::len);
        check::layer((&self.layers, self.hidden), rows, index, choices, lens).map_err(refused)?;
        self.step = Some((rows, index + 1));
        self.unmasked = (index, if self.mask_bits[index] > 0 { choices.len() } else { 0 });
        self.write(|columns| {
            columns.offsets(RECORD_OFFSETS)?;
            columns.integers(Column::ChoiceRow, choices.iter().map(|it| it.row.into()))?;
            columns.integers(Column::ChoiceExpert, choices.iter().map(|it| it.expert.into()))?;
            columns.floats(Column::ChoiceWeight, choices.iter().map(|it| it.weight))?;
            columns.floats(Column::NextScores, next_scores.iter().copied())?;
            columns.floats(Column::Scores, scores.iter().copied())?;
            columns.floats(Column::Inputs, inputs.iter().copied())
        })
    }

    /// Adds the masks [`predicted`](super::LayerRecord::predicted) and
    /// [`open`](super::LayerRecord::open) to the layer just written, without allocating. They are
    /// empty for a layer that is not read by neuron, and the call can then be left out.
    pub fn neurons(&mut self, predicted: &[u64], open: &[u64]) -> Result<(), RecordingError> {
        let (index, routes) = self.unmasked;
        check::masks(index, (routes, self.mask_bits[index]), predicted, open)
            .map_err(|why| self.refused(why))?;
        self.unmasked = (index, 0);
        self.write(|columns| {
            columns.integers(Column::Predicted, predicted.iter().map(|it| it.cast_signed()))?;
            columns.integers(Column::Open, open.iter().map(|it| it.cast_signed()))
        })
    }

    /// Assembles the file and renames it into place. This briefly needs up to twice its size on disk.
    pub fn finish(mut self) -> Result<(), RecordingError> {
        self.check_masks_written()?;
        self.write(|columns| columns.offsets(STEP_OFFSETS).and(columns.offsets(RECORD_OFFSETS)))?;
        let Self { path, destination, columns, .. } = self;
        let commit = || {
            let (file, partial) = destination.begin()?;
            partial.commit(columns.archive(file)?)
        };
        commit().map_err(|error| Problem::Write(error).at(&path))
    }

    fn check_masks_written(&self) -> Result<(), RecordingError> {
        match self.unmasked {
            (_, 0) => Ok(()),
            (index, _) => Err(self.refused(format!("layer {index} lacks its masks of neurons"))),
        }
    }

    fn refused(&self, why: String) -> RecordingError {
        Problem::Refused(why).at(&self.path)
    }

    fn write(
        &mut self,
        write: impl FnOnce(&mut Columns) -> io::Result<()>,
    ) -> Result<(), RecordingError> {
        self.columns.attempt(write).map_err(|error| Problem::Write(error).at(&self.path))
    }
}

impl fmt::Debug for RecordingWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordingWriter").field("path", &self.path).finish_non_exhaustive()
    }
}

struct Columns {
    spills: Vec<BufWriter<Uncached>>,
    lens: [u64; COLUMNS.len()],
    /// After a failed write the columns no longer agree, and must not become a file.
    failure: Option<io::ErrorKind>,
}

impl Columns {
    fn new(beside: &Destination) -> io::Result<Self> {
        let spill = |_| {
            let file = Uncached::with_window(beside.spill()?, WINDOW);
            Ok(BufWriter::with_capacity(COLUMN_BUFFER, file))
        };
        let spills = COLUMNS.iter().map(spill).collect::<io::Result<_>>()?;
        Ok(Self { spills, lens: [0; COLUMNS.len()], failure: None })
    }

    fn attempt(&mut self, write: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        if let Some(kind) = self.failure {
            return Err(kind.into());
        }
        write(self).inspect_err(|error| self.failure = Some(error.kind()))
    }

    fn geometry(&mut self, geometry: &Geometry, tuning: Option<CacheTuning>) -> io::Result<()> {
        let &Geometry { ref model, hidden, output_bytes, first_cache_bytes, .. } = geometry;
        let (format, version, model) = (format::NAME.into(), format::VERSION, model.clone());
        let header =
            Header { format, version, model, hidden, output_bytes, first_cache_bytes, tuning };
        self.integers(Column::Header, serde_json::to_vec(&header)?.into_iter().map(i64::from))?;
        let (layers, clusters) = (|| geometry.layers.iter(), || geometry.clusters.iter());
        self.integers(Column::LayerExperts, layers().map(|it| it.experts as i64))?;
        self.integers(Column::LayerActive, layers().map(|it| it.active as i64))?;
        self.integers(Column::LayerFixedBytes, layers().map(|it| it.fixed_bytes as i64))?;
        self.integers(Column::ClusterLayer, clusters().map(|it| it.layer as i64))?;
        self.integers(Column::ClusterExpert, clusters().map(|it| it.expert as i64))?;
        self.integers(Column::ClusterBytes, clusters().map(|it| it.bytes as i64))?;
        self.integers(Column::ClusterSlotBytes, clusters().map(|it| it.slot_bytes as i64))?;
        self.integers(Column::ClusterClass, clusters().map(|it| it.class as i64))?;
        self.integers(Column::LayerBundleBytes, layers().map(|it| it.bundle_bytes as i64))?;
        self.integers(Column::LayerGateBytes, layers().map(|it| it.gate_bytes as i64))?;
        self.integers(Column::ClusterNeurons, clusters().map(|it| it.neurons as i64))?;
        self.floats(Column::FirstHeats, geometry.first_heats.iter().copied())?;
        self.integers(Column::ReadSizes, geometry.read_rates.iter().map(|it| it.0.cast_signed()))?;
        self.integers(Column::ReadRates, geometry.read_rates.iter().map(|it| it.1.cast_signed()))
    }

    /// Appends each value column's current length to its offset array.
    fn offsets<const N: usize>(&mut self, pairs: [(Column, Column); N]) -> io::Result<()> {
        pairs.into_iter().try_for_each(|(offsets, values)| {
            self.integers(offsets, [self.lens[values as usize] as i64])
        })
    }

    fn floats(&mut self, column: Column, values: impl IntoIterator<Item = f32>) -> io::Result<()> {
        self.integers(column, values.into_iter().map(|value| value.to_bits().into()))
    }

    /// Appends as many of each value's low bytes as the column's type has.
    fn integers(
        &mut self,
        column: Column,
        values: impl IntoIterator<Item = i64>,
    ) -> io::Result<()> {
        let index = column as usize;
        for value in values {
            self.spills[index].write_all(&value.to_le_bytes()[..COLUMNS[index].1.bytes])?;
            self.lens[index] += 1;
        }
        if self.spills.iter().map(|spill| spill.get_ref().held()).sum::<usize>() < WINDOW {
            return Ok(());
        }
        self.spills.iter_mut().try_for_each(|spill| spill.get_mut().release())
    }

    fn archive(self, file: File) -> io::Result<Uncached> {
        let failed = |error: rawzip::Error| match error.into_kind() {
            rawzip::ErrorKind::IO(error) => error,
            kind => io::Error::other(kind.to_string()),
        };
        let file = Uncached::with_window(file, WINDOW);
        let mut zip = ZipArchiveWriter::new(BufWriter::new(file));
        for ((mut spill, len), &(name, dtype)) in
            self.spills.into_iter().zip(self.lens).zip(COLUMNS)
        {
            let (mut entry, config) =
                zip.new_file(format!("{name}.npy")).start().map_err(failed)?;
            let mut array = config.wrap(&mut entry);
            array.write_all(&npy::header(dtype, len))?;
            spill.rewind()?;
            io::copy(&mut BufReader::with_capacity(COPY_BUFFER, spill.get_mut()), &mut array)?;
            let (_, descriptor) = array.finish().map_err(failed)?;
            entry.finish(descriptor).map_err(failed)?;
        }
        Ok(zip.finish().map_err(failed)?.into_inner()?)
    }
}
