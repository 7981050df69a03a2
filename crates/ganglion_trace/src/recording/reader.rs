//! Reads every version. The columns are read side by side, so each value is in memory only once.

use std::fs::File;

use rawzip::{CompressionMethod, FileReader, ZipArchive, ZipReader, ZipVerifier};
use serde_json::Value;

use super::error::{Problem, ensure};
use super::format::{self, COLUMNS, Column, Header, RECORD_OFFSETS, STEP_OFFSETS, UNKNOWN};
use super::npy::Array;
use super::{Choice, ClusterShape, Geometry, LayerRecord, LayerShape, Recording, Row, Step, check};

/// Enough for a hot set with the maximum number of clusters.
const MAX_HEADER_BYTES: usize = 2 << 20;

type Entry<'a> = Array<ZipVerifier<ZipReader<&'a FileReader>>>;

pub(super) fn read(file: File) -> Result<Recording, Problem> {
    let size = file.metadata().map_err(Problem::Read)?.len();
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(file, &mut buffer).map_err(broken)?;

    let mut found = vec![None; COLUMNS.len()];
    let mut entries = archive.entries(&mut buffer);
    while let Some(entry) = entries.next_entry().map_err(broken)? {
        let path = entry.file_path();
        let name = path.as_bytes().strip_suffix(b".npy");
        if let Some(index) = COLUMNS.iter().position(|it| Some(it.0.as_bytes()) == name) {
            if entry.compression_method() != CompressionMethod::STORE {
                return Err(Problem::Compressed);
            }
            found[index] = Some(entry.wayfinder());
        }
    }
    let open = |index: usize| {
        let (name, dtype) = COLUMNS[index];
        let place = found[index].ok_or_else(|| Problem::Damaged(format!("it lacks `{name}`")))?;
        let entry = archive.get_entry(place).map_err(broken)?;
        let size = place.compressed_size_hint().min(size);
        Array::open(name, dtype, entry.verifying_reader(entry.reader()), size)
            .map_err(Problem::Damaged)
    };

    found[Column::Header as usize].ok_or(Problem::Foreign)?;
    let header = header(open(Column::Header as usize)?)?;
    let arrays = (0..format::column_count(header.version)).map(open).collect::<Result<_, _>>()?;
    Columns { arrays, reached: [0; COLUMNS.len()] }.recording(header).map_err(Problem::Damaged)
}

fn broken(error: rawzip::Error) -> Problem {
    Problem::Damaged(format!("its archive is truncated or invalid ({error})"))
}

/// The version is looked at first, since a later one may have other fields and arrays.
fn header(mut array: Entry) -> Result<Header, Problem> {
    if array.left() > MAX_HEADER_BYTES {
        return Err(Problem::Damaged(format!(
            "its header is over {} MiB long",
            MAX_HEADER_BYTES >> 20
        )));
    }
    let bytes: Result<Vec<u8>, _> = (0..array.left()).map(|_| array.integer()).collect();
    let bytes = array.finish().and(bytes).map_err(Problem::Damaged)?;
    let json: Value = serde_json::from_slice(&bytes).map_err(|_| Problem::Foreign)?;
    match json["version"].as_u64() {
        _ if json["format"] != format::NAME => Err(Problem::Foreign),
        Some(found) if found > format::VERSION => {
            Err(Problem::Version { found, known: format::VERSION })
        }
        Some(1..) => serde_json::from_value(json)
            .map_err(|error| Problem::Damaged(format!("in its header, {error}"))),
        _ => Err(Problem::Damaged("its header has no valid version".into())),
    }
}

struct Columns<'a> {
    /// The arrays that the file's version has. The others read as empty, or as zeros.
    arrays: Vec<Entry<'a>>,
    /// The last value read from each array of offsets.
    reached: [usize; COLUMNS.len()],
}

impl Columns<'_> {
    fn recording(mut self, mut header: Header) -> Result<Recording, String> {
        let tuning = header.tuning.take();
        let geometry = self.geometry(header)?;
        let mask_bits = check::geometry(&geometry)?;
        for (offsets, _) in STEP_OFFSETS.into_iter().chain(RECORD_OFFSETS) {
            let name = COLUMNS[offsets as usize].0;
            ensure!(self.integer::<i64>(offsets)? == 0, "`{name}` does not start at 0");
        }
        let steps = (0..self.left(Column::StepDecode)).map(|index| {
            self.step(&geometry, &mask_bits).map_err(|error| format!("in step {index}, {error}"))
        });
        let steps = steps.collect::<Result<_, _>>()?;
        self.arrays[Column::Header as usize + 1..].iter_mut().try_for_each(Array::finish)?;
        Ok(Recording { geometry, steps, tuning })
    }

    fn geometry(&mut self, header: Header) -> Result<Geometry, String> {
        check::counts(self.left(Column::LayerExperts), self.left(Column::ClusterLayer))?;
        let layers = self.repeat(self.left(Column::LayerExperts), |this| {
            Ok(LayerShape {
                experts: this.integer(Column::LayerExperts)?,
                active: this.integer(Column::LayerActive)?,
                fixed_bytes: this.integer(Column::LayerFixedBytes)?,
                bundle_bytes: this.integer(Column::LayerBundleBytes)?,
                gate_bytes: this.integer(Column::LayerGateBytes)?,
            })
        })?;
        let clusters = self.repeat(self.left(Column::ClusterLayer), |this| {
            Ok(ClusterShape {
                layer: this.integer(Column::ClusterLayer)?,
                expert: this.integer(Column::ClusterExpert)?,
                bytes: this.integer(Column::ClusterBytes)?,
                slot_bytes: this.integer(Column::ClusterSlotBytes)?,
                class: this.integer(Column::ClusterClass)?,
                neurons: this.integer(Column::ClusterNeurons)?,
            })
        })?;
        let first_heats = self.floats(Column::FirstHeats, self.left(Column::FirstHeats))?;
        let read_rates = self.repeat(self.left(Column::ReadSizes), |this| {
            Ok((this.integer(Column::ReadSizes)?, this.integer(Column::ReadRates)?))
        })?;
        let Header { model, hidden, output_bytes, first_cache_bytes, .. } = header;
        Ok(Geometry {
            model,
            hidden,
            layers,
            clusters,
            output_bytes,
            first_cache_bytes,
            first_heats,
            read_rates,
        })
    }

    fn step(&mut self, geometry: &Geometry, mask_bits: &[usize]) -> Result<Step, String> {
        let decode = self.integer::<u8>(Column::StepDecode)? != 0;
        let cache_bytes = self.optional(Column::StepCacheBytes)?;
        let cold_share = self.arrays.get_mut(Column::StepColdShare as usize).map(Array::float);
        let cold_share = cold_share.transpose()?.filter(|share| !share.is_nan());
        check::cold_share(cold_share)?;
        let [rows, records] = self.runs(STEP_OFFSETS)?;
        let rows = self.repeat(rows, |this| {
            Ok(Row {
                sequence: this.integer(Column::RowSequence)?,
                position: this.integer(Column::RowPosition)?,
                token: this.optional(Column::RowToken)?,
            })
        })?;
        let layers = (0..records).map(|index| self.record(geometry, mask_bits, rows.len(), index));
        let layers = layers.collect::<Result<_, _>>()?;
        Ok(Step { rows, decode, cache_bytes, cold_share, layers })
    }

    fn record(
        &mut self,
        of: &Geometry,
        mask_bits: &[usize],
        rows: usize,
        index: usize,
    ) -> Result<LayerRecord, String> {
        let [choices, next_scores, scores, inputs, words] = self.runs(RECORD_OFFSETS)?;
        let choices = self.repeat(choices, |this| {
            Ok(Choice {
                row: this.integer(Column::ChoiceRow)?,
                expert: this.integer(Column::ChoiceExpert)?,
                weight: this.arrays[Column::ChoiceWeight as usize].float()?,
            })
        })?;
        check::layer(
            (&of.layers, of.hidden),
            rows,
            index,
            &choices,
            [next_scores, scores, inputs],
        )?;
        let predicted = self.repeat(words, |this| this.integer(Column::Predicted))?;
        let open = self.repeat(words, |this| this.integer(Column::Open))?;
        check::masks(index, (choices.len(), mask_bits[index]), &predicted, &open)?;
        Ok(LayerRecord {
            choices,
            next_scores: self.floats(Column::NextScores, next_scores)?,
            scores: self.floats(Column::Scores, scores)?,
            inputs: self.floats(Column::Inputs, inputs)?,
            predicted,
            open,
        })
    }

    /// Reads the next offsets, and returns the length of each column's next run. Checks that the column
    /// has that many values left.
    fn runs<const N: usize>(&mut self, of: [(Column, Column); N]) -> Result<[usize; N], String> {
        let mut runs = [0; N];
        for (run, (offsets, values)) in runs.iter_mut().zip(of) {
            let end: usize = self.integer(offsets)?;
            let start = std::mem::replace(&mut self.reached[offsets as usize], end);
            *run = end.checked_sub(start).filter(|&run| run <= self.left(values)).ok_or_else(
                || format!("`{}` cannot go from {start} to {end}", COLUMNS[offsets as usize].0),
            )?;
        }
        Ok(runs)
    }

    fn repeat<T>(
        &mut self,
        len: usize,
        mut read: impl FnMut(&mut Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut values = Vec::new();
        ensure!(values.try_reserve_exact(len).is_ok(), "{len} values do not fit in memory");
        for _ in 0..len {
            values.push(read(self)?);
        }
        Ok(values)
    }

    fn optional<T: TryFrom<i64>>(&mut self, column: Column) -> Result<Option<T>, String> {
        let (value, name) = (self.integer(column)?, COLUMNS[column as usize].0);
        let known = (value != UNKNOWN).then(|| T::try_from(value));
        known.transpose().map_err(|_| format!("`{name}` holds {value}, out of range"))
    }

    fn floats(&mut self, column: Column, len: usize) -> Result<Vec<f32>, String> {
        self.repeat(len, |this| this.arrays[column as usize].float())
    }

    fn integer<T: TryFrom<i128> + Default>(&mut self, column: Column) -> Result<T, String> {
        self.arrays.get_mut(column as usize).map_or(Ok(T::default()), Array::integer)
    }

    fn left(&self, column: Column) -> usize {
        self.arrays.get(column as usize).map_or(0, Array::left)
    }
}
