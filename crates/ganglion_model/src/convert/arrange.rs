//! Assigns a format and an offset to each of a model's weights, before any of them is read.

use ganglion_kernels::Format;

use super::{cluster_width::cluster_width, inventory::Inventory};
use crate::{
    Architecture, Bundle, BundleRow, Cluster, ClusterLayout, Embedding, Error, Extent,
    LayerEmbedding, LayerLayout, Layout, Manifest, NGrams, Part, PredictorLayout, Projection,
    Quant, Result, TENSOR_ALIGN, Table, Tensor, Vector,
    part::{Presence, Slot},
    source::checkpoint::Checkpoint,
    validate::{self, MAX_CLUSTERS},
};

pub(crate) fn arrange(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Manifest> {
    lay_out(&Inventory {
        name: &checkpoint.name,
        model: &checkpoint.architecture,
        stored: &|slot| checkpoint.source_of(slot).map(|stored| stored.format),
        tied: checkpoint.tied,
        down_by_neuron: checkpoint.down_by_neuron,
        quant,
    })
}

pub(super) fn lay_out(inventory: &Inventory) -> Result<Manifest> {
    let model = &inventory.padded_architecture()?;
    let refuse = |problem| Error::unsupported(inventory.name, problem, "Choose another model");
    let new_extent = || ExtentBuilder { inventory, model, len: 0 };

    let mut fixed = new_extent();
    let mut layers = (0..model.layers.len()).map(|i| fixed.layer(i)).collect::<Result<Vec<_>>>()?;
    let final_norm =
        model.streams.is_none().then(|| fixed.vector(Part::FinalNorm.of(0))).transpose()?;
    let output = fixed.matrix(Part::Output.of(0))?;
    let table = |part: Part| -> Result<_> {
        let mut own = new_extent();
        let tensor = own.matrix(part.of(0))?;
        Ok(Table { extent: own.finish(), tensor, checksum: 0 })
    };
    let embedding = match inventory.has(Part::Embedding.of(0)) {
        true => Embedding::Table(table(Part::Embedding)?),
        false => Embedding::Tied,
    };
    let layer_embedding = match model.layer_embedding {
        Some(_) => Some(LayerEmbedding {
            table: table(Part::LayerEmbedding)?,
            projection: fixed.matrix(Part::LayerProjection.of(0))?,
            norm: fixed.vector(Part::LayerProjectionNorm.of(0))?,
        }),
        None => None,
    };
    let ngram_table = |it: &NGrams| {
        let format = inventory.format(Part::NGramTable.of(it.layer))?;
        let tensor = new_extent().push(format, it.place(it.rows - 1) + 1, it.width);
        let extent = Extent { offset: 0, len: Table::sealed_bytes(tensor) };
        Ok((it.layer, Table { extent, tensor, checksum: 0 }))
    };
    let ngram_tables = model.ngrams.iter().map(ngram_table).collect::<Result<_>>()?;
    for (index, layer) in layers.iter_mut().enumerate() {
        layer.predictors = fixed.predictors(index)?;
    }

    // Half the limit leaves room for each expert's last cluster to be a narrow one.
    let neurons: u64 =
        model.layers.iter().map(|it| (it.ffn.experts() * it.ffn.neurons) as u64).sum();
    let least = (neurons / (MAX_CLUSTERS / 2) as u64) as usize;
    let mut count = 0;
    for (index, (layer, spec)) in layers.iter_mut().zip(&model.layers).enumerate() {
        if spec.ffn.is_absent() {
            continue;
        }
        let (is_sparse, is_gated) =
            (spec.ffn.activation.is_sparse(), spec.ffn.activation.is_gated());
        let format = |part: Part| match is_sparse {
            true => inventory.bundle_format(part.of(index)),
            false => inventory.format(part.of(index)),
        };
        let gate = if is_gated { Part::Gate } else { Part::Up };
        let formats = [format(gate)?, format(Part::Up)?, format(Part::Down)?];
        let width = cluster_width(spec.ffn, model.hidden, least, formats);
        count += spec.ffn.experts() * spec.ffn.neurons.div_ceil(width);
        validate::count("the number of clusters", count, MAX_CLUSTERS).map_err(refuse)?;
        for expert in 0..spec.ffn.experts() {
            for first_neuron in (0..spec.ffn.neurons).step_by(width) {
                let neurons = width.min(spec.ffn.neurons - first_neuron);
                let mut extent = new_extent();
                let (layout, [gate, up, down]) = match is_sparse {
                    true => (ClusterLayout::Bundles, extent.bundles(formats, neurons)),
                    false => (ClusterLayout::Panels, extent.panels(formats, neurons, is_gated)),
                };
                layer.clusters.push(Cluster {
                    expert,
                    first_neuron,
                    neurons,
                    layout,
                    gate,
                    up,
                    down,
                    extent: extent.finish(),
                    checksum: 0,
                });
            }
        }
    }

    let fixed = fixed.finish();
    let layout = Layout {
        fixed,
        fixed_checksum: 0,
        embedding,
        final_norm,
        output,
        layers,
        layer_embedding,
        ngram_tables,
        dropped: Extent::default(),
        in_place: None,
    };
    place(Manifest { architecture: model.clone(), layout }).map_err(refuse)
}

/// Sets the extents one after another, and checks the result.
pub(super) fn place(mut manifest: Manifest) -> Result<Manifest, String> {
    let end = manifest.layout.place_extents();
    validate::manifest(&manifest, end).map(|()| manifest)
}

/// An extent that grows by a tensor at a time.
pub(super) struct ExtentBuilder<'a> {
    pub inventory: &'a Inventory<'a>,
    /// The [padded](Inventory::padded_architecture) one.
    pub model: &'a Architecture,
    pub len: u64,
}

impl ExtentBuilder<'_> {
    /// The extent, which [`place`] has yet to give an offset.
    pub fn finish(self) -> Extent {
        Extent { offset: 0, len: self.len }
    }

    fn push(&mut self, format: Format, rows: usize, cols: usize) -> Tensor {
        let tensor = Tensor { format, rows, cols, offset: self.len.next_multiple_of(TENSOR_ALIGN) };
        self.len = tensor.offset + tensor.bytes();
        tensor
    }

    fn matrix(&mut self, slot: Slot) -> Result<Tensor> {
        let shape = slot.shape(self.model);
        Ok(self.push(self.inventory.format(slot)?, shape.rows, shape.cols))
    }

    /// The panels of a single column are its values in order, so a vector is laid out as one.
    fn vector(&mut self, slot: Slot) -> Result<Vector> {
        self.matrix(slot).map(|column| Vector { len: column.rows, offset: column.offset })
    }

    fn projection(&mut self, weight: Slot, bias: Part) -> Result<Projection> {
        let bias = Some(bias.of(weight.layer)).filter(|&slot| self.inventory.has(slot));
        Ok(Projection {
            weight: self.matrix(weight)?,
            bias: bias.map(|slot| self.vector(slot)).transpose()?,
        })
    }

    /// Adds a layer's fixed weights.
    fn layer(&mut self, layer: usize) -> Result<LayerLayout> {
        let (model, inventory) = (self.model, self.inventory);
        let slots = Part::fixed_in_layer().map(|part| part.of(layer));
        let slots = slots.filter(|&slot| match slot.presence(model) {
            Presence::Never => false,
            Presence::Optional => inventory.has(slot),
            Presence::Always => true,
        });
        Ok(LayerLayout {
            weights: slots
                .map(|slot| Ok((slot.part, self.matrix(slot)?)))
                .collect::<Result<_>>()?,
            clusters: Vec::new(),
            predictors: Vec::new(),
            firing: Vec::new(),
        })
    }

    pub fn predictors(&mut self, layer: usize) -> Result<Vec<PredictorLayout>> {
        let ffn = self.model.layers[layer].ffn;
        let mut predictor = || {
            let first =
                self.projection(Part::PredictorFirst.of(layer), Part::PredictorFirstBias)?;
            let second =
                self.projection(Part::PredictorSecond.of(layer), Part::PredictorSecondBias)?;
            Ok(PredictorLayout { first, second })
        };
        (0..ffn.predictor.map_or(0, |_| ffn.experts())).map(|_| predictor()).collect()
    }

    fn panels(
        &mut self,
        [gate, up, down]: [Format; 3],
        neurons: usize,
        is_gated: bool,
    ) -> [Tensor; 3] {
        let hidden = self.model.hidden;
        [
            self.push(gate, if is_gated { neurons } else { 0 }, hidden),
            self.push(up, neurons, hidden),
            self.push(down, hidden, neurons),
        ]
    }

    fn bundles(&mut self, formats: [Format; 3], neurons: usize) -> [Tensor; 3] {
        let bundle = Bundle::new(formats, self.model.hidden);
        self.len = neurons as u64 * bundle.bytes() as u64;
        BundleRow::ALL.map(|row| bundle.tensor(row, neurons, self.model.hidden))
    }
}
