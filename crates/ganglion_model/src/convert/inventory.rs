//! What a model has, and the format that each part of it gets in the pack.

use ganglion_kernels::Format;

use crate::{Architecture, Error, Part, Quant, Result, part::Slot};

pub(super) struct Inventory<'a> {
    /// What to call the model in a message.
    pub name: &'a str,
    pub model: &'a Architecture,
    /// The format in which a slot arrives, if the model has it.
    pub stored: &'a dyn Fn(Slot) -> Option<Format>,
    /// Whether the embedding table is meant to equal the output matrix.
    pub tied: bool,
    /// Whether a sparse layer's down matrix arrives with a row to a neuron.
    pub down_by_neuron: bool,
    pub quant: Option<Quant>,
}

impl Inventory<'_> {
    pub fn has(&self, slot: Slot) -> bool {
        (self.stored)(slot).is_some()
    }

    pub fn format(&self, slot: Slot) -> Result<Format> {
        let stored = self.stored(slot)?;
        // A tied table that is stored twice converts as it would if it were stored once.
        let slot =
            if slot.part == Part::Embedding && self.tied { Part::Output.of(0) } else { slot };
        let cols = slot.shape(self.model).cols;
        Ok(match (self.quant.filter(|_| !stored.is_quantized()), slot.part) {
            (_, part) if part.is_exact() => Format::F32,
            (None, _) => stored,
            (Some(quant), Part::PredictorFirst) => quant.predictor_format(cols),
            (Some(quant), Part::PredictorSecond) => quant.second_predictor_format(cols),
            // It stays on flash, where its size costs nothing.
            (Some(quant), Part::LayerEmbedding) => quant.format(Part::Output.of(0), cols, 1),
            (Some(quant), _) => quant.format(slot, cols, self.model.depth()),
        })
    }

    /// The format of a gate, up or down matrix in a layer of bundles.
    pub fn bundle_format(&self, slot: Slot) -> Result<Format> {
        let stored = self.stored(slot)?;
        let refuse = |problem, advice| Err(Error::unsupported(self.name, problem, advice));
        if !stored.suits_bundles() {
            return refuse(
                format!(
                    "{slot} is in {stored}, which a sparse model's neurons cannot be stored in"
                ),
                "Choose a file of this model in Q4_0, Q8_0 or floats",
            );
        }
        if stored.is_quantized() && slot.part == Part::Down && !self.down_by_neuron {
            return refuse(
                format!(
                    "{slot} is in {stored} blocks that mix neurons, so no neuron can be read alone"
                ),
                "Choose this model's .powerinfer.gguf, or a file of it in floats",
            );
        }
        let quant = self.quant.filter(|_| !stored.is_quantized());
        Ok(quant.map_or(stored, |quant| quant.bundle_format(self.model.hidden)))
    }

    /// The pack's architecture, in which a predictor's rank is whole blocks. Its added rows and
    /// columns are zeros, which change no score.
    pub fn padded_architecture(&self) -> Result<Architecture> {
        let mut model = self.model.clone();
        for (index, layer) in model.layers.iter_mut().enumerate() {
            if let Some(predictor) = &mut layer.ffn.predictor {
                let format = self.format(Part::PredictorSecond.of(index))?;
                predictor.rank = predictor.rank.next_multiple_of(format.block_len());
            }
        }
        Ok(model)
    }

    fn stored(&self, slot: Slot) -> Result<Format> {
        (self.stored)(slot).ok_or_else(|| Error::damaged(self.name, format!("it lacks {slot}")))
    }
}
