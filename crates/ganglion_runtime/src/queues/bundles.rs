//! Computing a sparse layer's bundles: either all of a cluster, or only the neurons that each row needs.

use std::ops::Range;

use ganglion_kernels::{RowInput, RowSum};
use ganglion_model::{Activation, Bundle, BundleRow, Cluster};
use ganglion_trace::span;

use super::{FeedForward, Work, feed_forward::Style};
use crate::{
    compute::{TILE_ROWS, Workspace, even_parts},
    error::Error,
    step::Mask,
    weights::neurons::Located,
};

/// How many bundles a kernel is given at a time. It prefetches from one to the next.
const RUN: usize = 64;
/// How many rows share a sparse tile, and so find its bundles in the CPU's cache.
const SPARSE_ROWS: usize = 8;
/// The share of a cluster that a batch must need for dense computation to beat sparse. The gain comes from
/// unpacking a weight once for several rows, so a single row must need the whole cluster.
const DENSE_SHARE: f32 = 0.6;

/// Takes the routed rows through a layer's bundles.
pub(crate) struct Bundles<'a> {
    ffn: &'a FeedForward<'a>,
    pub bundle: Bundle,
    activation: Activation,
}

impl FeedForward<'_> {
    /// `None` for a layer of panels.
    pub(crate) fn bundles(&self) -> Option<Bundles<'_>> {
        Some(Bundles {
            ffn: self,
            bundle: self.layer.bundle?,
            activation: self.layer.spec.ffn.activation,
        })
    }
}

impl Bundles<'_> {
    /// Computes whole `clusters`. `list` is scratch.
    pub(super) fn compute_clusters(
        &self,
        clusters: &[Work],
        style: Style,
        list: &mut Vec<Located>,
    ) {
        let &FeedForward { routes, masks, compute, layer, .. } = self.ffn;
        let is_dense = |cluster: &Cluster| {
            let routes = routes.of(cluster.expert);
            let pairs = masks.pairs(routes.clone(), cluster.neuron_range());
            pairs as f32
                >= (DENSE_SHARE * (routes.len() as f32 - 1.0) + 1.0) * cluster.neurons as f32
        };
        // Without a predictor every neuron is needed, but most gates are zero, and their up and down rows can
        // be skipped.
        let is_dense = |work: &&Work| {
            style == Style::Dense && layer.predictor.is_some() && is_dense(&work.shape)
        };
        let tiles = clusters.iter().filter(is_dense).flat_map(|work| {
            even_parts(routes.of(work.shape.expert)).map(move |routes| (work, routes))
        });
        compute.pool.for_each(tiles, |(work, routes)| self.dense_tile(work, routes));

        list.clear();
        for (place, work) in clusters.iter().enumerate().filter(|(_, work)| !is_dense(work)) {
            let (expert, place) = (work.shape.expert as u32, place as u32);
            let wanted = masks.wanted(work.shape.expert, work.shape.neuron_range());
            list.extend(wanted.map(|neuron| Located { expert, neuron: neuron as u32, place }));
        }
        self.compute_neurons(list, |Located { neuron, place, .. }| {
            let Work { weights, shape, .. } = &clusters[place as usize];
            &weights[(neuron as usize - shape.first_neuron) * self.bundle.bytes()..]
        });
    }

    /// Computes each of the neurons in `list` for the rows that need it, on all the threads.
    pub(crate) fn compute_neurons<'a>(
        &self,
        list: &[Located],
        bundle_of: impl Fn(Located) -> &'a [u8] + Sync,
    ) {
        let (all, pool) = (self.ffn.routes, &self.ffn.compute.pool);
        let tiles = list.chunk_by(|a, b| a.expert == b.expert).flat_map(|mut rest| {
            let routes = all.of(rest[0].expert as usize);
            // Each row pays for each tile with a pass over its sums. For one row, tiles shrink
            // towards the end, so that the threads finish together.
            let strips = std::iter::from_fn(move || {
                let len = match routes.len() {
                    0..=SPARSE_ROWS => (rest.len() / pool.tile_divisor()).max(RUN / 2),
                    _ => 16 * RUN,
                };
                rest.split_off(..len.min(rest.len())).filter(|strip| !strip.is_empty())
            });
            strips.flat_map(|strip| {
                let Range { start, end } = all.of(strip[0].expert as usize);
                let firsts = (start..end).step_by(SPARSE_ROWS);
                firsts.map(move |first| (strip, first..end.min(first + SPARSE_ROWS)))
            })
        });
        pool.for_each(tiles, |(strip, routes)| self.sparse_tile(strip, routes, &bundle_of));
    }

    /// Whether the neuron's gate is nonzero for any row that needs it. `bundle` only has to hold the gate row.
    pub fn is_open(&self, at: Located, bundle: &[u8]) -> bool {
        let (routes, mut gate) = (self.ffn.routes.of(at.expert as usize), [0.0]);
        routes.filter(|&it| self.ffn.masks.has(Mask::Predicted, it, at.neuron as usize)).any(
            |route| {
                self.dot(BundleRow::Gate, &[bundle], self.input(route), &mut gate);
                self.activation.of_gate(gate[0]) != 0.0
            },
        )
    }
}

/// Up to [`RUN`] neurons on their way through one row, each with its value so far.
struct Run<'a> {
    neurons: [u32; RUN],
    bundles: [&'a [u8]; RUN],
    values: [f32; RUN],
    len: usize,
}

impl<'a> Run<'a> {
    const EMPTY: Self = Self { neurons: [0; RUN], bundles: [&[]; RUN], values: [0.0; RUN], len: 0 };

    /// Takes as many of `from` as there is room for, and says whether there were any.
    fn refill(&mut self, from: &mut impl Iterator<Item = (u32, &'a [u8])>) -> bool {
        self.len = 0;
        for (neuron, bundle) in from.take(RUN) {
            (self.neurons[self.len], self.bundles[self.len]) = (neuron, bundle);
            self.len += 1;
        }
        self.len > 0
    }

    /// Sets each value by `value` of its place and itself, and drops the neurons that come to zero.
    fn update(&mut self, value: impl Fn(usize, u32, f32) -> f32) {
        for from in 0..std::mem::take(&mut self.len) {
            let (to, neuron) = (self.len, self.neurons[from]);
            self.values[to] = value(from, neuron, self.values[from]);
            (self.neurons[to], self.bundles[to]) = (neuron, self.bundles[from]);
            self.len += usize::from(self.values[to] != 0.0);
        }
    }

    fn neurons(&self) -> &[u32] {
        &self.neurons[..self.len]
    }

    fn bundles(&self) -> &[&'a [u8]] {
        &self.bundles[..self.len]
    }
}

impl Bundles<'_> {
    /// Each row's gates, then the up rows of those that are open, then the down rows of what fires.
    fn sparse_tile<'a>(
        &self,
        strip: &[Located],
        routes: Range<usize>,
        bundle_of: impl Fn(Located) -> &'a [u8],
    ) {
        let (ffn, layer) = (self.ffn, self.ffn.batch.layer);
        let _span = span!(ffn.compute.recorder, "neurons", layer = layer, neurons = strip.len());
        let sum = &mut ffn.compute.workspace().sum;
        let (mut run, mut products) = (Run::EMPTY, [0.0; RUN]);
        for route in routes {
            let needed =
                strip.iter().filter(|at| ffn.masks.has(Mask::Predicted, route, at.neuron as usize));
            let mut needed = needed.map(|&at| (at.neuron, bundle_of(at)));
            let (input, mut any_fired) = (self.input(route), false);
            while run.refill(&mut needed) {
                self.dot(BundleRow::Gate, run.bundles(), input, &mut products);
                run.update(|at, _, _| self.activation.of_gate(products[at]));
                ffn.masks.mark(Mask::Open, route, run.neurons());
                self.dot(BundleRow::Up, run.bundles(), input, &mut products);
                run.update(|at, _, gate| gate * self.activation.of_up(products[at]));
                any_fired |= self.add_down(route, &mut run, sum);
            }
            if any_fired {
                self.pour(route, sum);
            }
        }
    }

    /// Computes all gate and up rows for all the rows at once, and applies the mask afterwards.
    fn dense_tile(&self, Work { weights, shape, read }: &Work, routes: Range<usize>) {
        let (ffn, layer) = (self.ffn, self.ffn.batch.layer);
        let (recorder, kernels) = (&ffn.compute.recorder, ffn.compute.kernels);
        let _span =
            span!(recorder, "cluster", layer = layer, expert = shape.expert, rows = routes.len())
                .follows(*read);
        let inputs: [_; TILE_ROWS] =
            std::array::from_fn(|row| self.input((routes.start + row).min(routes.end - 1)));
        let neurons = (shape.first_neuron as u32..).zip(weights.chunks(self.bundle.bytes()));
        let neurons = neurons.take(shape.neurons);
        let Workspace { floats, sum, .. } = &mut *ffn.compute.workspace();

        // `[runs][gate, up][rows][run]`
        let (mut run, mut rest, mut left) = (Run::EMPTY, &mut floats[..], neurons.clone());
        while run.refill(&mut left) {
            for row in [BundleRow::Gate, BundleRow::Up] {
                let out = rest.split_off_mut(..routes.len() * run.len).unwrap_or_default();
                let rows = &self.rows(row, run.bundles())[..run.len];
                kernels.dot_rows_many(self.bundle.format(row), rows, &inputs[..routes.len()], out);
            }
        }
        for (row, route) in routes.clone().enumerate() {
            let (mut rest, mut left, mut any_fired) = (&floats[..], neurons.clone(), false);
            while run.refill(&mut left) {
                let [gates, ups] = [(); 2].map(|()| {
                    &rest.split_off(..routes.len() * run.len).unwrap_or_default()[row * run.len..]
                });
                let first = run.neurons[0];
                run.update(|at, neuron, _| {
                    match ffn.masks.has(Mask::Predicted, route, neuron as usize) {
                        true => self.activation.of_gate(gates[at]),
                        false => 0.0,
                    }
                });
                ffn.masks.mark(Mask::Open, route, run.neurons());
                run.update(|_, neuron, gate| {
                    gate * self.activation.of_up(ups[(neuron - first) as usize])
                });
                any_fired |= self.add_down(route, &mut run, sum);
            }
            if any_fired {
                self.pour(route, sum);
            }
        }
    }

    fn input(&self, route: usize) -> RowInput<'_> {
        let ffn = self.ffn;
        ffn.bundle_inputs.row(ffn.normed, ffn.routes.rows[route] as usize, ffn.hidden)
    }

    fn rows<'a>(&self, row: BundleRow, bundles: &[&'a [u8]]) -> [&'a [u8]; RUN] {
        let (mut rows, range) = ([&[][..]; RUN], self.bundle.range(row));
        rows.iter_mut().zip(bundles).for_each(|(row, bundle)| *row = &bundle[range.clone()]);
        rows
    }

    fn dot(&self, row: BundleRow, bundles: &[&[u8]], input: RowInput, out: &mut [f32]) {
        let (rows, out) = (&self.rows(row, bundles)[..bundles.len()], &mut out[..bundles.len()]);
        self.ffn.compute.kernels.dot_rows(self.bundle.format(row), rows, input, out);
    }

    /// Says whether there was anything to add.
    fn add_down(&self, route: usize, run: &mut Run, sum: &mut RowSum) -> bool {
        let (ffn, format) = (self.ffn, self.bundle.format(BundleRow::Down));
        ffn.masks.mark(Mask::Fired, route, run.neurons());
        run.values[..run.len].iter_mut().for_each(|value| *value *= ffn.routes.weights[route]);
        let rows = &self.rows(BundleRow::Down, run.bundles())[..run.len];
        if !ffn.compute.kernels.add_rows(format, ffn.hidden, rows, &run.values[..run.len], sum) {
            ffn.fault.raise(Error::NotFinite);
        }
        run.len > 0
    }

    /// Moves a thread's own `sum` to the route's row.
    fn pour(&self, route: usize, sum: &mut RowSum) {
        let ffn = self.ffn;
        ffn.sums.pour(ffn.compute.kernels, ffn.routes.rows[route] as usize, ffn.hidden, sum);
    }
}
