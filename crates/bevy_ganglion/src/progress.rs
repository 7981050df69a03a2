//! Watching a conversion, and ending it.

use std::fmt;

use ganglion_model::{Conversion, Pack, Quant, Source};

use crate::{Bytes, Cancel, Error, Result};

/// How far the conversion of a model has come. A download is converted as it arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The path or hub id of the model, or of the draft model.
    pub model: &'a str,
    /// Whether it comes from the hub.
    pub is_download: bool,
    /// How much of its weights has been converted: nothing at first, and at last the total.
    pub done: Bytes,
    /// The size of its weights before conversion.
    pub total: Bytes,
}

/// The caller's hold on any conversion.
#[derive(Default)]
pub(crate) struct Watcher {
    pub progress: Option<Box<dyn FnMut(Progress<'_>) + Send>>,
    pub cancel: Cancel,
}

impl Watcher {
    /// Runs a conversion of `source`, reporting to the caller.
    pub fn watch(
        &mut self,
        source: &Source,
        quant: Option<Quant>,
        threads: usize,
        convert: impl FnOnce(Conversion<'_>) -> ganglion_model::Result<Pack>,
    ) -> Result<Pack> {
        let (model, is_download) = (source.name(), source.is_hub());
        let mut report = |ganglion_model::Progress { done, total }| {
            if let Some(progress) = &mut self.progress {
                progress(Progress { model, is_download, done: Bytes(done), total: Bytes(total) });
            }
        };
        let cancel = Some(&*self.cancel.0);
        convert(Conversion { quant, threads, progress: Some(&mut report), cancel })
            .map_err(Error::model)
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").field("cancel", &self.cancel).finish_non_exhaustive()
    }
}
