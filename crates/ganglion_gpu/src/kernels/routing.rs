//! Choosing each row's experts, and gathering the routes to one expert into tiles.
//!
//! A *route* is one row paired with one of its chosen experts. Its index is `row * active + rank`.

use super::{Work, settings};
use crate::{Gpu, shaders::Shader};

/// The rows that a kernel works on: plain rows, or routes (pairs of a row and an expert).
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub(super) count: usize,
    pub(super) experts: usize,
    /// Where [`Gpu::sort`] has put the routes' tiles.
    pub(super) tiles: Option<usize>,
}

/// How many rows a workgroup takes through a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Tiling {
    /// One row, with many threads per output, because memory bandwidth is the limit.
    Narrow,
    /// Many rows, so that each weight is decoded once for all of them.
    Wide,
}

impl Tiling {
    pub fn rows(self) -> usize {
        if self == Self::Wide { 16 } else { 1 }
    }

    /// How many outputs a workgroup has, and how many threads share each.
    pub fn threads(self) -> (usize, usize) {
        if self == Self::Wide { (64, 1) } else { (16, 16) }
    }
}

impl Rows {
    /// Rows that all go through the same matrices.
    pub fn dense(count: usize) -> Self {
        Self { count, experts: 1, tiles: None }
    }

    pub(super) fn tiling(self) -> Tiling {
        if self.count >= 4 * self.experts { Tiling::Wide } else { Tiling::Narrow }
    }

    /// The maximum number of tiles, given that each expert's last tile may be partly filled.
    pub(super) fn most_tiles(self) -> usize {
        (self.count.div_ceil(self.tiling().rows()) + self.experts - 1).min(self.count)
    }
}

settings! {
    /// Chooses each row's experts from a router's products, as [`Routing`](ganglion_model::Routing) says.
    Route {
        /// The offset of the router's logits, which are overwritten.
        scores: usize,
        /// The number of experts.
        experts: usize,
        /// The number of experts chosen per row.
        chosen: usize,
        /// Whether experts are scored with a sigmoid instead of a softmax.
        is_sigmoid: bool,
        /// Whether the chosen experts' weights are normalised to sum to one.
        normalizes: bool,
        /// The offset of a sigmoid router's bias, if any. It affects which experts are chosen, but
        /// not their weights.
        choice_bias: Option<usize>,
        /// The offset of per-expert factors for the routing weights, if any.
        expert_scales: Option<usize>,
        /// The factor for the routing weights if there are no `expert_scales`.
        scale: f32,
        /// The output offset for each route's expert index.
        choices: usize,
        /// The output offset for each route's weight.
        weights: usize,
    }
}

settings! {
    /// Gathers the routes by expert.
    Sort {
        /// The offset of the routes' expert indices. `u32::MAX` marks a route to skip.
        choices: usize,
        /// How many experts there are, up to [`Self::MAX_EXPERTS`].
        experts: usize,
    }
}

impl Sort {
    /// `MAX_EXPERTS` in sort.wgsl.
    pub const MAX_EXPERTS: usize = 1024;
    /// The maximum number of words per route that [`Gpu::sort`] writes.
    pub const ROUTE_WORDS: usize = 4;
}

impl Gpu {
    /// Chooses the experts for this many `rows`.
    pub fn route(&mut self, rows: usize, route: Route) {
        let work = Work {
            macs: 16 * rows * route.experts.pow(2),
            ..Work::over(rows * route.experts, rows)
        };
        self.dispatch((Shader::Route, None), (Rows::dense(rows), route), [], work);
    }

    /// Groups this many `routes` by expert, writing the result at offset `tiles`. Pass the returned
    /// value to the kernels that compute the experts.
    pub fn sort(&mut self, routes: usize, sort: Sort, tiles: usize) -> Rows {
        let rows = Rows { count: routes, experts: sort.experts, tiles: Some(tiles) };
        self.dispatch(
            (Shader::Sort, None),
            (rows, sort),
            [rows.most_tiles() as u32],
            Work::over(routes, 1),
        );
        rows
    }
}
