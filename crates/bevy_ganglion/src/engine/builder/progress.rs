//! Progress reports and cancellation for a conversion or a load.

use std::{fmt, sync::Arc};

use ganglion_model::{Conversion, Pack, Quant, Source};
use ganglion_runtime::LoadWatcher;

use crate::{Bytes, Cancel, Error, Result};

/// The progress of a model's conversion. A download is converted as it arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The path or Hugging Face id of the model, or of the draft model.
    pub model: &'a str,
    /// Whether the model is being downloaded.
    pub is_download: bool,
    /// The current stage. Each stage counts from zero to its own total.
    pub stage: ConversionStage,
    /// The bytes processed so far in this stage. It starts at zero, unless a download resumes, and ends at `total`.
    pub done: Bytes,
    /// The bytes to process in this stage. When converting, that is the size of the source weights,
    /// plus any that need a second pass.
    pub total: Bytes,
}

/// The stages of a conversion, in order. Only a sparse model has more than the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConversionStage {
    /// The weights are written to a pack.
    Converting,
    /// The model is run over a [calibration](crate::EngineBuilder::calibration) text. Progress is in
    /// bytes of that text.
    Profiling,
    /// The neurons are sorted by how often the calibration text needed them.
    Reordering,
}

impl<'a> Progress<'a> {
    pub(crate) fn start(model: &'a str, stage: ConversionStage) -> Self {
        Self { model, is_download: false, stage, done: Bytes(0), total: Bytes(0) }
    }
}

/// The caller's progress callbacks and cancellation flag.
#[derive(Clone, Default)]
pub(crate) struct Callbacks {
    pub progress: Option<Arc<dyn Fn(Progress<'_>) + Send + Sync>>,
    pub load: Option<Arc<dyn Fn(Bytes, Bytes) + Send + Sync>>,
    pub notice: Option<Arc<dyn Fn(&str) + Send + Sync>>,
    pub cancel: Cancel,
}

impl Callbacks {
    /// Runs a conversion of `source`, reporting to the caller.
    pub fn convert(
        &mut self,
        source: &Source,
        quant: Option<Quant>,
        threads: usize,
        convert: impl FnOnce(Conversion<'_>) -> ganglion_model::Result<Pack>,
    ) -> Result<Pack> {
        let mut stage = Progress::start(source.name(), ConversionStage::Converting);
        stage.is_download = source.is_hub() && source.found().is_none();
        self.write_pack(stage, threads, |how| convert(Conversion { quant, ..how }))
    }

    /// Runs a `stage` that writes a pack, reporting to the caller.
    pub fn write_pack(
        &mut self,
        stage: Progress<'_>,
        threads: usize,
        write: impl FnOnce(Conversion<'_>) -> ganglion_model::Result<Pack>,
    ) -> Result<Pack> {
        let cancel = Arc::clone(self.cancel.flag());
        let mut report = |ganglion_model::Progress { done, total }| self.report(stage, done, total);
        let (progress, cancel) = (Some(&mut report as _), Some(&*cancel));
        write(Conversion { quant: None, threads, progress, cancel }).map_err(Error::model)
    }

    pub fn report(&mut self, stage: Progress<'_>, done: u64, total: u64) {
        if let Some(progress) = &self.progress {
            progress(Progress { done: Bytes(done), total: Bytes(total), ..stage });
        }
    }

    /// Fails as a cancelled conversion does, if the flag has been raised.
    pub fn check_cancelled(&self) -> Result<()> {
        match self.cancel.is_cancelled() {
            true => Err(Error::model(ganglion_model::Error::Cancelled)),
            false => Ok(()),
        }
    }

    /// Adds listeners to the conversion and the load, beside the caller's.
    pub fn also_report(
        &mut self,
        converting: impl Fn(Bytes, Bytes) + Send + Sync + 'static,
        loading: impl Fn(Bytes, Bytes) + Send + Sync + 'static,
    ) {
        let (progress, load) = (self.progress.take(), self.load.take());
        self.progress = Some(Arc::new(move |at| {
            converting(at.done, at.total);
            progress.iter().for_each(|report| report(at));
        }));
        self.load = Some(Arc::new(move |done, total| {
            loading(done, total);
            load.iter().for_each(|report| report(done, total));
        }));
    }

    pub fn into_load_watcher(self) -> LoadWatcher {
        let Self { load, cancel, .. } = self;
        LoadWatcher::new(move |done, total| {
            load.iter().for_each(|report| report(Bytes(done), Bytes(total)));
            !cancel.is_cancelled()
        })
    }
}

impl fmt::Debug for Callbacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callbacks").field("cancel", &self.cancel).finish_non_exhaustive()
    }
}
