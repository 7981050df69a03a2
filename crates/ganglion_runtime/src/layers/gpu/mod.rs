//! The forward pass on a GPU, in the same graph as the CPU's.
//!
//! [`placement`] decides which parts of each layer run on the GPU in a step, and the CPU's systems skip
//! those. The systems here only record commands. The engine waits for the GPU only where activations have to
//! cross between the two processors. If they never do, a token takes one submission.
//!
//! ```text
//! begin_step ─► ( mix ─► a recurrence on the CPU ─► finish_mixer ─► clusters ─► merge )* ─► end_step
//! ```

mod feed_forward;
mod journal;
mod mixer;
mod placement;

use bevy_app::App;
use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Lease;
use ganglion_gpu::{
    Channel,
    kernels::{Multiply, Normalize},
};
use ganglion_model::Part;
use ganglion_trace::{span, stall};
use journal::Journal;

use super::{Mixing, attention, embed, head, logits, merge::merge, streams};
use crate::{
    compute::Compute,
    kv::KvCache,
    queues::{
        XpuQueue,
        gpu::{GpuQueue, Load, Offload, Operand},
    },
    schedule::{Layer, LayerSet, Token, TokenSet},
    step::{Batch, Heads, Logits},
    weights::{Model, Step, fixed::await_first_layer, neurons::count_neurons},
};

/// Adds its systems. With `cpu_routes`, something other than the model's own routers chooses or records
/// the experts, so those always run on the CPU.
pub(crate) fn plugin(app: &mut App, cpu_routes: bool) {
    use LayerSet::*;

    let begin = (placement::place_layers, begin_step)
        .chain()
        .after(embed::find_rotations)
        .after(await_first_layer);
    let end = (end_step, abandon_on_failure).chain().before(logits::score_vocabulary);
    app.insert_resource(placement::CpuRoutes(cpu_routes))
        .init_resource::<Journal>()
        .add_systems(Token, (begin.in_set(TokenSet::Embed), end.in_set(TokenSet::Logits)));
    let systems = (
        mixer::mix
            .before(attention::project)
            .before(head::enter_head)
            .before(Mixing::Streams)
            .in_set(Attention),
        mixer::finish_mixer
            .after(attention::add_output)
            .before(streams::read_for_ffn)
            .in_set(Attention),
        (feed_forward::merge, abandon_on_failure)
            .chain()
            .before(merge)
            .before(count_neurons)
            .in_set(Merge),
    );
    app.add_systems(Layer, systems);
}

/// Records the current layer's work.
#[derive(SystemParam)]
struct GpuStep<'w, 's> {
    step: Step<'w, 's>,
    compute: Res<'w, Compute>,
    queue: Single<'w, 's, &'static mut GpuQueue>,
}

impl<'w, 's> GpuStep<'w, 's> {
    fn layer(&mut self) -> Result<GpuLayer<'_>> {
        let (step, offload) = (&self.step, self.queue.get());
        let (model, rows, index) = (step.model()?, step.batch.rows(), step.batch.layer);
        let (hidden, epsilon) = (model.architecture.hidden, model.architecture.norm_eps);
        Ok(GpuLayer {
            offload,
            compute: &self.compute,
            model,
            fixed: step.fixed()?,
            batch: &step.batch,
            index,
            rows,
            hidden,
            epsilon,
        })
    }
}

struct GpuLayer<'a> {
    offload: &'a mut Offload,
    compute: &'a Compute,
    model: &'a Model,
    fixed: &'a [Option<Lease>],
    batch: &'a Batch,
    index: usize,
    rows: usize,
    hidden: usize,
    epsilon: f32,
}

impl GpuLayer<'_> {
    fn vector(&self, part: Part) -> Option<usize> {
        self.offload.activations.vector(self.index, part)
    }

    /// Multiplies `input` by one of the layer's matrices, and returns its number of rows: 0 if there is none.
    fn multiply(&mut self, part: Part, input: Operand, product: Multiply) -> usize {
        let Some(matrix) = self.model.layers[self.index].tensor(part) else { return 0 };
        self.offload.multiply((matrix, self.fixed), (input, self.rows), product);
        matrix.tensor.rows
    }

    /// A product that goes to `output`, with a `bias` if the layer has that.
    fn to(&self, output: usize, bias: Option<Part>) -> Multiply {
        Multiply { output, bias: bias.and_then(|bias| self.vector(bias)), ..Multiply::default() }
    }

    /// Normalises the residual stream into `output`, and says whether the layer has that `norm`.
    fn normalize(&mut self, norm: Part, output: Operand) -> bool {
        let (input, weights @ Some(_)) = (self.offload.activations.residual, self.vector(norm))
        else {
            return false;
        };
        let (len, epsilon) = (self.hidden, self.epsilon);
        self.offload.gpu.normalize(
            self.rows,
            Normalize {
                input,
                len,
                epsilon,
                weights,
                output: output.floats,
                rounded: Some(output.rounded),
            },
        );
        true
    }

    /// Normalises each run of `len` where it lies, in rows that are `width` wide, if the layer has that `norm`.
    fn renormalize(&mut self, norm: Part, at: usize, (len, width): (usize, usize)) {
        if let weights @ Some(_) = self.vector(norm) {
            let norm = Normalize {
                input: at,
                len,
                epsilon: self.epsilon,
                weights,
                output: at,
                rounded: None,
            };
            self.offload.gpu.normalize(self.rows * width / len, norm);
        }
    }

    /// Waits for some `rows`, each given as where they start and their width, and lets `read` see them.
    /// If the GPU has failed it is not called, and the step is abandoned when the layer ends.
    fn fetch<const N: usize>(&mut self, rows: [(usize, usize); N], read: impl FnOnce([&[f32]; N])) {
        let (gpu, count) = (&mut self.offload.gpu, self.rows);
        gpu.download(Channel::Results, rows.map(|(at, width)| at..at + count * width));
        let stall = stall!(self.compute.recorder, "accelerator", layer = self.index);
        _ = self.compute.pool.stall(|| gpu.wait_for(Channel::Results));
        drop(stall);
        _ = gpu.receive(Channel::Results, |mut all| {
            read(rows.map(|(_, width)| all.split_off(..count * width).unwrap_or_default()));
        });
    }
}

/// Uploads the step's RoPE tables, and any KV pages that the GPU lacks.
fn begin_step(
    mut step: GpuStep,
    heads: Res<Heads>,
    caches: Query<&KvCache>,
    mut journal: ResMut<Journal>,
) -> Result {
    let GpuLayer { offload, compute, model, batch, rows, .. } = step.layer()?;
    journal.restart(&mut offload.gpu);
    if batch.gpu_parts.iter().any(|parts| parts.mixer) {
        let _span = span!(compute.recorder, "mirror pages");
        let stride = attention::rotation_width(&model.architecture.ropes);
        offload.gpu.write(offload.activations.rotations, heads.rotations.rows(rows, stride));
    }
    offload.mirror_pages((model, compute), batch, &caches)
}

/// Computes the logits if they are placed on the GPU, and downloads the step's keys and values.
fn end_step(
    mut step: GpuStep,
    mut journal: ResMut<Journal>,
    mut logits: ResMut<Logits>,
    mut caches: Query<&mut KvCache>,
    queue: Single<&XpuQueue, With<GpuQueue>>,
) -> Result {
    let mut layer = step.layer()?;
    let (model, batch, vocab) = (layer.model, layer.batch, layer.model.architecture.vocab);
    journal.send(&mut layer, &mut caches)?;
    let at = &layer.offload.activations;
    let (normed, output, most) =
        (at.normed, at.logits, at.rows.min(at.sizes.downloads[Channel::Results as usize] / vocab));
    let weights = at.vector(model.layers.len(), Part::FinalNorm);
    let norm = Normalize {
        input: at.residual,
        len: layer.hidden,
        epsilon: layer.epsilon,
        weights,
        output: normed.floats,
        rounded: Some(normed.rounded),
    };
    let outputs = if batch.gpu_logits { &batch.outputs[..] } else { &[] };
    for (picked, logits) in outputs
        .chunks(most.max(1))
        .zip(logits.0.rows_mut(outputs.len(), vocab).chunks_mut(most.max(1) * vocab))
    {
        layer.rows = picked.len();
        layer.offload.gpu.normalize_picked(picked, norm);
        layer.offload.multiply(
            (&model.output, layer.fixed),
            (normed, layer.rows),
            layer.to(output, None),
        );
        layer.fetch([(output, vocab)], |[all]| logits.copy_from_slice(all));
    }
    journal.receive(&mut layer, &mut caches)?;
    layer.offload.mirror.settle(model, batch, &caches.as_readonly())?;

    let macs = |rows: usize| Load::of([model.output.tensor]).for_rows(rows as f64).macs as u64;
    layer.offload.options.status.count(macs(outputs.len()), macs(batch.outputs.len()));
    layer.offload.options.status.set_submissions(layer.offload.gpu.submissions());
    queue.add_busy(layer.offload.gpu.take_busy_time());
    Ok(())
}

/// Abandons the step if the GPU has failed in it.
fn abandon_on_failure(mut batch: ResMut<Batch>, mut queue: Single<&mut GpuQueue>) {
    if queue.get().report_failure() && !batch.gpu_parts.is_empty() {
        batch.runs.clear();
    }
}
