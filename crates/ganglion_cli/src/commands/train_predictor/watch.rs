//! Shares per-layer state with an engine's observer during a run, and takes it back afterwards.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bevy_ganglion::{Engine, Logits, Observation, Observer};

use super::job::Job;
use crate::{failure::Result, output::note};

/// Progress through a text is printed in this many steps.
const PARTS: usize = 10;

/// What is kept for each layer while a text is run.
pub trait Watcher: Send + 'static {
    /// A layer's tokens come in order.
    fn see(&mut self, seen: Observation) -> ganglion_train::Result<()>;
}

pub struct Watch<W>(Arc<Mutex<Lent<W>>>);

struct Lent<W> {
    layers: Vec<W>,
    /// The first failure, and its layer.
    failure: Option<(usize, ganglion_train::Error)>,
}

impl<W: Watcher> Watch<W> {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Lent { layers: Vec::new(), failure: None })))
    }

    pub fn observer(&self) -> Observer {
        let this = Self(self.0.clone());
        Observer::new(move |seen| {
            let Lent { layers, failure } = &mut *this.lock();
            if let (Some(layer), None) = (layers.get_mut(seen.layer), &failure) {
                *failure = layer.see(seen).err().map(|error| (seen.layer, error));
            }
        })
    }

    /// Runs `tokens`, a chunk at a time, through the `engine` that has this watch's observer.
    pub fn run(
        &self,
        engine: &mut Engine,
        job: &Job,
        tokens: &[u32],
        layers: Vec<W>,
        mut take: impl FnMut(Logits) -> Result,
    ) -> Result<Vec<W>> {
        self.lock().layers = layers;
        let chunks = tokens.len().div_ceil(job.chunk);
        for (done, chunk) in (1..).zip(tokens.chunks(job.chunk)) {
            engine.score(chunk, 0)?.try_for_each(|logits| take(logits?))?;
            if let Some((layer, error)) = self.lock().failure.take() {
                return Err(job.layer_failed(layer, error));
            }
            if chunks >= PARTS && done * PARTS % chunks < PARTS {
                note(format_args!("  {}%", 100 * done / chunks));
            }
        }
        Ok(std::mem::take(&mut self.lock().layers))
    }

    fn lock(&self) -> MutexGuard<'_, Lent<W>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
