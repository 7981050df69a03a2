//! A layer's feed-forward network, which is either dense or a mixture of experts.

use serde::{Deserialize, Serialize};

use super::{is_default, stable_debug};

/// A gated feed-forward network, `down · (activation(gate · x) * (up · x))`, or a mixture of such experts.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Ffn {
    /// The number of neurons in each expert, or zero if the layer has no feed-forward network.
    pub neurons: usize,
    /// The activation function, applied to the gate's output.
    pub activation: Activation,
    /// How experts are chosen. A dense layer has none, and counts as one expert.
    pub routing: Option<Routing>,
    /// The predictor that selects which neurons to compute. Only a [sparse](Activation::is_sparse) layer has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predictor: Option<Predictor>,
    /// The number of neurons in the shared expert, if there is one. Every token passes through it in addition
    /// to the routed experts, so it is among the fixed weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<usize>,
}

impl Ffn {
    /// The value for a layer that has no feed-forward network.
    pub(crate) const ABSENT: Self = Self {
        neurons: 0,
        activation: Activation::Silu,
        routing: None,
        predictor: None,
        shared: None,
    };

    /// Whether the layer has only a mixer, and no feed-forward network.
    pub const fn is_absent(&self) -> bool {
        self.neurons == 0
    }

    /// The number of experts, which is 1 in a dense layer.
    pub fn experts(&self) -> usize {
        self.routing.map_or(1, |routing| routing.experts)
    }

    /// The number of experts that each token is routed to.
    pub fn active(&self) -> usize {
        self.routing.map_or(1, |routing| routing.active)
    }
}

stable_debug!(Ffn { neurons, activation, routing; predictor, shared });

/// The activation function of a feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `max(x, 0)`.
    Relu,
    /// dReLU: `max(x, 0)`, applied to both the gate and the up projection.
    DoubleRelu,
    /// `x` from a threshold up, and 0 below it.
    FatRelu {
        /// The smallest value that is not zeroed.
        threshold: f32,
    },
    /// `max(x - shift, 0)`.
    ShiftedRelu {
        /// The amount subtracted before the ReLU.
        shift: f32,
    },
    /// GELU, as approximated by a hyperbolic tangent.
    Gelu,
    /// `x / (1 + exp(-slope * x))`, with 1 added to the up projection. Both projections are clamped first.
    ClampedSilu {
        /// How sharply the gate opens.
        slope: f32,
        /// The upper bound on the gate projection, and on the magnitude of the up projection.
        limit: f32,
    },
    /// `max(x, 0)`, but not treated as sparse: experts are read and computed whole.
    Reglu,
    /// There is no gate. A neuron's value is the square of `max(up, 0)`.
    SquaredRelu,
}

/// This is valid because validation rejects a NaN parameter.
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

    /// Applies the activation to a neuron's gate projection. NaN stays NaN.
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

    /// Transforms a neuron's up projection, giving the factor that multiplies the activated gate. NaN stays NaN.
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

/// `f32::max` would turn a NaN into a number, and hide a corrupt model.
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
    /// Whether it was trained separately and added to the pack. Such a predictor changes the logits, so it is opt-in.
    pub trained: bool,
}

impl Predictor {
    /// A predictor of the kind that [`Pack::with_predictors`](crate::Pack::with_predictors) adds.
    pub const fn trained(rank: usize) -> Self {
        Self { rank, input: PredictorInput::Normed, threshold: 0.0, trained: true }
    }
}

/// The input of a [`Predictor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PredictorInput {
    /// The residual stream, before the feed-forward norm.
    Residual,
    /// The feed-forward network's own input, after the feed-forward norm.
    Normed,
}

/// A router, which chooses the highest-scoring experts and weights their outputs.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Routing {
    /// The number of experts.
    pub experts: usize,
    /// The number of experts that each token is routed to.
    pub active: usize,
    /// Whether the chosen experts' weights are scaled to a sum of 1.
    pub normalize: bool,
    /// How scores become weights.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scoring: Scoring,
    /// Multiplies the chosen experts' weights.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scale: Option<f32>,
    /// Grouped routing, which first narrows the choice to the best groups of experts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: Option<ExpertGroups>,
    /// Whether the router reads the layer's input, without a norm. The experts can then be read from flash
    /// while the mixer runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before_mixer: bool,
}

/// Equal groups of consecutive experts. A group's score is the sum of its two best experts' scores, and
/// experts are chosen only from the top groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ExpertGroups {
    /// The number of groups.
    pub count: usize,
    /// The number of top groups that a token chooses its experts from.
    pub active: usize,
}

impl ExpertGroups {
    /// The maximum number of groups.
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
    /// By a sigmoid of each score.
    Sigmoid,
}
