//! Choosing each row's experts, and gathering the routes to one expert into tiles.
//!
//! A route is a row on its way through one expert. Its number is `row * active + rank`.

use super::{Work, settings};
use crate::{Gpu, shaders::Shader};

/// The rows that a kernel works on, or the routes.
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
    /// One, with many threads to an output, since the weights' bandwidth is the limit.
    Narrow,
    /// Many, for which each weight is decoded once.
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

    /// The most tiles that they can make: each expert's last may be short.
    pub(super) fn most_tiles(self) -> usize {
        (self.count.div_ceil(self.tiling().rows()) + self.experts - 1).min(self.count)
    }
}

settings! {
    /// Chooses each row's experts from a router's products, as [`Routing`](ganglion_model::Routing) says.
    Route {
        /// The products, which are overwritten.
        scores: usize,
        /// How many a row has.
        experts: usize,
        /// How many are chosen.
        chosen: usize,
        /// Whether each is scored by a sigmoid, and not by a softmax.
        is_sigmoid: bool,
        /// Whether the chosen ones' weights are scaled to a sum of one.
        normalizes: bool,
        /// What sways a sigmoid router's choice, and not its weights.
        choice_bias: Option<usize>,
        /// A factor for each expert's weight.
        expert_scales: Option<usize>,
        /// The factor without those.
        scale: f32,
        /// Where each route's expert goes.
        choices: usize,
        /// Where its weight goes.
        weights: usize,
    }
}

settings! {
    /// Gathers the routes by expert.
    Sort {
        /// Each route's expert, or `u32::MAX` if it is not taken.
        choices: usize,
        /// How many experts there are, up to [`Self::MOST_EXPERTS`].
        experts: usize,
    }
}

impl Sort {
    /// `MOST_EXPERTS` in sort.wgsl.
    pub const MOST_EXPERTS: usize = 1024;
    /// The most words that the tiles take for each route.
    pub const ROUTE_WORDS: usize = 4;
}

impl Gpu {
    /// Routes some `rows`.
    pub fn route(&mut self, rows: usize, route: Route) {
        let work = Work {
            macs: 16 * rows * route.experts.pow(2),
            ..Work::over(rows * route.experts, rows)
        };
        self.dispatch((Shader::Route, None), (Rows::dense(rows), route), [], work);
    }

    /// Sorts this many `routes` into `tiles`, for the kernels that take them through experts.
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
