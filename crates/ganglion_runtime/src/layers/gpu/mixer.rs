//! A mixer on the GPU: all of attention, or the matrices on either side of a recurrence.

use bevy_ecs::prelude::*;
use ganglion_gpu::kernels::{Activate, Add, Attend, Function, Multiply, Normalize, Rotate, Store};
use ganglion_model::{Attention, KvSource, Mixer, Part};
use ganglion_plan::StateShape;
use ganglion_trace::span;

use super::{GpuLayer, GpuStep, journal::Journal};
use crate::{
    kv::KvCache,
    layers::attention::{rotation_range, rotation_width},
    step::{Heads, Normed, Residual},
    weights::RECURRENT_INPUTS,
};

/// Takes the residual stream as far as attention's mixed values, or a recurrence's channels.
pub(super) fn mix(
    mut step: GpuStep,
    residual: Res<Residual>,
    heads: ResMut<Heads>,
    mut journal: ResMut<Journal>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let mut layer = step.layer()?;
    let (spec, batch, rows) = (layer.model.layers[layer.index].spec, layer.batch, layer.rows);
    if !batch.on_gpu().mixer {
        // The CPU may be about to attend to keys that the GPU has computed.
        if spec.mixer.attention().is_some_and(|it| it.cached_heads() == 0) {
            journal.send(&mut layer, &mut caches)?;
            journal.receive(&mut layer, &mut caches)?;
        }
        return Ok(());
    }
    let _span = span!(layer.compute.recorder, "record mixer", layer = layer.index, rows = rows);
    let at = &layer.offload.activations;
    let (normed, channels, gates, own_residual) = (at.normed, at.channels, at.gates, at.residual);
    if layer.index == 0 || !batch.on_gpu_at(layer.index - 1).merge {
        layer.offload.gpu.write(own_residual, residual.0.rows(rows, layer.hidden));
    }
    layer.normalize(Part::MixerNorm, normed);

    if let Mixer::Attention(attention) = spec.mixer {
        let width = attention.cached_heads() * attention.head_dim;
        let keys = (width > 0)
            .then(|| journal.reserve(2 * rows * width, &mut layer, &mut caches))
            .transpose()?;
        layer.attend(&attention, keys)?;
    } else if let Some(StateShape { projected: stride, .. }) =
        StateShape::of(spec.mixer, layer.hidden)
    {
        let mut output = channels;
        for part in RECURRENT_INPUTS {
            output +=
                layer.multiply(part, normed, Multiply { output, stride, ..Multiply::default() });
        }
        let width = layer.multiply(Part::MixerGate, normed, layer.to(gates, None));
        let heads = heads.into_inner();
        layer.fetch([(channels, stride), (gates, width)], |[channels, gates]| {
            heads.channels.rows_mut(rows, stride).copy_from_slice(channels);
            heads.mixed.values.rows_mut(rows, width).copy_from_slice(gates);
        });
    }
    Ok(())
}

impl GpuLayer<'_> {
    /// Leaves the mixed values rounded. New `keys`, if the layer has its own, go where the journal says.
    fn attend(&mut self, attention: &Attention, keys: Option<usize>) -> Result {
        let (&Attention { heads, kv_heads, head_dim, scale, window, temperature, .. }, rows) =
            (attention, self.rows);
        let at = &self.offload.activations;
        let (normed, queries, gates, mixed) = (at.normed, at.queries, at.gates, at.mixed);
        let owner = if let KvSource::Layer(source) = attention.kv { source } else { self.index };
        let cache =
            self.offload.mirror.buffers[owner].ok_or("a layer has no KV cache on the GPU")?;
        let kind = self.model.layers[owner].kv.kind as usize;

        self.multiply(Part::Query, normed, self.to(queries, Some(Part::QueryBias)));
        self.finish_heads(attention, (queries, heads), Part::QueryNorm);
        if let Some(keys) = keys {
            let (len, values) = (kv_heads * head_dim, keys + rows * kv_heads * head_dim);
            self.multiply(Part::Key, normed, self.to(keys, Some(Part::KeyBias)));
            self.multiply(Part::Value, normed, self.to(values, Some(Part::ValueBias)));
            if attention.kv == KvSource::Key {
                self.offload.gpu.add(rows, Add { sums: values, keep: 0.0, ..Add::of(keys, len) });
            }
            if attention.normalize_values {
                let norm = Normalize {
                    input: values,
                    len: head_dim,
                    epsilon: self.epsilon,
                    output: values,
                    ..Normalize::default()
                };
                self.offload.gpu.normalize(rows * kv_heads, norm);
            }
            self.finish_heads(attention, (keys, kv_heads), Part::KeyNorm);
            self.offload.gpu.store(
                cache,
                &self.offload.mirror.sequences[kind],
                Store { keys, values, kv_heads, head_dim },
            );
        }

        let (temperature_rate, temperature_period) =
            temperature.map_or((0.0, 1), |it| (it.rate, it.period));
        let (sinks, output) = (self.vector(Part::Sinks), mixed.floats);
        let attend = Attend {
            queries,
            heads,
            kv_heads,
            head_dim,
            scale,
            window,
            sinks,
            temperature_rate,
            temperature_period,
            output,
        };
        self.offload.gpu.attend(cache, &self.offload.mirror.sequences[kind], attend);
        let is_gated = self.multiply(Part::MixerGate, normed, self.to(gates, None)) > 0;
        let function = if is_gated { Function::Gate } else { Function::Identity };
        self.offload.gpu.activate(
            rows,
            Activate {
                function,
                values: output,
                partners: gates,
                len: heads * head_dim,
                rounded: mixed.rounded,
            },
        );
        Ok(())
    }

    /// Gives rows of this many `heads` of queries or keys their norm and their rotation.
    fn finish_heads(
        &mut self,
        &Attention { head_dim, rope, .. }: &Attention,
        (values, heads): (usize, usize),
        norm: Part,
    ) {
        self.renormalize(norm, values, (head_dim, heads * head_dim));
        let ropes = &self.model.architecture.ropes;
        let (own, stride) = (rotation_range(ropes, rope), rotation_width(ropes));
        let rotations = self.offload.activations.rotations + own.start;
        self.offload.gpu.rotate(
            self.rows,
            Rotate { values, heads, head_dim, pairs: own.len() / 2, rotations, stride },
        );
    }
}

/// Projects the mixed values into the residual stream, and normalises that for the clusters. They are
/// then routed on the GPU, or else the CPU gets both.
pub(super) fn finish_mixer(
    mut step: GpuStep,
    heads: Res<Heads>,
    mut residual: ResMut<Residual>,
    mut normed: ResMut<Normed>,
) -> Result {
    let mut layer = step.layer()?;
    let (parts, &GpuLayer { compute, model, rows, hidden, .. }) = (layer.batch.on_gpu(), &layer);
    if !parts.mixer {
        return Ok(());
    }
    let (mixer, at) = (model.layers[layer.index].spec.mixer, &layer.offload.activations);
    let (mixed, output, sums, own_normed) = (at.mixed, at.output, at.residual, at.normed);
    if let len @ 1.. = mixer.width(hidden) {
        if mixer.attention().is_none() {
            layer.offload.gpu.write(mixed.floats, heads.mixed.values.rows(rows, len));
            layer.offload.gpu.activate(
                rows,
                Activate {
                    values: mixed.floats,
                    len,
                    rounded: mixed.rounded,
                    ..Activate::default()
                },
            );
        }
        layer.multiply(Part::MixerOutput, mixed, layer.to(output, Some(Part::MixerOutputBias)));
        layer.renormalize(Part::PostMixerNorm, output, (hidden, hidden));
        layer.offload.gpu.add(
            rows,
            Add { sums, scale: model.architecture.residual_scale, ..Add::of(output, hidden) },
        );
    }
    layer.normalize(Part::FfnNorm, own_normed);
    if !parts.router {
        layer.fetch([(sums, hidden), (own_normed.floats, hidden)], |[sums, values]| {
            residual.0.rows_mut(rows, hidden).copy_from_slice(sums);
            compute.round_all(values, hidden, &mut normed.0);
        });
    }
    if parts.merge {
        layer.compute_shared();
    }
    if parts.router {
        layer.route();
    }
    Ok(())
}
