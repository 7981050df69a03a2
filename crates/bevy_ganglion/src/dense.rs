//! Putting an accelerator behind the dense queue, and hearing when the CPU has had to take over.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use ganglion_npu::Provider;
use ganglion_plan::DenseRequest;
use ganglion_runtime::DenseStatus;

use crate::{Bytes, Engine, EngineBuilder};

/// What computes the hottest clusters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dense {
    /// The engine's own threads.
    #[default]
    Cpu,
    /// An NPU through ONNX Runtime, or that library's own kernels where there is none. It needs the
    /// cargo feature `onnx`. The logits change slightly, and from run to run.
    Onnx,
}

#[derive(Debug, Default)]
pub(crate) struct DenseSettings {
    /// `None` until the user has chosen.
    pub backend: Option<Dense>,
    /// A plan's, or else the native one.
    pub provider: Option<Provider>,
    pub sessions: Option<Bytes>,
    pub listener: Option<Listener>,
}

impl DenseSettings {
    pub fn request(&self) -> Option<DenseRequest> {
        let mut request = DenseRequest::new(self.provider.unwrap_or(Provider::native()));
        request.sessions = self.sessions;
        (self.backend == Some(Dense::Onnx)).then_some(request)
    }
}

pub(crate) struct Listener(pub Arc<dyn Fn(&str) + Send + Sync>);

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}

/// An engine's lines for the user: those from its load, and an accelerator's warning after that.
#[derive(Debug)]
pub(crate) struct Notices {
    first: Vec<String>,
    with_warning: OnceLock<Vec<String>>,
    status: Arc<DenseStatus>,
}

impl Notices {
    pub fn new(first: Vec<String>, status: Arc<DenseStatus>, listener: Option<Listener>) -> Self {
        listener.into_iter().for_each(|listener| status.listen(move |line| listener.0(line)));
        Self { first, with_warning: OnceLock::new(), status }
    }

    pub fn all(&self) -> &[String] {
        match self.status.warning().filter(|&warning| self.first.iter().all(|it| it != warning)) {
            Some(late) => {
                self.with_warning.get_or_init(|| [&self.first[..], &[late.into()]].concat())
            }
            None => &self.first,
        }
    }
}

impl EngineBuilder {
    /// What computes the hottest clusters. If an accelerator is missing, has no room in the budget or
    /// fails, the CPU takes its work, no token is lost, and one [notice](Engine::notices) says why.
    pub fn dense(mut self, backend: Dense) -> Self {
        self.settings.dense.backend = Some(backend);
        self
    }

    /// The most of the budget that an accelerator takes for its copies of weights and its scratch.
    /// The default is half of what the least budget and its library leave.
    pub fn dense_memory(mut self, sessions: Bytes) -> Self {
        self.settings.dense.sessions = Some(sessions);
        self
    }

    /// Reports a [notice](Engine::notices) that comes after the load, on the engine's thread. It
    /// also reports each wait that the hub asks for, on the thread that waits.
    pub fn on_notice(mut self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.settings.dense.listener = Some(Listener(Arc::new(report)));
        self
    }
}

impl Engine {
    /// How much of the feed-forward work so far an [accelerator](EngineBuilder::dense) has done,
    /// from 0 to 1.
    pub fn accelerated_share(&self) -> f64 {
        self.notices.status.share()
    }
}
