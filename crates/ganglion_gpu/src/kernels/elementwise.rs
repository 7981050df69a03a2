//! Element-wise kernels: norms, activations, rotary embeddings and sums.

use ganglion_model::Activation;

use super::{
    Piece, Rows, Settings, THREADS, Word, Work,
    product::{list_pieces, longest},
    settings,
};
use crate::{Gpu, shaders::Shader};

settings! {
    /// RMS normalisation of each row.
    Normalize {
        /// The offset of the input rows.
        input: usize,
        /// The length of a row.
        len: usize,
        /// The constant added to the mean square.
        epsilon: f32,
        /// The offset of the norm's weights, if it has any.
        weights: Option<usize>,
        /// The offset of the output, which may equal `input`.
        output: usize,
        /// The offset for an 8-bit copy of the output, if one is wanted.
        rounded: Option<usize>,
    }
}

/// The function that [`Activate`] applies to a value and its partner, such as a gate and an up
/// projection.
#[derive(Clone, Copy, Debug, Default)]
pub enum Function {
    /// The value itself.
    #[default]
    Identity,
    /// The value times the sigmoid of its partner.
    Gate,
    /// A neuron's value, from its gate product and its up product.
    Neuron(Activation),
}

impl Function {
    /// Its number and its parameters, if it has a shader.
    fn encode(self) -> Option<(u32, [f32; 2])> {
        Some(match self {
            Self::Identity => (0, [0.0; 2]),
            Self::Gate => (1, [0.0; 2]),
            Self::Neuron(Activation::Silu) => (2, [0.0; 2]),
            Self::Neuron(Activation::Gelu) => (3, [0.0; 2]),
            Self::Neuron(Activation::Reglu) => (4, [0.0; 2]),
            Self::Neuron(Activation::SquaredRelu) => (5, [0.0; 2]),
            Self::Neuron(Activation::ClampedSilu { slope, limit }) => (6, [slope, limit]),
            Self::Neuron(_) => return None,
        })
    }

    /// Whether a shader implements this function. None does for the activations of sparse models.
    pub fn has_shader(self) -> bool {
        self.encode().is_some()
    }
}

/// Applies a function to each value in place, and writes an 8-bit copy for the next matrix product.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activate {
    /// The function, which must have a shader.
    pub function: Function,
    /// The offset of the input rows.
    pub values: usize,
    /// The offset of the function's second operands.
    pub partners: usize,
    /// The length of a row.
    pub len: usize,
    /// The offset of the 8-bit output.
    pub rounded: usize,
}

impl Settings for Activate {
    const FIELDS: &[(&str, &str)] = &[
        ("kind", "u32"),
        ("slope", "f32"),
        ("limit", "f32"),
        ("values", "u32"),
        ("partners", "u32"),
        ("len", "u32"),
        ("rounded", "u32"),
    ];

    fn write(self, words: &mut Vec<u32>) {
        let (kind, parameters) = self.function.encode().expect("the function has a shader");
        words.push(kind);
        words.extend(parameters.map(Word::word));
        words.extend([self.values, self.partners, self.len, self.rounded].map(Word::word));
    }
}

settings! {
    /// Applies a rotary embedding to each head of each row.
    Rotate {
        /// The offset of the input rows.
        values: usize,
        /// The number of heads per row.
        heads: usize,
        /// The length of a head.
        head_dim: usize,
        /// The number of pairs of dimensions that are rotated in each head.
        pairs: usize,
        /// The offset of the first row's cosines, which are followed by its sines.
        rotations: usize,
        /// The distance from one row's cosines to the next row's.
        stride: usize,
    }
}

settings! {
    /// `sums = keep * sums + scale * terms`, where a row's terms may be a weighted sum over its routes.
    Add {
        /// The offset of the rows that are added to.
        sums: usize,
        /// The length of a row.
        len: usize,
        /// The factor for the existing sums. If it is zero, they are not read.
        keep: f32,
        /// The offset of the terms, with one row per route.
        terms: usize,
        /// How many routes a row has.
        routes: usize,
        /// The offset of the routes' weights, if any. A route whose weight is zero is not read.
        weights: Option<usize>,
        /// The factor for all terms.
        scale: f32,
    }
}

impl Add {
    /// Settings for a plain addition of the rows at `terms`, each `len` long, to those at offset 0.
    pub fn of(terms: usize, len: usize) -> Self {
        Self { sums: 0, len, keep: 1.0, terms, routes: 1, weights: None, scale: 1.0 }
    }
}

settings! {
    /// Computes the sigmoid of each row's dot product with a vector.
    Weigh {
        /// The offset of the input rows.
        input: usize,
        /// The offset of the vector.
        vector: usize,
        /// The length of a row, and of the vector.
        len: usize,
        /// The offset of the output.
        output: usize,
    }
}

impl Gpu {
    /// Normalises the first `rows` rows.
    pub fn normalize(&mut self, rows: usize, norm: Normalize) {
        self.dispatch(
            (Shader::Normalize, None),
            (Rows::dense(rows), norm),
            [u32::MAX],
            Work::over(rows * norm.len, rows),
        );
    }

    /// Normalises the rows with the `picked` indices, and writes the results contiguously.
    pub fn normalize_picked(&mut self, picked: &[u32], norm: Normalize) {
        let (rows, list) = (picked.len(), picked.iter().copied());
        self.dispatch(
            (Shader::Normalize, None),
            (Rows::dense(rows), norm),
            list,
            Work::over(rows * norm.len, rows),
        );
    }

    /// Applies an activation to whole rows.
    pub fn activate(&mut self, rows: usize, activate: Activate) {
        let whole = Piece { at: 0, first: 0, len: activate.len };
        self.activate_pieces(Rows::dense(rows), &[whole], activate);
    }

    /// Applies an activation to the neurons in `pieces`.
    pub fn activate_pieces(&mut self, rows: Rows, pieces: &[Piece], activate: Activate) {
        /// The size of a workgroup in activate.wgsl.
        const RUNS: usize = 64;

        let strips = (rows.tiling().rows() * longest(pieces).div_ceil(32)).div_ceil(RUNS);
        let (list, groups) = list_pieces(rows, pieces, strips, false);
        let floats =
            pieces.iter().map(|piece| piece.len).sum::<usize>() * rows.count / rows.experts;
        self.dispatch((Shader::Activate, None), (rows, activate), list, Work::over(floats, groups));
    }

    /// Applies a rotary embedding to this many `rows`.
    pub fn rotate(&mut self, rows: usize, rotate: Rotate) {
        let pairs = rows * rotate.heads * rotate.pairs;
        self.dispatch(
            (Shader::Rotate, None),
            (Rows::dense(rows), rotate),
            [],
            Work::over(2 * pairs, pairs.div_ceil(THREADS)),
        );
    }

    /// Runs [`Add`] on this many `rows`.
    pub fn add(&mut self, rows: usize, add: Add) {
        let work =
            Work::over(rows * add.len * add.routes.max(1), (rows * add.len).div_ceil(THREADS));
        self.dispatch((Shader::Add, None), (Rows::dense(rows), add), [], work);
    }

    /// Runs [`Weigh`] on this many `rows`.
    pub fn weigh(&mut self, rows: usize, weigh: Weigh) {
        self.dispatch(
            (Shader::Weigh, None),
            (Rows::dense(rows), weigh),
            [],
            Work::over(rows * weigh.len, rows),
        );
    }
}
