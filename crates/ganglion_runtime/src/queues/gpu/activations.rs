//! Where each of a step's activations is on the GPU.

use std::{collections::HashMap, mem};

use ganglion_gpu::{Sizes, kernels::Sort};
use ganglion_kernels::{InputBlock, PAGE_POSITIONS};
use ganglion_model::Part;
use ganglion_plan::Widths;

use super::Support;
use crate::{compute::BAND_ROWS, weights::Model};

/// Rows that matrices are multiplied by: as floats, and rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Operand {
    pub floats: usize,
    pub rounded: usize,
}

/// Each field is the word that some rows start at.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Activations {
    /// How many rows there is room for.
    pub rows: usize,
    pub sizes: Sizes,
    /// The layers' norms and biases. The final norm counts as a layer after the last.
    pub vectors: HashMap<(usize, Part), usize>,

    pub residual: usize,
    pub rotations: usize,
    pub normed: Operand,
    /// The residual stream through a router's or a shared expert's own norm, and later a sum.
    pub scratch: Operand,
    /// What a mixer or a shared expert gives.
    pub output: usize,
    /// Keys and values, until they have been downloaded. It has as many words as their channel.
    pub journal: usize,

    /// A mixer's. They share their memory with those below.
    pub queries: usize,
    pub gates: usize,
    pub channels: usize,
    pub mixed: Operand,

    /// A feed-forward network's: `[rows][experts]`.
    pub scores: usize,
    /// A word for each route, as is `weights`.
    pub choices: usize,
    pub weights: usize,
    pub tiles: usize,
    /// `[routes][neurons]`, as is `ups`.
    pub neurons: Operand,
    pub ups: usize,
    /// `[routes][hidden]`
    pub expert_outputs: usize,

    /// As many rows of logits as are downloaded at once.
    pub logits: usize,
}

impl Activations {
    pub fn new(model: &Model, support: &[Support], widths: &Widths, rows: usize) -> Self {
        let &Widths { hidden, active, vocab, .. } = widths;
        let mut end = 0;
        let vectors = vectors_of(model).map(|(key, len)| (key, take(&mut end, len))).collect();
        let ffns = model.layers.iter().map(|layer| layer.spec.ffn);
        let neurons =
            ffns.clone().map(|it| it.active() * it.neurons).fold(widths.shared, usize::max);
        let runs = ffns.map(|it| it.active() * runs_in(it.neurons));
        let wide_runs = runs.fold(runs_in(widths.shared.max(widths.mixed)), usize::max);
        let narrow_runs = rows * runs_in(hidden);
        // A step that decodes downloads all its layers' at once, and a page is uploaded whole.
        let cached = support.iter().zip(&model.layers).filter_map(|(it, layer)| it.cache(layer));
        let cached = cached.map(|it| 2 * it.kv_heads * it.head_dim);
        let journal = (BAND_ROWS * cached.clone().sum::<usize>())
            .max(rows.max(PAGE_POSITIONS) * cached.max().unwrap_or(0));
        let recurrent = if model.footprint.state > 0 { widths.channels + widths.mixed } else { 0 };
        let results = (rows * recurrent.max(2 * hidden)).max(vocab);

        let mut this = Self { rows, vectors, journal: take(&mut end, journal), ..Self::default() };
        let lay = |end: &mut usize, widths: &mut [(&mut usize, usize)]| {
            widths.iter_mut().for_each(|(place, width)| **place = take(end, rows * *width));
        };
        lay(
            &mut end,
            &mut [
                (&mut this.residual, hidden),
                (&mut this.rotations, widths.rotations),
                (&mut this.normed.floats, hidden),
                (&mut this.scratch.floats, hidden),
                (&mut this.output, hidden),
            ],
        );
        let (mut mixer_end, mut ffn_end) = (end, end);
        lay(
            &mut mixer_end,
            &mut [
                (&mut this.queries, widths.queries),
                (&mut this.gates, widths.gates.max(widths.mixed)),
                (&mut this.channels, widths.channels),
                (&mut this.mixed.floats, widths.mixed),
            ],
        );
        lay(
            &mut ffn_end,
            &mut [
                (&mut this.scores, widths.experts.max(1)),
                (&mut this.choices, active),
                (&mut this.weights, active),
                (&mut this.tiles, active * Sort::ROUTE_WORDS),
                (&mut this.neurons.floats, neurons),
                (&mut this.ups, neurons),
                (&mut this.expert_outputs, active * hidden),
            ],
        );
        (this.scratch.rounded, this.mixed.rounded, this.neurons.rounded) =
            (narrow_runs, 2 * narrow_runs, 2 * narrow_runs);
        let (words, runs) =
            (mixer_end.max(ffn_end).max(end + results), 2 * narrow_runs + rows * wide_runs);
        Self {
            logits: end,
            sizes: Sizes { words, runs, staging: 0, downloads: [results, journal] },
            ..this
        }
    }

    /// Where one of a `layer`'s vectors is, if it has that.
    pub fn vector(&self, layer: usize, part: Part) -> Option<usize> {
        self.vectors.get(&(layer, part)).copied()
    }
}

/// A row of floats may end in a short run.
fn runs_in(len: usize) -> usize {
    len.div_ceil(InputBlock::LEN)
}

fn take(end: &mut usize, len: usize) -> usize {
    mem::replace(end, *end + len)
}

/// Each of a model's vectors, with its length.
fn vectors_of(model: &Model) -> impl Iterator<Item = ((usize, Part), usize)> {
    let layers = model.layers.iter().enumerate().flat_map(|(index, layer)| {
        let parts = Part::ALL.iter().copied().filter(|&part| part.is_vector() && layer.has(part));
        parts.map(move |part| {
            (
                (index, part),
                layer.tensor(part).map_or(layer.vector(part).len(), |it| it.tensor.rows),
            )
        })
    });
    layers.chain([((model.layers.len(), Part::FinalNorm), model.final_norm.len())])
}
