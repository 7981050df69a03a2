//! The fixed weights (those that every token needs), cut into slices and put in the order of their use.
//!
//! A *slice* is a run of one matrix's rows, about twice as large as a cluster. A *stage* is the slices
//! that have to be in memory together. There is one stage for the projection to per-layer embeddings,
//! which may be empty, and one for each layer. The output matrix is split into as many stages as it
//! takes to keep each within the size of the widest layer.

use std::ops::Range;

use ganglion_flash::{ALIGN, slot_bytes};
use ganglion_model::{Attention, Extent, Layout, Manifest, Part, Tensor};
use num_integer::lcm;

/// A slice's rows are a multiple of this: whole panels, and whole words of a predictor's mask.
const ROW_MULTIPLE: usize = 64;

/// The size of the slot for an `extent` of `layout`. `skewed` says that a read from a pack may start
/// anywhere in a block, and so needs one more block.
pub fn slot_for(layout: &Layout, extent: Extent, skewed: bool) -> usize {
    let in_pack = extent.len as usize + if skewed { ALIGN } else { 0 };
    slot_bytes(layout.in_place.as_ref().map_or(in_pack, |map| map.room(extent)))
}

/// A tensor, and where its slices are in a list of them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SlicedTensor {
    /// The tensor.
    pub tensor: Tensor,
    /// How many rows each slice has but the last.
    pub slice_rows: usize,
    /// The index of the first slice.
    pub first: usize,
}

impl SlicedTensor {
    /// The indices of its slices.
    pub fn slices(&self) -> Range<usize> {
        self.first..self.first + self.tensor.rows.div_ceil(self.slice_rows)
    }

    /// The size of its slice number `index`, counted from its first.
    pub fn slice_bytes(&self, index: usize) -> usize {
        let rows = self.slice_rows.min(self.tensor.rows - index * self.slice_rows);
        Tensor { rows, ..self.tensor }.bytes() as usize
    }
}

/// A model's fixed weights and tables as slices, except for the vectors that are copied at load.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Slices {
    /// Where each slice lies in the pack: those of the stages, and then those of the tables.
    pub extents: Vec<Extent>,
    /// The size of each one's slot.
    pub slots: Vec<usize>,
    /// The tensors of the fixed extent.
    pub tensors: Vec<SlicedTensor>,
    /// One for each of the layout's [tables](ganglion_model::Layout::tables).
    pub tables: Vec<SlicedTensor>,
    /// The slices of each stage. Adjacent stages share a router, because the previous layer runs it to
    /// predict which experts to prefetch.
    pub stages: Vec<Range<usize>>,
}

impl Slices {
    /// Cuts a model's fixed weights and tables into slices.
    pub fn of(Manifest { architecture, layout, .. }: &Manifest) -> Self {
        let target = 2 * layout.clusters().map(|it| it.extent.len).max().unwrap_or(0);
        let mut this = Self::default();
        let add_heads = |this: &mut Self, tensor, head| {
            let sliced = this.cut(layout, (layout.fixed, tensor), head, target);
            this.tensors.push(sliced);
        };
        let add = |this: &mut Self, tensor| add_heads(this, tensor, 1);
        let router = |layer: usize| layout.layers.get(layer)?.weights.get(&Part::Router).copied();

        layout.layer_embedding.into_iter().for_each(|it| add(&mut this, it.projection));
        let mut start = this.extents.len();
        this.stages.push(0..start);
        router(0).into_iter().for_each(|tensor| add(&mut this, tensor));
        for (index, layer) in layout.layers.iter().enumerate() {
            // A GGUF file may order rows differently within or between heads, so slices hold whole heads.
            let attention = architecture.layers[index].mixer.attention();
            let head = attention
                .filter(|it| layout.in_place.is_some() && it.latent().is_none())
                .map_or(1, |it| it.head_dim);
            for (&part, &tensor) in &layer.weights {
                if matches!(part, Part::Query | Part::Key | Part::MixerGate) {
                    add_heads(&mut this, tensor, head);
                } else if let Some(latent) = attention.and_then(Attention::latent)
                    && matches!(part, Part::KeyUp | Part::ValueUp)
                {
                    // Each head multiplies by its own rows.
                    add_heads(
                        &mut this,
                        tensor,
                        if part == Part::KeyUp { latent.rank } else { latent.value_dim },
                    );
                } else if part != Part::Router && (!part.is_vector() || part.is_expert_bias()) {
                    add(&mut this, tensor);
                }
            }
            let predictors = layer.predictors.iter().flat_map(|it| [it.first, it.second]);
            predictors.for_each(|projection| add(&mut this, projection.weight));
            let next = this.extents.len();
            router(index + 1).into_iter().for_each(|tensor| add(&mut this, tensor));
            this.stages.push(start..this.extents.len());
            start = next;
        }

        let widest = this.widest_stage();
        add(&mut this, layout.output);
        let slot = this.slots[start];
        let (end, step) = (this.extents.len(), (widest / slot).max(1));
        this.stages.extend((start..end).step_by(step).map(|first| first..end.min(first + step)));
        this.tables =
            layout.tables().map(|it| this.cut(layout, (it.extent, it.tensor), 1, target)).collect();
        this
    }

    /// The size of the slots of some `slices`.
    pub fn bytes(&self, slices: Range<usize>) -> usize {
        self.slots[slices].iter().sum()
    }

    /// The slices that are in some stage.
    pub fn staged(&self) -> Range<usize> {
        0..self.stages.last().map_or(0, |stage| stage.end)
    }

    /// The size of the largest stage.
    pub fn widest_stage(&self) -> usize {
        self.stages.iter().map(|stage| self.bytes(stage.clone())).max().unwrap_or(0)
    }

    /// Appends the slices of a `tensor` that lies in `extent`, each of whole heads and about `target`
    /// bytes. A vector is one slice.
    fn cut(
        &mut self,
        layout: &Layout,
        (extent, tensor): (Extent, Tensor),
        head: usize,
        target: u64,
    ) -> SlicedTensor {
        let unit = lcm(head, ROW_MULTIPLE);
        let bytes = |rows| Tensor { rows, ..tensor }.bytes();
        let slice_rows = match tensor.cols {
            1 => tensor.rows,
            _ => unit * (target / bytes(unit)).max(1) as usize,
        };
        let first = self.extents.len();
        self.extents.extend((0..tensor.rows).step_by(slice_rows).map(|row| Extent {
            offset: extent.offset + tensor.offset + bytes(row),
            len: bytes(slice_rows.min(tensor.rows - row)),
        }));
        self.slots.extend(self.extents[first..].iter().map(|&it| slot_for(layout, it, true)));
        SlicedTensor { tensor, slice_rows, first }
    }
}
