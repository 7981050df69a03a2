//! RoPE's settings, boiled down to a frequency for each pair.
//!
//! The arithmetic is in `f32` wherever that of `transformers` is, since the error in an angle grows
//! with the position. Powers and logarithms come from `libm`, so that every system writes the same
//! pack.

use std::f64::consts::TAU;

use super::settings::{Dialect, Key, Settings};
use crate::{Result, Rope};

const THETA: Key = Key("rope_theta", "rope.freq_base");
const KIND: Key = Key("rope_type", "rope.scaling.type");
pub(super) const FACTOR: Key = Key("factor", "rope.scaling.factor");
const PARTIAL: Key = Key("partial_rotary_factor", "");
pub(super) const LOG_MULTIPLIER: Key = Key("", "rope.scaling.yarn_log_multiplier");
pub(super) const TURNED: Key = Key("", "rope.dimension_count");
pub(super) const ORIGINAL_CONTEXT: Key =
    Key("original_max_position_embeddings", "rope.scaling.original_context_length");

/// `is_partial` is for a family whose reference implementation can rotate only the start of a head. Such
/// models also use three position ids for images, but all three are equal for text.
pub(super) fn describe(
    model: &Settings,
    head_dim: usize,
    context: usize,
    is_partial: bool,
) -> Result<Rope> {
    let rope = &rope_settings(model)?;
    let kind_key = kind_key(rope);
    let kinds = ["default", "none", "linear", "llama3", "yarn", "proportional"];
    rope.only(kind_key, |kind| kinds.iter().any(|known| kind == known))?;
    let unstated = if rope.dialect == Dialect::Gguf { "linear" } else { "default" };
    let kind = rope.text(kind_key)?.unwrap_or(unstated);

    rope.refuse(&[Key("full_attention", "")])?;
    let share = rope.number(PARTIAL)?.or(model.number(PARTIAL)?).unwrap_or(1.0);
    let turned = rope.size(TURNED)?.unwrap_or((head_dim as f64 * share) as usize);
    if !is_partial && kind != "proportional" {
        model.only(PARTIAL, |share| share.as_f64() == Some(1.0))?;
        rope.only(PARTIAL, |share| share.as_f64() == Some(1.0))?;
        rope.only(TURNED, |dims| dims == head_dim)?;
        rope.refuse(&[Key("mrope_section", "rope.dimension_sections")])?;
    }
    let dims = if kind == "proportional" { head_dim } else { turned };
    if dims % 2 == 1 || turned > head_dim {
        model.check(Err(format!(
            "the head size is {head_dim}, and RoPE cannot rotate {turned} values"
        )))?;
    }

    let theta = rope.number(THETA)?.or(model.number(THETA)?).unwrap_or(10_000.0);
    let original = model.size(ORIGINAL_CONTEXT)?.or(rope.size(ORIGINAL_CONTEXT)?);
    let original = original.unwrap_or(context) as f64;
    let factor = rope.factor(FACTOR)?.or(rope.factor(Key("", "rope.scale_linear"))?);
    // The inverse of each pair's frequency.
    let periods = (0..dims / 2).map(|pair| {
        let exponent = (2 * pair) as f32 / dims as f32;
        libm::pow(f64::from(theta as f32), f64::from(exponent)) as f32
    });

    let (frequencies, magnitude) = match (kind, factor) {
        ("linear", Some(factor)) => (periods.map(|p| p.recip() / factor as f32).collect(), 1.0),
        // The whole head's frequencies, of which only the highest are kept.
        ("proportional", _) => {
            let kept = periods.take(turned / 2).map(|p| p.recip() / factor.unwrap_or(1.0) as f32);
            (kept.chain(std::iter::repeat(0.0)).take(dims / 2).collect(), 1.0)
        }
        ("llama3", _) => (llama3(rope, periods, original)?, 1.0),
        ("yarn", _) => {
            let factor = factor.unwrap_or(context as f64 / original);
            (yarn(rope, periods, theta, original, factor)?, yarn_magnitude(rope, factor)?)
        }
        _ => (periods.map(f32::recip).collect(), 1.0),
    };
    let magnitude = magnitude * rope.factor(Key("", "rope.scaling.attn_factor"))?.unwrap_or(1.0);
    Ok(Rope { frequencies, magnitude: magnitude as f32 })
}

/// A RoPE with no rotation, for attention without positional encoding.
pub(super) fn still() -> Rope {
    Rope { frequencies: vec![0.0], magnitude: 1.0 }
}

/// YaRN's `mscale` at this `rate`, which is 1 for a model without YaRN.
pub(super) fn mscale(model: &Settings, rate: f64) -> Result<f64> {
    let rope = &rope_settings(model)?;
    let factor =
        rope.factor(FACTOR)?.filter(|_| rope.get(kind_key(rope)).is_some_and(|it| it == "yarn"));
    Ok(growth(factor.unwrap_or(1.0), rate))
}

fn growth(factor: f64, rate: f64) -> f64 {
    0.1 * rate * libm::log(factor.max(1.0)) + 1.0
}

fn kind_key(rope: &Settings) -> Key {
    if rope.get(KIND).is_some() { KIND } else { Key("type", "") }
}

/// `config.json` keeps them in an object, under either of two names.
pub(super) fn rope_settings(model: &Settings) -> Result<Settings> {
    if model.dialect == Dialect::Gguf {
        return Ok(model.clone());
    }
    let scaling = model.object(Key("rope_scaling", ""))?.filter(|values| !values.is_empty());
    let values = scaling.or(model.object(Key("rope_parameters", ""))?).cloned().unwrap_or_default();
    Ok(model.within(values))
}

/// Slows the pairs that turn least within the original context, and blends those in between.
fn llama3(rope: &Settings, periods: impl Iterator<Item = f32>, original: f64) -> Result<Vec<f32>> {
    let required = |key| rope.number(key)?.ok_or_else(|| rope.lacks(key));
    let factor = required(FACTOR)? as f32;
    let low = required(Key("low_freq_factor", ""))?;
    let high = required(Key("high_freq_factor", ""))?;
    let scale = |frequency: f32| {
        let wavelength = TAU as f32 / frequency;
        if wavelength > (original / low) as f32 {
            frequency / factor
        } else if wavelength < (original / high) as f32 {
            frequency
        } else {
            let kept = (original as f32 / wavelength - low as f32) / (high - low) as f32;
            (1.0 - kept) * frequency / factor + kept * frequency
        }
    };
    Ok(periods.map(f32::recip).map(scale).collect())
}

/// Like [`llama3`], but blends by a pair's index.
fn yarn(
    rope: &Settings,
    periods: impl ExactSizeIterator<Item = f32>,
    theta: f64,
    original: f64,
    factor: f64,
) -> Result<Vec<f32>> {
    let dims = 2.0 * periods.len() as f64;
    let pair_turning = |key, default| -> Result<f64> {
        let turns = rope.number(key)?.filter(|&turns| turns != 0.0).unwrap_or(default);
        Ok(dims * libm::log(original / (turns * TAU)) / (2.0 * libm::log(theta)))
    };
    let mut low = pair_turning(Key("beta_fast", "rope.scaling.yarn_beta_fast"), 32.0)?;
    let mut high = pair_turning(Key("beta_slow", "rope.scaling.yarn_beta_slow"), 1.0)?;
    if rope.flag(Key("truncate", "rope.scaling.yarn_truncate"))?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(dims - 1.0));
    let span = if low == high { 0.001 } else { (high - low) as f32 };
    let scale = |(pair, period): (usize, f32)| {
        let kept = 1.0 - ((pair as f32 - low as f32) / span).clamp(0.0, 1.0);
        (factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
    };
    Ok(periods.enumerate().map(scale).collect())
}

fn yarn_magnitude(rope: &Settings, factor: f64) -> Result<f64> {
    rope.refuse(&[LOG_MULTIPLIER])?;
    for key in ["rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor"] {
        rope.only(Key("", key), |value| value.as_f64() == Some(1.0))?;
    }
    let growth = |rate| growth(factor, rate);
    let rates = (rope.number(Key("mscale", ""))?, rope.number(Key("mscale_all_dim", ""))?);
    Ok(rope.number(Key("attention_factor", ""))?.unwrap_or(match rates {
        (Some(rate), Some(all_dims)) if rate * all_dims != 0.0 => growth(rate) / growth(all_dims),
        _ => growth(1.0),
    }))
}
