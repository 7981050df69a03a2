//! What happens to a row between matrix products: norms, activations, rotations and sums.

use ganglion_model::Activation;

use super::{
    Piece, Rows, Settings, THREADS, Word, Work,
    product::{list_pieces, longest},
    settings,
};
use crate::{Gpu, shaders::Shader};

settings! {
    /// Scales each row to a root mean square of one.
    Normalize {
        /// The rows.
        input: usize,
        /// The length of one.
        len: usize,
        /// What is added to the mean square.
        epsilon: f32,
        /// A factor for each value.
        weights: Option<usize>,
        /// Where the results go, which may be the input.
        output: usize,
        /// Where they also go, rounded.
        rounded: Option<usize>,
    }
}

/// What [`Activate`] makes of a value and its partner. The numbers are those of activate.wgsl.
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

    /// Whether it can be computed. The activations of sparse models cannot.
    pub fn has_shader(self) -> bool {
        self.encode().is_some()
    }
}

/// Replaces each value by a function of it, and rounds the rows for a product.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activate {
    /// The function, which must have a shader.
    pub function: Function,
    /// The rows.
    pub values: usize,
    /// Their partners.
    pub partners: usize,
    /// The length of a row.
    pub len: usize,
    /// Where the rounded rows go.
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
        /// The rows.
        values: usize,
        /// How many heads one has.
        heads: usize,
        /// The length of a head.
        head_dim: usize,
        /// How many pairs of it are turned.
        pairs: usize,
        /// The first row's cosines, and then its sines.
        rotations: usize,
        /// The distance to the next row's.
        stride: usize,
    }
}

settings! {
    /// `sums = keep * sums + scale * terms`, where a row's terms may be a weighted sum over its routes.
    Add {
        /// The rows that are added to.
        sums: usize,
        /// Their length.
        len: usize,
        /// If it is zero, the sums are not read.
        keep: f32,
        /// A row for each route.
        terms: usize,
        /// How many routes a row has.
        routes: usize,
        /// A factor for each route. The terms of one that is zero are not read.
        weights: Option<usize>,
        /// A factor for all.
        scale: f32,
    }
}

impl Add {
    /// Adds rows of `terms` that are `len` long, as they are.
    pub fn of(terms: usize, len: usize) -> Self {
        Self { sums: 0, len, keep: 1.0, terms, routes: 1, weights: None, scale: 1.0 }
    }
}

settings! {
    /// Finds the sigmoid of each row's product with a vector.
    Weigh {
        /// The rows.
        input: usize,
        /// The vector.
        vector: usize,
        /// The length of each.
        len: usize,
        /// Where the results go.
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

    /// Normalises the `picked` rows, into as many neighbouring ones.
    pub fn normalize_picked(&mut self, picked: &[u32], norm: Normalize) {
        let (rows, list) = (picked.len(), picked.iter().copied());
        self.dispatch(
            (Shader::Normalize, None),
            (Rows::dense(rows), norm),
            list,
            Work::over(rows * norm.len, rows),
        );
    }

    /// Activates whole rows.
    pub fn activate(&mut self, rows: usize, activate: Activate) {
        let whole = Piece { at: 0, first: 0, len: activate.len };
        self.activate_pieces(Rows::dense(rows), &[whole], activate);
    }

    /// Activates the neurons of some `pieces`.
    pub fn activate_pieces(&mut self, rows: Rows, pieces: &[Piece], activate: Activate) {
        /// The size of a workgroup in activate.wgsl.
        const RUNS: usize = 64;

        let strips = (rows.tiling().rows() * longest(pieces).div_ceil(32)).div_ceil(RUNS);
        let (list, groups) = list_pieces(rows, pieces, strips, false);
        let floats =
            pieces.iter().map(|piece| piece.len).sum::<usize>() * rows.count / rows.experts;
        self.dispatch((Shader::Activate, None), (rows, activate), list, Work::over(floats, groups));
    }

    /// Rotates the heads of some `rows`.
    pub fn rotate(&mut self, rows: usize, rotate: Rotate) {
        let pairs = rows * rotate.heads * rotate.pairs;
        self.dispatch(
            (Shader::Rotate, None),
            (Rows::dense(rows), rotate),
            [],
            Work::over(2 * pairs, pairs.div_ceil(THREADS)),
        );
    }

    /// Adds to some `rows`.
    pub fn add(&mut self, rows: usize, add: Add) {
        let work =
            Work::over(rows * add.len * add.routes.max(1), (rows * add.len).div_ceil(THREADS));
        self.dispatch((Shader::Add, None), (Rows::dense(rows), add), [], work);
    }

    /// Weighs some `rows`.
    pub fn weigh(&mut self, rows: usize, weigh: Weigh) {
        self.dispatch(
            (Shader::Weigh, None),
            (Rows::dense(rows), weigh),
            [],
            Work::over(rows * weigh.len, rows),
        );
    }
}
