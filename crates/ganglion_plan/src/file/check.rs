//! Checking a plan against the model and the budget that it is to be used with.
//!
//! A plan's sizes are checked against the weights alone, which no release changes. The engine's own
//! overhead does change between releases, so it comes out of the cache, and the budget holds either
//! way.

use ganglion_model::Manifest;

use super::{ModelId, PlanFile, PlanFileError};
use crate::{BatchSplit, Bytes, PlanError, Tuning};

const AGAIN: &str = "Make a plan for this one with `ganglion plan`";

impl PlanFile {
    /// Checks that the plan needs no more memory than `budget`.
    ///
    /// # Errors
    ///
    /// If it needs more. The error gives the line of `memory`.
    pub fn check_budget(&self, budget: Bytes) -> Result<(), PlanFileError> {
        let memory = self.memory();
        let problem = format!("it takes {memory}, which breaks the budget of {budget}. {AGAIN}");
        if memory > budget { Err(self.refuse(self.lines.memory, problem)) } else { Ok(()) }
    }

    /// Checks that the plan was made for the weights of a pack's `manifest`.
    ///
    /// # Errors
    ///
    /// If the checksums differ. The error gives the line of `model`.
    pub fn check_weights(&self, manifest: &Manifest) -> Result<(), PlanFileError> {
        let (theirs, ours) = (&self.document.model, ModelId::of("", manifest));
        if theirs.checksum == ours.checksum {
            return Ok(());
        }
        let problem = format_args!(
            "it was made for another model: {:?}, whose checksum is {:#010x} and not {:#010x}. {AGAIN}",
            theirs.name, theirs.checksum, ours.checksum
        );
        Err(self.refuse(self.lines.model, problem))
    }

    /// Checks that the plan's `trained_predictor` matches `is_used`. A plan never turns the predictor
    /// on itself.
    ///
    /// # Errors
    ///
    /// If the two differ. The error gives the line of `model`.
    pub fn check_predictor(&self, is_used: bool) -> Result<(), PlanFileError> {
        let problem = match (self.document.trained_predictor, is_used) {
            (true, false) => {
                "it was made for the model with its trained predictor: add --predictor"
            }
            (false, true) => {
                "it was made for the model without its trained predictor: plan again with --predictor"
            }
            _ => return Ok(()),
        };
        Err(self.refuse(self.lines.model, problem))
    }

    /// Converts an `error` from dividing the plan's memory into one that gives the responsible line.
    pub fn locate_error(&self, error: &PlanError) -> PlanFileError {
        let line = match error {
            PlanError::Context { .. } => self.lines.context.unwrap_or(self.lines.model),
            PlanError::BudgetTooSmall { .. } => self.lines.memory,
        };
        self.refuse(line, error)
    }

    /// The plan's tuning for the model of `manifest`, which need not have been converted.
    ///
    /// # Errors
    ///
    /// If the plan is for a model of another shape, or its parts do not fit in its memory.
    pub fn tuning(&self, manifest: &Manifest) -> Result<Tuning, PlanFileError> {
        let (plan, lines, ours) = (&self.document, &self.lines, ModelId::of("", manifest));
        let shape = |it: &ModelId| {
            format!(
                "{} layers, and {} clusters of {} bytes in all",
                it.layers, it.clusters, it.bytes
            )
        };
        if let [theirs, ours] = [&plan.model, &ours].map(shape)
            && theirs != ours
        {
            let problem = format_args!(
                "it was made for another model: {:?} has {theirs}, and this one {ours}. {AGAIN}",
                plan.model.name
            );
            return Err(self.refuse(lines.model, problem));
        }
        self.check_sizes(manifest)?;
        let mut splits: Vec<BatchSplit> = Vec::new();
        for (split, &line) in plan.splits.iter().zip(&lines.splits) {
            if splits.iter().any(|other| other.rows == split.rows) {
                let problem = format_args!("there are two splits for {} rows", split.rows);
                return Err(self.refuse(line, problem));
            }
            splits.push(BatchSplit::new(split.rows, Some(split.cold), split.dense));
        }
        splits.sort_by_key(|split| split.rows);
        Ok(Tuning {
            cache: Some(plan.cache.0),
            stream: plan.stream.0,
            hot_set: self.hot_set(manifest)?.into(),
            splits,
            read_depth: plan.read_depth,
            longest_read: plan.longest_read.0,
            prefetch_depth: Some(plan.prefetch_depth),
            prefill_chunk: plan.prefill_chunk,
            draft_length: plan.draft_length,
            pinned: plan.pinned,
        })
    }

    fn check_sizes(&self, manifest: &Manifest) -> Result<(), PlanFileError> {
        let (plan, lines, memory) = (&self.document, &self.lines, self.memory());
        // A GPU's memory may be its own.
        let sessions = self
            .dense()
            .filter(|it| it.device != crate::DenseDevice::Gpu)
            .and_then(|dense| dense.sessions)
            .unwrap_or_default();
        let (fixed, mut left) = (Bytes(manifest.layout.fixed.len), memory.0);
        for (line, what, bytes) in [
            (lines.memory, "the model's fixed weights take", fixed),
            (lines.dense, "the sessions take", sessions),
            (lines.cache, "the cache takes", plan.cache.0),
        ] {
            left = left.checked_sub(bytes.0).ok_or_else(|| {
                let problem = format_args!(
                    "{what} {bytes}, which breaks the budget: of its {memory}, {} is left",
                    Bytes(left)
                );
                self.refuse(line, problem)
            })?;
        }
        let (stream, cache) = (plan.stream.0, plan.cache.0);
        let problem = format!("`stream` takes {stream}, and the whole cache only {cache}");
        if stream > cache { Err(self.refuse(lines.stream, problem)) } else { Ok(()) }
    }

    fn hot_set(&self, manifest: &Manifest) -> Result<Vec<u32>, PlanFileError> {
        let (listed, layers) = (&self.document.hot_set, &manifest.layout.layers);
        if !listed.is_empty() && listed.len() != layers.len() {
            let (listed, layers) = (listed.len(), layers.len());
            let problem = format_args!("the hot set has {listed} layers, and the model {layers}");
            return Err(self.refuse(self.lines.hot_set, problem));
        }
        let (mut hot, mut first, mut bytes, cache) = (Vec::new(), 0, 0, self.document.cache.0);
        for ((ranges, layer), &line) in listed.iter().zip(layers).zip(&self.lines.layers) {
            let count = layer.clusters.len();
            if let Some(last) = ranges.0.iter().map(|it| *it.end()).find(|&last| last >= count) {
                let problem = format_args!(
                    "there is no cluster {last}: this layer has {count}, numbered from 0"
                );
                return Err(self.refuse(line, problem));
            }
            for index in (0..count).filter(|index| ranges.0.iter().any(|it| it.contains(index))) {
                hot.push((first + index) as u32);
                bytes += layer.clusters[index].extent.len;
            }
            if bytes > cache.0 {
                let problem = format_args!(
                    "the hot set breaks the budget: up to here it takes {}, and the cache has {cache}",
                    Bytes(bytes)
                );
                return Err(self.refuse(line, problem));
            }
            first += count;
        }
        Ok(hot)
    }
}
