//! Knobs for benchmarks and tests. None changes a result on the CPU, and none is promised to stay.

use ganglion_flash::Backend;
use ganglion_kernels::Kernels;
use ganglion_runtime::Config;

use crate::{Error, ErrorKind, Result};

/// Departures from the fastest settings.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    /// An instruction set, such as `avx2` or `scalar`.
    pub kernels: Option<String>,
    /// `uring`, `threads`, or `buffered` for threads that read through the page cache.
    pub io: Option<String>,
    /// The most tokens in one step.
    pub max_rows: Option<usize>,
    /// Fixes an accelerator's share of the work that it could take, from 0 to 1.
    pub dense_share: Option<f32>,
}

impl Tuning {
    /// The name of the instruction set that will be used.
    ///
    /// # Errors
    ///
    /// If this CPU lacks the one that was asked for.
    pub fn kernels_name(&self) -> Result<&'static str> {
        self.kernels().map(Kernels::name)
    }

    fn kernels(&self) -> Result<Kernels> {
        let available: Vec<_> = Kernels::available().map(|set| (set.name(), set)).collect();
        Ok(choose("instruction set", &self.kernels, &available)?.unwrap_or_else(Kernels::detect))
    }

    pub(crate) fn apply(&self, config: &mut Config) -> Result<()> {
        let backends = [
            ("uring", (Backend::IoUring, true)),
            ("threads", (Backend::Threads, true)),
            ("buffered", (Backend::Threads, false)),
        ];
        if let Some(io) = choose("I/O back end", &self.io, &backends)? {
            (config.flash.backend, config.flash.direct) = io;
        }
        config.dense.share = self.dense_share;
        config.kernels = self.kernels()?;
        config.max_rows = self.max_rows.unwrap_or(config.max_rows);
        Ok(())
    }
}

fn choose<T: Clone>(what: &str, name: &Option<String>, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(name) = name else { return Ok(None) };
    let found = choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1.clone());
    found.map(Some).ok_or_else(|| {
        let names = choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", ");
        let message = format!("there is no {what} called {name} here: choose from {names}");
        Error::new(ErrorKind::InvalidInput, message)
    })
}
