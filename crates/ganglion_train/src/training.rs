//! The steps of training: whiten, initialize from a discriminant, run gradient descent, and choose the
//! threshold.

use std::ops::Range;

use fastrand::Rng;

use crate::{
    Error, Predictor, Result, Samples, Scores, Shape,
    adam::Adam,
    matrix::{THREAD_BYTES, Threads},
    network::{Activations, Network},
    samples::{BATCH, Batch, RUN},
    start,
    whitening::Whitening,
};

/// The minimum number of samples that [`train`] accepts.
pub const MIN_SAMPLES: usize = 1024;
/// One part in this many is held out to choose the threshold. It is the end of the text, because tokens
/// sampled from the middle would share topics with the training set and overstate the recall.
const VALIDATION_PARTS: usize = 10;
/// The share of the steps over which the learning rates rise. They then fall to zero.
const WARM_UP: f32 = 0.03;

/// Settings for [`train`].
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The number of hidden units.
    pub rank: usize,
    /// The target recall: the share of firing neurons to predict, above 0 and at most 1.
    pub recall: f64,
    /// The number of passes over the samples.
    pub epochs: usize,
    /// The same seed gives the same weights, on CPUs with the same vector instructions.
    pub seed: u64,
    /// How many threads compute. It does not change the weights.
    pub threads: usize,
}

impl Options {
    /// The defaults for `rank` hidden units: a recall of 0.95, six epochs, seed 0 and one thread.
    pub fn new(rank: usize) -> Self {
        Self { rank, recall: 0.95, epochs: 6, seed: 0, threads: 1 }
    }
}

/// The maximum bytes of memory that [`train`] uses, in addition to [`Shape::held_bytes`] for the samples.
pub fn memory_needed(shape: Shape, samples: usize, options: &Options) -> u64 {
    let [inputs, neurons, rank] = [shape.inputs, shape.neurons, options.rank].map(|n| n as u64);
    let network = rank * (inputs + 1) + neurons * (rank + 1);
    let (start, descent) = (network + neurons * (inputs + 2), 4 * network);
    let whitening = inputs * (inputs + 2);
    let batch = 2 * BATCH as u64 * (inputs + rank + neurons);
    let floats = whitening + batch + start.max(descent);
    let order = samples / RUN * size_of::<usize>();
    4 * floats + (order + Scores::BYTES + options.threads * THREAD_BYTES) as u64
}

/// Trains a predictor. It calls `keep_going` before each batch, and returns [`Error::Cancelled`] if that
/// is false.
///
/// # Panics
///
/// If the rank is 0.
pub fn train(
    samples: &mut Samples,
    options: &Options,
    keep_going: impl Fn() -> bool,
) -> Result<Predictor> {
    assert!(options.rank > 0);
    if samples.count() < MIN_SAMPLES {
        return Err(Error::TooFewSamples(samples.count()));
    }
    let (threads, mut random) = (Threads(options.threads), Rng::with_seed(options.seed));
    let runs = samples.runs().len();
    let validation = runs - runs / VALIDATION_PARTS..runs;
    let mut lessons = TrainingSet { samples, runs: 0..validation.start, keep_going: &keep_going };

    let whitening = Whitening::fit(&mut lessons, threads)?;
    let mut network =
        start::discriminant(&mut lessons, &whitening, options.rank, &mut random, threads)?;
    descend(&mut network, &mut lessons, &whitening, options, &mut random)?;
    let mut predictor = network.into_predictor(&whitening, threads);

    let scores = predictor.scores_of(validation, samples, threads)?;
    let threshold = scores.threshold_for(options.recall);
    predictor.second_bias.iter_mut().for_each(|bias| *bias -= threshold);
    Ok(predictor)
}

fn descend(
    network: &mut Network,
    lessons: &mut TrainingSet,
    whitening: &Whitening,
    options: &Options,
    random: &mut Rng,
) -> Result<()> {
    let (shape, threads) = (lessons.shape(), Threads(options.threads));
    let mut adam = Adam::new(shape, options.rank);
    let mut signals = Activations::new(shape, options.rank);
    let (mut step, steps) = (0, options.epochs * lessons.count().div_ceil(BATCH));
    let mut order: Vec<_> = lessons.runs.clone().collect();
    for _ in 0..options.epochs {
        random.shuffle(&mut order);
        lessons.visit(order.iter().copied(), |batch| {
            whitening.apply(&mut batch.inputs, &mut signals.whitened, threads);
            network.backward(&mut signals, &batch.fired, &mut adam.gradient, threads);
            let done = (step as f32 + 0.5) / steps as f32;
            adam.step(network, (done / WARM_UP).min(1.0 - done));
            step += 1;
        })?;
    }
    Ok(())
}

/// The training set: the samples without the validation part.
pub struct TrainingSet<'a> {
    samples: &'a mut Samples,
    /// The runs of samples to train on, all of which are full.
    runs: Range<usize>,
    keep_going: &'a dyn Fn() -> bool,
}

impl TrainingSet<'_> {
    pub fn shape(&self) -> Shape {
        self.samples.shape()
    }

    pub fn count(&self) -> usize {
        self.runs.len() * RUN
    }

    pub fn in_order(&mut self, learn: impl FnMut(&mut Batch)) -> Result<()> {
        self.visit(self.runs.clone(), learn)
    }

    fn visit(
        &mut self,
        runs: impl Iterator<Item = usize>,
        mut learn: impl FnMut(&mut Batch),
    ) -> Result<()> {
        self.samples.for_each_batch(runs, |batch| {
            (self.keep_going)().then(|| learn(batch)).ok_or(Error::Cancelled)
        })
    }
}
