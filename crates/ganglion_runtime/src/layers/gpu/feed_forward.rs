//! What surrounds a layer's clusters on the GPU: its router, its shared expert, and the merge.

use bevy_ecs::prelude::*;
use ganglion_gpu::kernels::{Activate, Add, Function, Route, Weigh};
use ganglion_model::{Part, Scoring};

use super::{GpuLayer, GpuStep};
use crate::{
    error::Error,
    queues::gpu::Load,
    step::{Fault, Heads, Residual, Routes, Sums},
    usage::Counters,
};

impl GpuLayer<'_> {
    /// Chooses each row's experts, if the layer has a router.
    pub(super) fn route(&mut self) {
        let Some(routing) = self.model.layers[self.index].spec.ffn.routing else { return };
        let at = &self.offload.activations;
        let (normed, scratch, scores, choices, weights) =
            (at.normed, at.scratch, at.scores, at.choices, at.weights);
        let has_norm = self.normalize(Part::RouterNorm, scratch);
        if has_norm {
            let scale = (self.hidden as f32).sqrt().recip();
            self.offload.gpu.add(
                self.rows,
                Add {
                    sums: scratch.floats,
                    keep: 0.0,
                    scale,
                    ..Add::of(scratch.floats, self.hidden)
                },
            );
        }
        self.multiply(
            Part::Router,
            if has_norm { scratch } else { normed },
            self.to(scores, Some(Part::RouterBias)),
        );
        let route = Route {
            scores,
            experts: routing.experts,
            chosen: routing.active,
            is_sigmoid: routing.scoring == Scoring::Sigmoid,
            normalizes: routing.normalize,
            choice_bias: self.vector(Part::ChoiceBias),
            expert_scales: self.vector(Part::ExpertScale),
            scale: routing.scale.unwrap_or(1.0),
            choices,
            weights,
        };
        self.offload.gpu.route(self.rows, route);
    }

    /// Leaves the shared expert's output in `output`, if the layer has one.
    pub(super) fn compute_shared(&mut self) {
        let (ffn, rows, hidden) = (self.model.layers[self.index].spec.ffn, self.rows, self.hidden);
        let Some(len) = ffn.shared else { return };
        let at = &self.offload.activations;
        let (normed, scratch, neurons, partners, output, scores) =
            (at.normed, at.scratch, at.neurons, at.ups, at.output, at.scores);
        let input = if self.normalize(Part::SharedNorm, scratch) { scratch } else { normed };
        self.multiply(Part::SharedGate, input, self.to(neurons.floats, None));
        self.multiply(Part::SharedUp, input, self.to(partners, None));
        let function = Function::Neuron(ffn.activation);
        self.offload.gpu.activate(
            rows,
            Activate { function, values: neurons.floats, partners, len, rounded: neurons.rounded },
        );
        self.multiply(Part::SharedDown, neurons, self.to(output, None));
        if let Some(vector) = self.vector(Part::SharedWeight) {
            self.offload
                .gpu
                .weigh(rows, Weigh { input: input.floats, vector, len: hidden, output: scores });
            self.offload.gpu.add(
                rows,
                Add { sums: output, keep: 0.0, weights: Some(scores), ..Add::of(output, hidden) },
            );
        }
        self.renormalize(Part::PostSharedNorm, output, (hidden, hidden));
    }

    /// The sum over each row's routes of what the GPU's clusters gave.
    fn routed_sum(&self) -> Add {
        let (ffn, at) = (self.model.layers[self.index].spec.ffn, &self.offload.activations);
        // A dense layer that the CPU has not routed has no weights.
        let weights = (ffn.routing.is_some() || !self.batch.on_gpu().router).then_some(at.weights);
        Add { routes: ffn.active(), weights, ..Add::of(at.expert_outputs, self.hidden) }
    }

    /// Adds the clusters' outputs to the residual stream, as the CPU's merge and `finish_layer` would.
    /// `scratch` has the CPU's sum of its own if it computed any.
    fn merge(&mut self, on_gpu: bool, on_cpu: bool) {
        let (layer, rows, hidden) = (&self.model.layers[self.index], self.rows, self.hidden);
        let at = &self.offload.activations;
        let (residual, sum, shared) = (at.residual, at.scratch.floats, at.output);
        let keep = layer.vector(Part::LayerScale).first().copied().unwrap_or(1.0);
        let scale = keep * self.model.architecture.residual_scale;
        let routed =
            Add { routes: if on_gpu { layer.spec.ffn.active() } else { 0 }, ..self.routed_sum() };
        let has_norms = layer.has(Part::PostExpertsNorm) || layer.has(Part::PostFfnNorm);
        if !on_cpu && !has_norms && layer.spec.ffn.shared.is_none() {
            return self.offload.gpu.add(rows, Add { sums: residual, keep, scale, ..routed });
        }
        self.offload.gpu.add(rows, Add { sums: sum, keep: f32::from(on_cpu), ..routed });
        self.renormalize(Part::PostExpertsNorm, sum, (hidden, hidden));
        if layer.spec.ffn.shared.is_some() {
            self.offload.gpu.add(rows, Add { sums: sum, ..Add::of(shared, hidden) });
        }
        self.renormalize(Part::PostFfnNorm, sum, (hidden, hidden));
        self.offload.gpu.add(rows, Add { sums: residual, keep, scale, ..Add::of(sum, hidden) });
    }
}

/// Gathers both processors' sums on the one that merges, and moves the residual stream to the one that needs it next.
pub(super) fn merge(
    mut step: GpuStep,
    (routes, sums, fault): (Res<Routes>, Res<Sums>, Res<Fault>),
    mut heads: ResMut<Heads>,
    mut residual: ResMut<Residual>,
    mut counters: Query<&mut Counters>,
) -> Result {
    let mut layer = step.layer()?;
    let (&GpuLayer { compute, model, batch, index, rows, hidden, .. }, parts) =
        (&layer, layer.batch.on_gpu());
    let (outcome, at) = (layer.offload.clusters.take_outcome(), &layer.offload.activations);
    let (scratch, own_residual) = (at.scratch.floats, at.residual);
    if parts.merge {
        let on_cpu = outcome.on_cpu || !parts.clusters && !routes.choices.is_empty();
        if on_cpu {
            compute.pool.for_each(
                heads.output.bands_mut(rows, hidden).enumerate(),
                |(band, output)| {
                    output.fill(0.0);
                    sums.drain(compute.kernels, band, 1.0, output);
                },
            );
            layer.offload.gpu.write(scratch, heads.output.rows(rows, hidden));
        }
        layer.merge(outcome.on_gpu, on_cpu);
        let stays = if index + 1 < model.layers.len() {
            batch.on_gpu_at(index + 1).mixer
        } else {
            batch.gpu_logits
        };
        if !stays {
            layer.fetch([(own_residual, hidden)], |[all]| {
                residual.0.rows_mut(rows, hidden).copy_from_slice(all);
            });
        } else if !batch.is_decode {
            layer.offload.gpu.submit();
        }
    } else if outcome.on_gpu {
        let routed = Add { sums: scratch, keep: 0.0, ..layer.routed_sum() };
        layer.offload.gpu.add(rows, routed);
        layer.fetch([(scratch, hidden)], |[all]| {
            if !sums.add_rows(compute, all, hidden) {
                fault.raise(Error::NotFinite);
            }
        });
    }

    // Count the layer's work, in multiply-adds.
    let ffn = model.layers[index].spec.ffn;
    let routes = if parts.router { rows * ffn.active() } else { routes.choices.len() };
    let clusters =
        (routes * ffn.neurons * hidden * if ffn.activation.is_gated() { 3 } else { 2 }) as f64;
    let fixed = Load::of(model.layers[index].matrices()).for_rows(rows as f64).macs;
    let own_fixed = if parts.mixer {
        layer.offload.support[index].fixed_load().for_rows(rows as f64).macs
    } else {
        0.0
    };
    let own = own_fixed + if parts.router { clusters } else { outcome.gpu_macs };
    layer.offload.options.status.count(own as u64, (fixed + clusters) as u64);
    if let Some(first) = layer
        .offload
        .support
        .get(index)
        .and_then(|it| it.clusters.first())
        .filter(|_| parts.router && !parts.streams_all)
    {
        // Which experts the GPU chose is not known here, so their number is its upper bound.
        let used = (routes.min(ffn.experts()) * layer.offload.support[index].clusters.len()
            / ffn.experts()) as u64;
        let mut counters = counters.get_mut(batch.model)?;
        (counters.lookups, counters.hits) = (counters.lookups + used, counters.hits + used);
        counters.weight_bytes += used * first.extent.len;
    }
    Ok(())
}
