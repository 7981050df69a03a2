//! Mamba-2's mixer, which Granite 4 and Nemotron-H share.

use super::{Dialect, Form, Names, Settings, settings::Key};
use crate::{Mamba, Part, Result};

/// Its tensors in GGUF.
pub(super) const TENSORS: Names = &[
    ("ssm_in.weight", &[Part::MixerGate, Part::MixerInput]),
    ("ssm_conv1d.weight", &[Part::Convolution]),
    ("ssm_conv1d.bias", &[Part::ConvolutionBias]),
    ("ssm_dt.bias", &[Part::DecayBias]),
    ("ssm_a", &[Part::DecayScale]),
    ("ssm_d", &[Part::Skip]),
    ("ssm_norm.weight", &[Part::StateNorm]),
    ("ssm_out.weight", &[Part::MixerOutput]),
];

/// Its tensors in a checkpoint that has them under this name.
macro_rules! tensors {
    ($module:literal) => {
        &[
            (concat!($module, ".in_proj.weight"), &[Part::MixerGate, Part::MixerInput]),
            (concat!($module, ".conv1d.weight"), &[Part::Convolution]),
            (concat!($module, ".conv1d.bias"), &[Part::ConvolutionBias]),
            (concat!($module, ".dt_bias"), &[Part::DecayBias]),
            (concat!($module, ".A_log"), &[Part::DecayScale]),
            (concat!($module, ".D"), &[Part::Skip]),
            (concat!($module, ".norm.weight"), &[Part::StateNorm]),
            (concat!($module, ".out_proj.weight"), &[Part::MixerOutput]),
        ]
    };
}
pub(super) use tensors;

/// GGUF has the decay as it is used.
pub(super) fn form(part: Part, dialect: Dialect) -> Form {
    let is_logarithm = part == Part::DecayScale && dialect == Dialect::Transformers;
    Form { value: is_logarithm.then_some(|log| -libm::expf(log)), ..Form::default() }
}

pub(super) fn options(settings: &Settings, part: Part) -> Result<Option<Option<bool>>> {
    Ok(match part {
        Part::ConvolutionBias => Some(settings.flag(Key("mamba_conv_bias", ""))?),
        // Attention has none, though the names give Mamba's.
        Part::MixerGate => Some(None),
        _ => None,
    })
}

/// The settings are under Granite's names. `width` is that of all the heads, which GGUF states.
pub(super) fn describe(settings: &Settings, width: impl Fn(usize) -> usize) -> Result<Mamba> {
    settings.refuse(&[Key("mamba_proj_bias", "")])?;
    // Python's infinity is no number in JSON.
    settings
        .only(Key("time_step_limit", ""), |it| it[0].as_f64() == Some(0.0) && !it[1].is_number())?;
    let heads = settings.size_or(Key("mamba_n_heads", "ssm.time_step_rank"), 128)?;
    let width = settings.size(Key("", "ssm.inner_size"))?.unwrap_or_else(|| width(heads));
    Ok(Mamba {
        heads,
        head_dim: width / heads.max(1),
        groups: settings.size_or(Key("mamba_n_groups", "ssm.group_count"), 1)?,
        state_dim: settings.size_or(Key("mamba_d_state", "ssm.state_size"), 256)?,
        taps: settings.size_or(Key("mamba_d_conv", "ssm.conv_kernel"), 4)?,
    })
}
