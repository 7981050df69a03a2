//! What a token passes through alone: a feed-forward network, or a mixture of them.

use serde::{Deserialize, Serialize};

use super::{is_default, stable_debug};

/// A gated feed-forward network, `down · (activation(gate · x) * (up · x))`, or a mixture of them.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Ffn {
    /// The number of neurons in each expert, which is zero if the layer is a mixer alone.
    pub neurons: usize,
    /// What the gate passes through.
    pub activation: Activation,
    /// How experts are chosen. A dense layer has none, and counts as one expert.
    pub routing: Option<Routing>,
    /// What says which neurons to compute. Only a [sparse](Activation::is_sparse) layer has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predictor: Option<Predictor>,
    /// The number of neurons in an expert that every token passes through besides. It is among the
    /// fixed weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<usize>,
}

impl Ffn {
    /// That of a layer which is a mixer alone.
    pub(crate) const ABSENT: Self = Self {
        neurons: 0,
        activation: Activation::Silu,
        routing: None,
        predictor: None,
        shared: None,
    };

    /// Whether the layer is a mixer alone.
    pub const fn is_absent(&self) -> bool {
        self.neurons == 0
    }

    /// The number of experts, which is 1 in a dense layer.
    pub fn experts(&self) -> usize {
        self.routing.map_or(1, |routing| routing.experts)
    }

    /// The number of those that a token goes through.
    pub fn active(&self) -> usize {
        self.routing.map_or(1, |routing| routing.active)
    }
}

stable_debug!(Ffn { neurons, activation, routing; predictor, shared });

/// What a neuron's gate passes through.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `max(x, 0)`.
    Relu,
    /// `max(x, 0)`, which the up product passes through too.
    DoubleRelu,
    /// `x` from a threshold up, and 0 below it.
    FatRelu {
        /// The least value that passes.
        threshold: f32,
    },
    /// `max(x - shift, 0)`.
    ShiftedRelu {
        /// What is subtracted first.
        shift: f32,
    },
    /// GELU, as approximated by a hyperbolic tangent.
    Gelu,
    /// `x / (1 + exp(-slope * x))`, with the up product raised by one. Both are clamped first.
    ClampedSilu {
        /// How sharply the gate opens.
        slope: f32,
        /// The most that a gate product counts as, and the most in magnitude that an up product does.
        limit: f32,
    },
    /// `max(x, 0)`, in experts that are read and computed whole.
    Reglu,
    /// There is no gate. A neuron's value is the square of `max(up, 0)`.
    SquaredRelu,
}

/// A model whose parameter is NaN is refused.
impl Eq for Activation {}

impl Activation {
    /// Whether a neuron is skipped when its gate gives an exact zero.
    pub fn is_sparse(self) -> bool {
        matches!(
            self,
            Self::Relu | Self::DoubleRelu | Self::FatRelu { .. } | Self::ShiftedRelu { .. }
        )
    }

    /// Whether neurons have a gate.
    pub fn is_gated(self) -> bool {
        self != Self::SquaredRelu
    }

    /// A neuron's first factor, from its gate product. NaN stays NaN.
    #[inline]
    pub fn of_gate(self, gate: f32) -> f32 {
        match self {
            Self::Silu => gate / (1.0 + libm::expf(-gate)),
            Self::Relu | Self::DoubleRelu | Self::Reglu => zero_below(0.0, gate),
            Self::SquaredRelu => 1.0,
            Self::FatRelu { threshold } => zero_below(threshold, gate),
            Self::ShiftedRelu { shift } => zero_below(0.0, gate - shift),
            Self::Gelu => gate / (1.0 + libm::expf(-ganglion_kernels::gelu_exponent(gate))),
            Self::ClampedSilu { slope, limit } => {
                let gate = if gate > limit { limit } else { gate };
                gate / (1.0 + libm::expf(-slope * gate))
            }
        }
    }

    /// A neuron's second factor, from its up product. NaN stays NaN.
    #[inline]
    pub fn of_up(self, up: f32) -> f32 {
        match self {
            Self::DoubleRelu => zero_below(0.0, up),
            Self::SquaredRelu => zero_below(0.0, up).powi(2),
            Self::ClampedSilu { limit, .. } if up.abs() > limit => limit.copysign(up) + 1.0,
            Self::ClampedSilu { .. } => up + 1.0,
            _ => up,
        }
    }
}

/// `f32::max` would turn a NaN into a number, and hide a damaged model.
#[inline]
fn zero_below(least: f32, value: f32) -> f32 {
    if value < least { 0.0 } else { value }
}

/// A small network for each expert, which scores its neurons: `second · relu(first · x + b1) + b2`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Predictor {
    /// The width between its two matrices.
    pub rank: usize,
    /// Which vector is its `x`.
    pub input: PredictorInput,
    /// A neuron is computed when its score is above this.
    pub threshold: f32,
    /// Whether it was added to the reference model. It then changes the logits, so it is opt-in.
    pub trained: bool,
}

impl Predictor {
    /// The kind that [`Pack::with_predictors`](crate::Pack::with_predictors) adds.
    pub const fn trained(rank: usize) -> Self {
        Self { rank, input: PredictorInput::Normed, threshold: 0.0, trained: true }
    }
}

/// What a [`Predictor`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PredictorInput {
    /// The residual stream, before the feed-forward norm.
    Residual,
    /// The feed-forward network's own input, after that norm.
    Normed,
}

/// A router, which chooses the highest-scoring experts and weights their outputs.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Routing {
    /// The number of experts.
    pub experts: usize,
    /// How many of them a token passes through.
    pub active: usize,
    /// Whether the chosen experts' weights are scaled to a sum of 1.
    pub normalize: bool,
    /// How scores become weights.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scoring: Scoring,
    /// Multiplies the chosen experts' weights.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scale: Option<f32>,
    /// What narrows the choice to some groups of experts first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: Option<ExpertGroups>,
    /// Whether it reads the residual stream as the layer gets it, without a norm. The experts can
    /// then be read from flash while the mixer runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before_mixer: bool,
}

/// Equal runs of experts. Only those in the groups whose two best scores add up highest are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ExpertGroups {
    /// The number of groups.
    pub count: usize,
    /// How many of them a token chooses from.
    pub active: usize,
}

impl ExpertGroups {
    /// The most groups that a router may have.
    pub const MOST: usize = 64;
}

stable_debug!(Routing { experts, active, normalize; scoring, scale, groups, before_mixer });

impl Routing {
    /// The usual router: a softmax over the chosen experts.
    pub(crate) const fn new(experts: usize, active: usize) -> Self {
        Self {
            experts,
            active,
            normalize: true,
            scoring: Scoring::Softmax,
            scale: None,
            groups: None,
            before_mixer: false,
        }
    }
}

/// How a router's scores become weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scoring {
    /// By a softmax over all the experts.
    #[default]
    Softmax,
    /// Each by its own sigmoid.
    Sigmoid,
}
