//! Finding out how often each neuron of a sparse model is needed, and sorting its pack by that.
//!
//! A text is scored by a [`Trial`]. Its settings are fixed, so the pack depends on the model and the
//! text alone.

use std::{
    mem,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use ganglion_model::{Architecture, Pack};

use super::trial::Trial;
use crate::{
    Bytes, Cancel, ConversionStage, EngineBuilder, Error, ErrorKind, Observation, Observer,
    Progress, Result, Tokenizer,
    engine::builder::{Calibration, progress::Callbacks, source::LocatedModel},
};

const DEFAULT_TEXT: &str = include_str!("calibration.txt");

/// How much of the default text is used, however finely a tokenizer cuts it.
const DEFAULT_TOKENS: usize = 2048;

/// The tokens that are scored together. It is half the minimum default context, which leaves room for
/// the counts in a budget that can only just run the model.
const CONTEXT: usize = 256;

/// A tokenizer takes many times the size of its input, so it gets this much at a time.
const PIECE_BYTES: usize = 8 << 10;

impl EngineBuilder {
    /// Sets the text that a sparse model is profiled with, in place of the built-in mix of prose,
    /// dialogue and code.
    ///
    /// The neurons that such text needs most are stored and cached together. This changes the speed,
    /// never the output.
    ///
    /// It applies when a model is converted or a pack is written, even from a pack that already has a profile.
    pub fn calibration(self, text: impl Into<String>) -> Self {
        Self { calibration: Calibration::Text(text.into()), ..self }
    }

    /// Skips profiling when a sparse model is converted, which leaves its neurons in their original order.
    pub fn without_calibration(self) -> Self {
        Self { calibration: Calibration::Off, ..self }
    }
}

/// A profiling run that is known to fit its budget.
pub(crate) struct Profiler {
    /// What the tokenizer starts every text with.
    start: Vec<u32>,
    tokens: Vec<u32>,
    text_bytes: u64,
    trial: Trial,
    budget: Bytes,
}

impl Profiler {
    /// Plans the run from metadata. There is none if calibration is off, or the model is not sparse.
    pub fn new(
        model: &LocatedModel,
        tokenizer: &Tokenizer,
        budget: Bytes,
        user: &EngineBuilder,
    ) -> Result<Option<Self>> {
        let manifest = model.manifest()?;
        let architecture = &manifest.architecture;
        let refuse = |message| Err(Error::invalid(message).about(model.name()));
        let (text, most) = match (&user.calibration, architecture.is_sparse()) {
            (Calibration::BuiltIn, true) => (DEFAULT_TEXT, DEFAULT_TOKENS),
            (Calibration::Text(text), true) => (&**text, usize::MAX),
            (Calibration::Text(_), false) => {
                return refuse("it is not a sparse model, so leave the calibration text out");
            }
            (Calibration::Off, _) | (Calibration::BuiltIn, false) => return Ok(None),
        };
        let context = CONTEXT.min(architecture.context);
        let mut start = tokenizer.encode("")?;
        let mut tokens = encode(tokenizer, text, &start)?;
        start.truncate(context - 1);
        tokens.truncate(most);
        if tokens.is_empty() {
            return refuse(
                "the calibration text is empty: give a text that resembles your prompts",
            );
        }

        let counts = neurons(architecture).sum::<usize>() * size_of::<f32>();
        let own = counts + text.len() + tokens.capacity() * size_of::<u32>();
        let trial = Trial::new(model, &manifest, tokenizer, Trial::builder(user, context, own))?;
        let least = trial.least_memory();
        if budget < least {
            let message = format!(
                "a memory budget of {budget} is too small: profiling this model's neurons needs at \
                 least {least}. Raise it, or convert without calibration"
            );
            return Err(Error::new(ErrorKind::BudgetTooSmall { least }, message));
        }
        Ok(Some(Self { start, tokens, text_bytes: text.len() as u64, trial, budget }))
    }

    /// Writes `pack` to `path`, which may be its own, with its neurons in order of need. Progress
    /// goes by the name of `model`.
    pub fn run(
        self,
        model: &str,
        pack: &Pack,
        path: &Path,
        callbacks: &mut Callbacks,
    ) -> Result<Pack> {
        let threads = self.trial.builder.threads;
        let rates = self.rates(model, pack, callbacks)?;
        let stage = Progress::start(model, ConversionStage::Reordering);
        callbacks.write_pack(stage, threads, |how| pack.reorder(&rates, path, how))
    }

    /// For each layer, the share of the tokens that need each neuron of each expert.
    fn rates(self, model: &str, pack: &Pack, callbacks: &mut Callbacks) -> Result<Vec<Vec<f32>>> {
        let Self { start, tokens, text_bytes, mut trial, budget } = self;
        let tally = Arc::new(Tally::new(&pack.manifest().architecture, callbacks.cancel.clone()));
        let counter = Arc::clone(&tally);
        trial.builder.config.observer = Some(Observer::new(move |seen| counter.count(seen)));
        let stage = Progress::start(model, ConversionStage::Profiling);

        callbacks.report(stage, 0, text_bytes);
        let mut engine =
            trial.start(LocatedModel::Pack(pack.try_clone().map_err(Error::model)?), budget)?;
        let (mut done, mut rows) = (0, 0);
        for chunk in tokens.chunks(engine.context() - start.len()) {
            let mut scores = engine.score(&[&start, chunk].concat(), 0)?;
            *lock(&tally.request) = scores.canceller();
            let outcome = scores.try_for_each(|logits| logits.map(drop));
            callbacks.check_cancelled()?;
            outcome?;
            (done, rows) = (done + chunk.len(), rows + start.len() + chunk.len());
            callbacks.report(stage, done as u64 * text_bytes / tokens.len() as u64, text_bytes);
        }

        let mut rates = mem::take(&mut *lock(&tally.counts));
        rates.iter_mut().flatten().for_each(|count| *count = (*count / rows as f32).min(1.0));
        Ok(rates)
    }
}

/// The tokens of `text`, without the `start` that the tokenizer gives each piece.
fn encode(tokenizer: &Tokenizer, mut text: &str, start: &[u32]) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    while !text.is_empty() {
        let piece;
        (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
        let encoded = tokenizer.encode(piece)?;
        tokens.extend(encoded.strip_prefix(start).unwrap_or(&encoded));
    }
    Ok(tokens)
}

/// The number in each layer, over all its experts.
fn neurons(model: &Architecture) -> impl Iterator<Item = usize> {
    model.layers.iter().map(|layer| layer.ffn.experts() * layer.ffn.neurons)
}

/// What the engine's observer shares with the thread that waits for it.
struct Tally {
    model: Architecture,
    /// Floats, so that they can become rates in place.
    counts: Mutex<Vec<Vec<f32>>>,
    cancel: Cancel,
    /// Ends the scoring in progress. Its reader is blocked for a whole step, so it is the observer that
    /// passes `cancel` on.
    request: Mutex<Option<Cancel>>,
}

impl Tally {
    fn new(model: &Architecture, cancel: Cancel) -> Self {
        let counts = Mutex::new(neurons(model).map(|len| vec![0.0; len]).collect());
        Self { model: model.clone(), counts, cancel, request: Mutex::default() }
    }

    fn count(&self, seen: Observation) {
        if self.cancel.is_cancelled() {
            lock(&self.request).iter().for_each(Cancel::cancel);
        }
        let ffn = self.model.layers[seen.layer].ffn;
        // A neuron that the model's own predictor picks is read, whether or not it then fires.
        let has_own = ffn.predictor.is_some_and(|predictor| !predictor.trained);
        let needed = if has_own { seen.predicted } else { seen.fired };
        let counts =
            &mut lock(&self.counts)[seen.layer][seen.expert * ffn.neurons..][..ffn.neurons];
        for (neuron, count) in counts.iter_mut().enumerate() {
            *count += f32::from(needed[neuron / 64] >> (neuron % 64) & 1 == 1);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
