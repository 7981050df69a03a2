//! Which parts an architecture calls for in a layer, and their shapes.

use std::fmt;

use super::Part::{self, *};
use crate::{Architecture, Attention, DraftHead, KvSource, Mixer, Scoring};

/// A part in a layer. Those outside the layers count as layer 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    pub part: Part,
    pub layer: usize,
}

/// A stack of matrices, for experts, heads or a table's shards. A vector is one matrix of one column.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    pub experts: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Shape {
    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Presence {
    Never,
    Optional,
    Always,
}

impl Slot {
    pub fn presence(self, model: &Architecture) -> Presence {
        self.place(model).map_or(Presence::Never, |(presence, _)| presence)
    }

    /// Its shape as model files have it, or zeros if the model has no place for it.
    pub fn listed_shape(self, model: &Architecture) -> Shape {
        self.place(model).map(|(_, shape)| shape).unwrap_or_default()
    }

    /// The shape in which a file has one `expert`'s part of it. A table's last shard may be short.
    pub fn stored_shape(self, model: &Architecture, expert: usize) -> Shape {
        let shape = self.shape(model);
        match model.ngrams_at(self.layer).filter(|_| self.part == Part::NGramTable) {
            Some((_, it)) => Shape { rows: shape.rows.min(it.rows - expert * shape.rows), ..shape },
            None => shape,
        }
    }

    /// Its shape in a pack: the same values in the same order, but some in rows of another length.
    pub fn shape(self, model: &Architecture) -> Shape {
        let Shape { experts, rows, cols } = self.listed_shape(model);
        let width = match self.part {
            Part::LayerEmbedding => model.layer_embedding.unwrap_or(1),
            Part::KeyUp | Part::ValueUp => return Shape { experts: 1, rows: experts * rows, cols },
            part if part.is_vector() => 1,
            _ => return Shape { experts, rows, cols },
        };
        Shape { experts, rows: rows * cols / width, cols: width }
    }

    fn place(self, model: &Architecture) -> Option<Place> {
        model.layers.get(self.layer)?;
        let kinds = [Self::in_mixer, Self::in_ffn, Self::in_residual, Self::in_head];
        self.in_model(model).or_else(|| kinds.iter().find_map(|place| place(self, model)))
    }

    fn in_model(self, model: &Architecture) -> Option<Place> {
        let (hidden, width) = (model.hidden, model.layer_embedding);
        let all_layers = width.map(|width| width * model.layers.len());
        Some(match self.part {
            Embedding => optional(model.vocab, hidden),
            Output => always(model.vocab, hidden),
            FinalNorm if model.streams.is_none() => always(hidden, 1),
            LayerScale => optional(1, 1),
            LayerEmbedding => always(model.vocab, all_layers?),
            LayerProjection => always(all_layers?, hidden),
            LayerProjectionNorm => always(width?, 1),
            EmbeddingGate => always(width?, hidden),
            EmbeddingOutput => always(hidden, width?),
            PostEmbeddingNorm => width.map(|_| always(hidden, 1))?,
            _ => return None,
        })
    }

    fn in_mixer(self, model: &Architecture) -> Option<Place> {
        let (mixer, hidden) = (model.layers[self.layer].mixer, model.hidden);
        let width = mixer.width(hidden);
        Some(match (self.part, mixer) {
            (_, Mixer::Absent) => return None,
            (MixerNorm, _) if model.streams.is_none() => always(hidden, 1),
            (PostMixerNorm, _) => optional(hidden, 1),
            (MixerOutput, _) => always(hidden, width),
            (part, Mixer::Attention(it)) if it.latent().is_some() => in_latent(part, it, hidden)?,
            (part, Mixer::Attention(it)) => in_attention(part, it, hidden)?,

            (GroupedInput, Mixer::DeltaNet(net)) if net.grouped_input => {
                always(net.channels() + width, hidden)
            }
            (MixerInput | MixerGate, Mixer::DeltaNet(net)) if net.grouped_input => return None,
            (GroupedGates, Mixer::DeltaNet(net)) if net.grouped_gates => {
                always(2 * net.value_heads, hidden)
            }
            (WriteInput | DecayInput, Mixer::DeltaNet(net)) if !net.grouped_gates => {
                always(net.value_heads, hidden)
            }
            (MixerInput, Mixer::DeltaNet(net)) => always(net.channels(), hidden),
            (Convolution, Mixer::DeltaNet(net)) => always(net.channels(), net.taps),
            (MixerGate, Mixer::DeltaNet(_) | Mixer::Mamba(_)) => always(width, hidden),
            (DecayBias | DecayScale, Mixer::DeltaNet(net)) => always(net.value_heads, 1),
            (StateNorm, Mixer::DeltaNet(net)) => always(net.value_dim, 1),

            (MixerInput, Mixer::Convolution(_)) => always(3 * hidden, hidden),
            (Convolution, Mixer::Convolution(it)) => always(hidden, it.taps),

            (MixerInput, Mixer::Mamba(it)) => always(it.channels() + it.heads, hidden),
            (Convolution, Mixer::Mamba(it)) => always(it.channels(), it.taps),
            (ConvolutionBias, Mixer::Mamba(it)) => optional(it.channels(), 1),
            (DecayBias | DecayScale | Skip, Mixer::Mamba(it)) => always(it.heads, 1),
            (StateNorm, Mixer::Mamba(_)) => always(width, 1),
            _ => return None,
        })
    }

    fn in_ffn(self, model: &Architecture) -> Option<Place> {
        let (ffn, hidden) = (model.layers[self.layer].ffn, model.hidden);
        let each = |place| stack(ffn.experts(), place);
        let routed = ffn.routing.map(|routing| routing.experts);
        let biased = routed.filter(|_| !ffn.activation.is_sparse());
        // The family of a model that lacks its predictors says so, once it has seen the tensors.
        let rank = ffn.predictor.map_or(0, |predictor| predictor.rank);
        Some(match self.part {
            _ if ffn.is_absent() => return None,
            Gate | GateBias | SharedGate if !ffn.activation.is_gated() => return None,
            FfnNorm if model.streams.is_none() => always(hidden, 1),
            PostFfnNorm => optional(hidden, 1),

            Router => always(routed?, hidden),
            RouterNorm | PostExpertsNorm => routed.map(|_| optional(hidden, 1))?,
            RouterBias | ExpertScale => optional(routed?, 1),
            ChoiceBias if ffn.routing?.scoring == Scoring::Sigmoid => optional(routed?, 1),
            Gate | Up => each(always(ffn.neurons, hidden)),
            Down => each(always(hidden, ffn.neurons)),
            GateBias | UpBias => optional(biased?, ffn.neurons),
            DownBias => optional(biased?, hidden),
            PredictorFirst => each(optional(rank, hidden)),
            PredictorFirstBias => each(optional(rank, 1)),
            PredictorSecond => each(optional(ffn.neurons, rank)),
            PredictorSecondBias => each(optional(ffn.neurons, 1)),

            SharedGate | SharedUp => always(ffn.shared?, hidden),
            SharedDown => always(hidden, ffn.shared?),
            SharedNorm | SharedWeight | PostSharedNorm => {
                ffn.shared.map(|_| optional(hidden, 1))?
            }
            _ => return None,
        })
    }

    fn in_residual(self, model: &Architecture) -> Option<Place> {
        let (streams, width) = (model.streams?, model.residual_width());
        let ngrams = model.ngrams_at(self.layer).map(|(_, ngrams)| ngrams);
        let is_final = self.layer + 1 >= model.depth();
        Some(match self.part {
            FinalStreamNorm | FinalStreamDown | FinalStreamUp if !is_final => return None,
            MixerStreamNorm | FfnStreamNorm | FinalStreamNorm => always(width, 1),
            MixerStreamDown | FfnStreamDown | FinalStreamDown => always(streams.rank, width),
            MixerStreamUp | FfnStreamUp | FinalStreamUp => always(width, streams.rank),
            MixerStreamWrite | FfnStreamWrite => always(streams.count, width),

            NGramTable => {
                let it = ngrams?;
                stack(it.rows.div_ceil(it.shard_rows), always(it.shard_rows, it.width))
            }
            NGramKey => always(width, ngrams?.embedding()),
            NGramValue => always(model.hidden, ngrams?.embedding()),
            NGramKeyNorm | NGramQueryNorm | NGramConvolutionNorm => {
                ngrams.map(|_| always(width, 1))?
            }
            NGramConvolution => always(width, ngrams?.taps),
            _ => return None,
        })
    }

    fn in_head(self, model: &Architecture) -> Option<Place> {
        let (hidden, is_last) = (model.hidden, self.layer + 1 == model.layers.len());
        Some(match (self.part, model.draft_head?) {
            (HeadProjection, DraftHead::Assistant { width }) if self.layer == 0 => {
                always(hidden, 2 * width)
            }
            _ if !is_last => return None,
            (HeadOutput, DraftHead::Assistant { width }) => always(width, hidden),
            (_, DraftHead::Assistant { .. }) => return None,
            (HeadEmbeddingNorm, _) => always(hidden, 1),
            (HeadStateNorm, _) => always(model.residual_width(), 1),
            (HeadNorm, _) if model.streams.is_none() => always(hidden, 1),
            (HeadProjection, DraftHead::LastLayer { is_split: false }) => {
                always(hidden, 2 * hidden)
            }
            (
                HeadEmbeddingProjection | HeadStateProjection,
                DraftHead::LastLayer { is_split: true },
            ) => always(hidden, hidden),
            _ => return None,
        })
    }
}

type Place = (Presence, Shape);

fn always(rows: usize, cols: usize) -> Place {
    (Presence::Always, Shape { experts: 1, rows, cols })
}

fn optional(rows: usize, cols: usize) -> Place {
    (Presence::Optional, Shape { experts: 1, rows, cols })
}

fn stack(experts: usize, (presence, shape): Place) -> Place {
    (presence, Shape { experts, ..shape })
}

fn in_attention(part: Part, attention: Attention, hidden: usize) -> Option<Place> {
    let Attention { heads, head_dim, indexer, .. } = attention;
    let keys = Some(attention.cached_heads() * head_dim).filter(|&keys| keys > 0);
    let values = keys.filter(|_| attention.kv == KvSource::Own);
    Some(match part {
        Query => always(heads * head_dim, hidden),
        QueryBias => optional(heads * head_dim, 1),
        QueryNorm => optional(head_dim, 1),
        Key => always(keys?, hidden),
        KeyBias => optional(keys?, 1),
        KeyNorm => keys.map(|_| optional(head_dim, 1))?,
        Value => always(values?, hidden),
        ValueBias => optional(values?, 1),
        Sinks => optional(heads, 1),
        MixerGate => optional(heads * head_dim, hidden),
        MixerOutputBias => optional(hidden, 1),
        IndexQuery => always(indexer?.heads * indexer?.head_dim, hidden),
        IndexKey => always(indexer?.head_dim, hidden),
        IndexQueryNorm | IndexKeyNorm => always(indexer?.head_dim, 1),
        _ => return None,
    })
}

fn in_latent(part: Part, attention: Attention, hidden: usize) -> Option<Place> {
    let (Attention { heads, head_dim, .. }, it) = (attention, attention.latent()?);
    let query = it.query_dim + head_dim - it.rank;
    Some(match part {
        QueryDown => always(it.query_rank?, hidden),
        QueryDownNorm => always(it.query_rank?, 1),
        Query => always(heads * query, it.query_rank.unwrap_or(hidden)),
        LatentDown => always(head_dim, hidden),
        LatentNorm => always(it.rank, 1),
        KeyUp => stack(heads, always(it.rank, it.query_dim)),
        ValueUp => stack(heads, always(it.value_dim, it.rank)),
        KeyValueUp => optional(heads * (it.query_dim + it.value_dim), it.rank),
        _ => return None,
    })
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {}", self.part.name())?;
        if self.part.is_in_layer() { write!(f, " of layer {}", self.layer) } else { Ok(()) }
    }
}
