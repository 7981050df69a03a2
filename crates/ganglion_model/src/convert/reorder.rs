//! Sorts a pack's neurons by how often they are needed, so that a cluster is hot or cold as a whole.

use std::{io::Read, path::Path};

use ganglion_kernels::{PANEL_ROWS, interleave, panel_row};

use super::{
    Conversion,
    pipeline::{Load, Pipeline, sized},
    rewrite::{copy_kept, refuse_dense},
    write_pack,
    writer::PackWriter,
};
use crate::{
    Cluster, Error, Extent, LayerSpec, Pack, PredictorLayout, Result, Tensor,
    checksum::ScatteredChecksum, pack::header::Section,
};

/// How many of a predictor's rows are gathered in one pass over it.
const WINDOW_BYTES: usize = 3 << 20;

/// How many bundles are asked of the disk at once.
const QUEUE_DEPTH: usize = 64;

impl Pack {
    /// Writes a copy of a sparse model to `path`, which may be the pack's own path. Each expert's neurons are
    /// sorted by `rates[layer][expert * neurons + neuron]`, highest first. The logits do not change.
    ///
    /// A rate is the share of all tokens that need the neuron. The copy has each cluster's mean in
    /// [`LayerLayout::firing`](crate::LayerLayout::firing).
    pub fn reorder(
        &self,
        rates: &[Vec<f32>],
        path: impl AsRef<Path>,
        conversion: Conversion,
    ) -> Result<Pack> {
        refuse_dense(
            &self.manifest().architecture,
            self.name(),
            "its neurons cannot be reordered",
        )?;
        let mut manifest = self.manifest().clone();
        let layers = &self.manifest().architecture.layers;
        let suits = |(rates, spec): (&Vec<f32>, &LayerSpec)| {
            rates.len() == spec.ffn.experts() * spec.ffn.neurons
                && rates.iter().all(|rate| (0.0..=1.0).contains(rate))
        };
        if rates.len() != layers.len() || !rates.iter().zip(layers).all(suits) {
            let problem = "the firing rates are not a number from 0 to 1 for each of its neurons";
            return Err(Error::unsupported(self.name(), problem, "Profile it again"));
        }
        let experts = |layer: usize| rates[layer].chunks(layers[layer].ffn.neurons).enumerate();
        for (index, layer) in manifest.layout.layers.iter_mut().enumerate() {
            layer.firing.clear();
            for (expert, rates) in experts(index) {
                let order = order(rates);
                let mean = |cluster: &Cluster| {
                    let rates = order[cluster.neuron_range()].iter().map(|&i| f64::from(rates[i]));
                    (rates.sum::<f64>() / cluster.neurons as f64) as f32
                };
                let means: Vec<_> = layer.clusters_of(expert).iter().map(mean).collect();
                layer.firing.extend(means);
            }
        }

        write_pack(path.as_ref(), manifest, conversion, |manifest, copy, conversion| {
            let layout = &manifest.layout;
            self.copy_text(copy)?;
            let total = layout.extents().map(|(extent, _)| extent.len).sum();
            let mut pipeline = Pipeline::start(copy.file, conversion, total)?;
            copy_kept(self, layout, copy, &mut pipeline)?;
            for (index, layer) in layout.layers.iter().enumerate() {
                for (expert, rates) in experts(index) {
                    let mover = Mover { from: self, to: copy, order: &order(rates) };
                    if let Some(&predictor) = layer.predictors.get(expert) {
                        mover.predictor(predictor, &mut pipeline)?;
                    }
                    mover.bundles(layer.clusters_of(expert), &mut pipeline)?;
                }
            }
            Ok(())
        })
    }
}

/// For each place in the copy, the neuron that goes there. The sort is stable.
fn order(rates: &[f32]) -> Vec<usize> {
    let mut order: Vec<_> = (0..rates.len()).collect();
    // Adding zero makes -0 and 0 a tie.
    order.sort_by(|&a, &b| (rates[b] + 0.0).total_cmp(&(rates[a] + 0.0)));
    order
}

/// Moves one expert's weights. Both packs have the same layout.
struct Mover<'a> {
    from: &'a Pack,
    to: &'a PackWriter<'a>,
    order: &'a [usize],
}

impl Mover<'_> {
    /// Each bundle is read once, so the old clusters' checksums can be summed from them.
    fn bundles(&self, clusters: &[Cluster], pipeline: &mut Pipeline) -> Result<()> {
        let len = clusters[0].extent.len / clusters[0].neurons as u64;
        let sums: Vec<_> = clusters.iter().map(|c| ScatteredChecksum::new(c.extent.len)).collect();
        let locate = |neuron: usize| {
            let index = clusters.partition_point(|cluster| cluster.first_neuron <= neuron) - 1;
            (index, (neuron - clusters[index].first_neuron) as u64 * len)
        };
        let extent = |&neuron: &usize| {
            let (index, offset) = locate(neuron);
            Extent { offset: clusters[index].extent.offset + offset, len }
        };

        let load = Load::of_clusters(clusters);
        pipeline.each(load, clusters.iter(), |buffer: &mut Vec<u8>, cluster| {
            let bundles = sized(buffer, cluster.extent.len as usize);
            let batches = self.order[cluster.neuron_range()].chunks(QUEUE_DEPTH);
            for (neurons, out) in batches.zip(bundles.chunks_mut(QUEUE_DEPTH * len as usize)) {
                self.from.bytes.gather(neurons.iter().map(extent), out)?;
                for (&neuron, bundle) in neurons.iter().zip(out.chunks_exact(len as usize)) {
                    let (index, offset) = locate(neuron);
                    sums[index].add(offset, bundle);
                }
            }
            self.to.write_weights(cluster.extent, 0, bundles).map(|()| cluster.extent.len)
        })?;
        clusters.iter().zip(sums).try_for_each(|(&Cluster { extent, checksum, .. }, sum)| {
            let section = Section { extent, checksum };
            self.from.bytes.compare(&extent.name(), sum.finish(), section)
        })
    }

    fn predictor(&self, predictor: PredictorLayout, pipeline: &mut Pipeline) -> Result<()> {
        let unmoved: Vec<_> = (0..predictor.first.weight.rows).collect();
        for (projection, order) in [(predictor.first, &*unmoved), (predictor.second, self.order)] {
            for tensor in projection.tensors() {
                self.rows(tensor, order, pipeline)?;
            }
        }
        Ok(())
    }

    /// Gives a tensor of the fixed extent its rows in `order`. A row is spread over its panel, so
    /// each window of the new rows is picked from one pass over the old.
    fn rows(&self, tensor: Tensor, order: &[usize], pipeline: &mut Pipeline) -> Result<()> {
        let (Tensor { format, cols, .. }, fixed) = (tensor, self.from.manifest().layout.fixed);
        let (row_bytes, panel_bytes) = (format.row_bytes(cols), format.panel_bytes(cols));
        let panel_start = |panel: usize| tensor.offset + panel as u64 * panel_bytes as u64;
        let window_panels = (WINDOW_BYTES / panel_bytes).max(1);
        let (mut rows, mut panel) = (Vec::new(), vec![0; panel_bytes]);

        for (index, window) in order.chunks(window_panels * PANEL_ROWS).enumerate() {
            let rows = sized(&mut rows, window.len() * row_bytes);
            let mut wanted: Vec<_> = window.iter().zip(rows.chunks_exact_mut(row_bytes)).collect();
            wanted.sort_unstable_by_key(|&(&row, _)| row);
            let mut next = wanted[0].0 / PANEL_ROWS;
            let len = tensor.offset + tensor.bytes() - panel_start(next);
            let old = Extent { offset: fixed.offset + panel_start(next), len };
            let mut reader = self.from.bytes.reader(old);
            for (&row, out) in wanted {
                while next <= row / PANEL_ROWS {
                    reader.read_exact(&mut panel).map_err(Error::io("read", self.from.name()))?;
                    next += 1;
                }
                panel_row(format, &panel, row % PANEL_ROWS, out);
            }
            for (number, rows) in (index * window_panels..).zip(rows.chunks(panel_bytes)) {
                interleave(format, rows.chunks_exact(row_bytes), &mut panel);
                self.to.write_weights(fixed, panel_start(number), &panel)?;
            }
            pipeline.advance(0)?;
        }
        Ok(())
    }
}
