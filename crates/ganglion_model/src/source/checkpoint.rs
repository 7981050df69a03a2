//! A checkpoint is an architecture with a place in some file for each of its matrices.
//!
//! Readers of formats list named tensors. Here they are given parts and checked against the
//! architecture, so that conversion needs to know nothing of where they came from.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use ganglion_kernels::Format;

use super::{blob::Blob, predictors, scales::Scales};
use crate::{
    Architecture, Error, Part, Result,
    family::{Dialect, Family, Form, Purpose, Settings},
    part::{Presence, Shape, Slot},
    validate::Check,
};

/// A tensor as its file lists it.
pub(super) struct Entry {
    pub name: String,
    /// An index into [`Checkpoint::files`].
    pub file: usize,
    pub offset: u64,
    pub format: Format,
    /// The length of a row comes last.
    pub dims: Vec<u64>,
    /// Where its blocks' scales lie, if that is [apart](super::scales) from their codes.
    pub scales: Option<Scales>,
}

/// Where the rows of a slot lie.
#[derive(Clone)]
pub(crate) struct Stored {
    pub format: Format,
    pub form: Form,
    /// The part whose rows [take turns](Form::alternates) with its own. That one has no starts.
    pub partner: Option<Part>,
    /// Where each expert's rows start, and any scales that lie apart, by its number. A checkpoint
    /// has those of every expert.
    pub starts: BTreeMap<usize, (Start, Option<Scales>)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Start {
    /// An index into [`Checkpoint::files`].
    pub file: usize,
    pub offset: u64,
}

impl Start {
    pub fn after(self, bytes: u64) -> Self {
        Self { offset: self.offset.saturating_add(bytes), ..self }
    }
}

pub(crate) struct Checkpoint {
    /// What to call it in a message.
    pub name: String,
    pub architecture: Architecture,
    pub files: Vec<Arc<dyn Blob>>,
    /// Has [`Part::Embedding`] only if the table is stored apart from [`Part::Output`].
    pub tensors: HashMap<Slot, Stored>,
    /// Whether the embedding table is meant to equal the output matrix.
    pub tied: bool,
    /// Whether the rows that RoPE turns are ordered for adjacent pairs.
    pub pairs_adjacent: bool,
    /// Whether the down matrices are stored transposed, a row to a neuron.
    pub down_by_neuron: bool,
}

impl Checkpoint {
    /// The checkpoint that `fill` makes of an empty one. It has its drafting head, unless that is not
    /// whole or not understood: the model does not depend on it.
    pub(super) fn read(
        name: &str,
        (family, settings): (&Family, &Settings),
        files: &[Arc<dyn Blob>],
        fill: impl Fn(Self) -> Result<Self>,
    ) -> Result<Self> {
        let model = family.describe(settings)?;
        let filled = |model| fill(Self::new(name, model, (family, settings), files)?);
        let with_head = family.with_head(&model, settings).and_then(|model| filled(model).ok());
        with_head.filter(Self::has_whole_head).map_or_else(|| filled(model), Ok)
    }

    fn new(
        name: &str,
        architecture: Architecture,
        (family, settings): (&Family, &Settings),
        files: &[Arc<dyn Blob>],
    ) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            architecture,
            files: files.to_vec(),
            tensors: HashMap::new(),
            tied: settings.ties_embedding()?.unwrap_or(false),
            pairs_adjacent: settings.dialect == Dialect::Gguf && family.gguf_pairs_adjacent,
            down_by_neuron: false,
        })
    }

    fn has_whole_head(&self) -> bool {
        let parts = Part::ALL.iter().filter(|part| part.is_in_layer());
        let mut slots = parts.map(|part| part.of(self.architecture.depth()));
        slots.all(|it| {
            it.presence(&self.architecture) != Presence::Always || self.source_of(it).is_some()
        })
    }

    /// The tensor that `slot` is converted from.
    pub fn source_of(&self, slot: Slot) -> Option<&Stored> {
        let whole = matches!(slot.part, Part::KeyUp | Part::ValueUp).then_some(Part::KeyValueUp);
        self.tensors.get(&slot).or_else(|| self.tensors.get(&whole?.of(slot.layer)))
    }

    /// The shape that conversion reads `slot` in.
    pub fn shape(&self, slot: Slot) -> Shape {
        let shape = slot.shape(&self.architecture);
        if slot.part == Part::Down && self.down_by_neuron {
            return shape.transposed();
        }
        shape
    }

    /// The size of a head, if the rows of `slot` are [in pairs](paired_row).
    pub fn paired_head(&self, slot: Slot) -> Option<usize> {
        self.head(slot).filter(|_| self.pairs_adjacent && slot.part.is_rotated())
    }

    /// How many rows of `slot` come at a turn, where they [alternate](Form::alternates) with others.
    pub fn turn(&self, slot: Slot) -> usize {
        self.head(slot).filter(|_| slot.part == Part::Query).unwrap_or(1)
    }

    fn head(&self, slot: Slot) -> Option<usize> {
        Some(self.architecture.layers[slot.layer].mixer.attention()?.head_dim)
    }

    /// Takes all of its tensors. One has no purpose if the family does not know its name.
    pub(super) fn fill(
        mut self,
        family: &Family,
        settings: &Settings,
        entries: &[(Option<Purpose>, &Entry)],
    ) -> Result<Self> {
        if let Some(kind) = (family.predictors)(settings)? {
            predictors::describe(&mut self, kind, entries)?;
        }
        for (purpose, entry) in entries {
            self.add(*purpose, entry, |part| (family.form)(part, settings.dialect))?;
        }
        for purpose in entries.iter().filter_map(|(purpose, _)| *purpose) {
            purpose.parts.iter().try_for_each(|part| self.check_experts(part.of(purpose.layer)))?;
        }
        self.tie(settings)?;
        self.check_optional_parts(family, settings).map(|()| self)
    }

    fn add(
        &mut self,
        purpose: Option<Purpose>,
        entry: &Entry,
        form: impl Fn(Part) -> Form,
    ) -> Result<()> {
        let &Entry { ref name, file, offset, format, scales, .. } = entry;
        let blob = self.files[file].clone();
        let has_expert = |it: &Purpose| {
            let has = |part: &Part| it.expert.unwrap_or(0) < self.shape(part.of(it.layer)).experts;
            it.layer < self.architecture.layers.len() && it.parts.iter().all(has)
        };
        let Some(purpose @ Purpose { parts, layer, expert }) = purpose.filter(has_expert) else {
            let model = &self.architecture.name;
            let problem = format!("the tensor `{name}` has no place in this `{model}` model");
            return Err(Error::unsupported(blob.name(), problem, "Choose another model"));
        };
        let Some(&first) = parts.first() else { return Ok(()) };
        let damaged =
            |problem| Error::damaged(blob.name(), format!("the tensor `{name}` {problem}"));
        let is_transposed = form(first).is_transposed && !format.is_quantized();
        self.check_shape(purpose, entry, is_transposed).map_err(damaged)?;

        let experts = expert.map_or(0..self.shape(first.of(layer)).experts, |it| it..it + 1);
        let blocks = |part: &Part| {
            let shape = part.of(layer).stored_shape(&self.architecture, experts.start);
            (shape.rows as u64 * shape.cols as u64) / format.block_len() as u64
        };
        let blocks: Vec<_> = parts.iter().map(blocks).collect();
        let stride: u64 = blocks.iter().sum();
        let (start, block_bytes) = (Start { file, offset }, Scales::code_bytes(scales, format));
        let at = |block: u64| (start.after(block * block_bytes), scales.map(|it| it.after(block)));
        let (end, scales_end) = at(experts.len() as u64 * stride);
        for Start { file, offset } in [end].into_iter().chain(scales_end.map(Scales::reach)) {
            Error::check_len(self.files[file].name(), offset, self.files[file].len())?;
        }

        for (index, &part) in parts.iter().enumerate() {
            let (slot, form, is_carried) = (
                part.of(layer),
                Form { is_transposed, ..form(part) },
                index > 0 && form(parts[index - 1]).alternates,
            );
            let partner = parts.get(index + 1).copied().filter(|_| form.alternates);
            let known = self.tensors.get(&slot).map(|stored| &stored.starts);
            let clashes = |known: &BTreeMap<_, _>| {
                is_carried || known.is_empty() || known.range(experts.clone()).next().is_some()
            };
            if known.is_some_and(clashes) {
                return Err(damaged(format!("is a second copy of {slot}")));
            }
            let empty = Stored { format, form, partner, starts: BTreeMap::new() };
            let stored = self.tensors.entry(slot).or_insert(empty);
            if stored.format != format {
                return Err(damaged(format!(
                    "is {format}, but {} in another expert",
                    stored.format
                )));
            }
            if !is_carried {
                let before: u64 = blocks[..index].iter().sum();
                stored.starts.extend(experts.clone().zip((0..).map(|it| at(it * stride + before))));
            }
        }
        Ok(())
    }

    /// Fails with a clause unless `entry` is the stack of matrices that its `purpose` calls for.
    fn check_shape(&self, purpose: Purpose, entry: &Entry, is_transposed: bool) -> Check {
        let (model, first) = (&self.architecture, purpose.parts[0].of(purpose.layer));
        let mut shape = first.listed_shape(model);
        let all = purpose.parts.iter().map(|part| part.of(purpose.layer).listed_shape(model));
        match first.part.is_expert_bias() {
            true => shape.cols = all.map(|it| it.cols).sum(),
            false => shape.rows = all.map(|it| it.rows).sum(),
        }
        if first.part == Part::NGramTable {
            shape = first.stored_shape(model, purpose.expert.unwrap_or(0));
        }
        if is_transposed || first.part == Part::Down && self.down_by_neuron {
            shape = shape.transposed();
        }
        let experts = purpose.expert.map_or(shape.experts, |_| 1);
        let expected = [experts, shape.rows, shape.cols].map(|dim| dim as u64);
        let squeeze =
            |dims: &[u64]| dims.iter().copied().filter(|&dim| dim != 1).collect::<Vec<_>>();
        let (found, expected) = (squeeze(&entry.dims), squeeze(&expected));
        // GGUF gives a norm that is taken in groups a row for each.
        let is_grouped = first.part.is_vector()
            && shape.cols == 1
            && matches!(found[..], [a, b] if expected == [a.saturating_mul(b)]);
        if found != expected && !is_grouped {
            let cause = match first.part {
                Part::PredictorFirst | Part::PredictorSecond => "the settings and its layer's rank",
                _ => "the settings",
            };
            return Err(format!("is {found:?}, but {cause} make it {expected:?}"));
        }
        if first.part.is_vector() && matches!(entry.scales, Some(Scales::Fp8(_))) {
            return Err("is an FP8 vector, but only matrices may be FP8".to_owned());
        }
        if !self.shape(first).cols.is_multiple_of(entry.format.block_len()) {
            return Err(format!("has rows that split a block of {}", entry.format));
        }
        Ok(())
    }

    fn check_experts(&self, slot: Slot) -> Result<()> {
        let Some(Stored { starts, .. }) = self.tensors.get(&slot) else { return Ok(()) };
        if starts.is_empty() || starts.len() == self.shape(slot).experts {
            return Ok(());
        }
        let expert =
            (0..).zip(starts.keys()).take_while(|(wanted, found)| wanted == *found).count();
        Err(Error::damaged(&self.name, format!("it lacks {slot} for expert {expert}")))
    }

    /// Settles whether the embedding table is the output matrix.
    fn tie(&mut self, settings: &Settings) -> Result<()> {
        // Where a tied model stores both matrices, `transformers` uses both.
        let (embedding, output) = (Part::Embedding.of(0), Part::Output.of(0));
        let may_tie = self.tied || settings.dialect == Dialect::Gguf;
        if may_tie && !self.tensors.contains_key(&output) {
            let table = self.tensors.remove(&embedding).ok_or_else(|| self.lacks(embedding))?;
            self.tensors.insert(output, table);
        } else if !self.tied && !self.tensors.contains_key(&embedding) {
            return Err(self.lacks(embedding));
        }
        Ok(())
    }

    /// A missing norm or bias would not stop a model from running, only from being right.
    fn check_optional_parts(&self, family: &Family, settings: &Settings) -> Result<()> {
        use Part::*;

        let (model, biased) = (&self.architecture, settings.has_attention_bias()?);
        for layer in 0..model.layers.len() {
            let slots = Part::fixed_in_layer().map(|part| part.of(layer));
            for slot in slots.filter(|slot| slot.presence(model) == Presence::Optional) {
                let wanted = match slot.part {
                    part if let Some(stated) = (family.options)(settings, part)? => stated,
                    part if family.always_has(part) => Some(true),
                    QueryBias | KeyBias | ValueBias | MixerOutputBias => biased,
                    _ => None,
                };
                match (wanted, self.tensors.contains_key(&slot)) {
                    (Some(true), false) => return Err(self.lacks(slot)),
                    (Some(false), true) => {
                        let setting = match slot.part {
                            QueryNorm | KeyNorm => "`use_qk_norm`",
                            ConvolutionBias => "`mamba_conv_bias` or `use_conv_bias`",
                            _ => "`attention_bias`",
                        };
                        let problem = format!("it has {slot}, though {setting} is not true");
                        return Err(Error::unsupported(
                            &self.name,
                            problem,
                            "Correct its config.json",
                        ));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    pub fn lacks(&self, slot: Slot) -> Error {
        Error::damaged(&self.name, format!("it lacks {slot}"))
    }
}

/// Where a file that pairs rows `2i` and `2i + 1` of a head keeps the pack's `row`, whose pairs are
/// `i` and `i + head / 2`.
pub(crate) fn paired_row(row: usize, head: usize) -> usize {
    let within = row % head;
    row - within + 2 * (within % (head / 2)) + within / (head / 2)
}
