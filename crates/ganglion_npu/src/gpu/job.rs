//! A job as one submission: its inputs are rounded, and then each cluster that a row needs has a
//! product for its gate and its up matrix, an activation, and a product that adds to the outputs.

use bytemuck::{Pod, Zeroable, cast_slice};
use ganglion_kernels::{InputBlock, PANEL_ROWS};
use ganglion_model::{Activation, Tensor};
use wgpu::{BindGroup, BindingResource, Buffer, BufferBinding, BufferSize, BufferUsages};

use super::{
    Loaded,
    device::Device,
    pipelines::{Pipelines, bind},
};
use crate::{Error, Job};

/// The most rows in a submission.
pub const ROWS: usize = 32;
/// `TILE` in multiply.wgsl, and the size of a workgroup in activations.wgsl.
const TILE: u32 = 8;
const RUNS_IN_A_GROUP: u32 = 32;
/// The size of `Rounded` in job.wgsl.
const ROUNDED_BYTES: usize = 48;

/// The settings of one dispatch, which job.wgsl explains.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Dispatch {
    rows: [u32; ROWS],
    row_count: u32,
    cols: u32,
    outputs: u32,
    input_at: u32,
    rounded_at: u32,
    output_at: u32,
    accumulate: u32,
    matrix_at: u32,
    up_at: u32,
    scales_at: u32,
    scales_stride: u32,
    activation: u32,
    threshold: f32,
    /// To 256 bytes, the strictest alignment that a device asks of a uniform.
    padding: [u32; 19],
}

impl Dispatch {
    fn for_rows(rows: impl Iterator<Item = usize>) -> Self {
        let mut dispatch = Self::zeroed();
        for (place, row) in dispatch.rows.iter_mut().zip(rows) {
            (*place, dispatch.row_count) = (row as u32, dispatch.row_count + 1);
        }
        dispatch
    }
}

/// An activation's number in activations.wgsl, and its threshold.
pub fn activation(activation: Activation) -> Result<(u32, f32), Error> {
    Ok(match activation {
        Activation::Silu => (0, 0.0),
        Activation::Gelu => (1, 0.0),
        Activation::Relu | Activation::Reglu => (2, 0.0),
        Activation::ShiftedRelu { shift } => (2, shift),
        Activation::DoubleRelu => (3, 0.0),
        Activation::FatRelu { threshold } => (4, threshold),
        other => {
            return Err(Error::Invalid(format!(
                "the activation {other:?}, for which it has no shader"
            )));
        }
    })
}

/// The buffers that jobs share. They grow to suit the largest block.
pub struct Scratch {
    /// Those of the settings, the floats, the rounded activations and the results, in bytes.
    sizes: [usize; 4],
    settings: Buffer,
    floats: Buffer,
    results: Buffer,
    bindings: BindGroup,
}

/// Where a block's job has each of its parts among the floats, which start with its outputs.
struct Places {
    inputs: usize,
    scales: usize,
    gates: usize,
    ups: usize,
    /// The first of the neurons' rounded values, which follow the inputs'.
    rounded: usize,
    sizes: [usize; 4],
}

impl Places {
    fn of(block: &Loaded) -> Self {
        let widest = block.clusters.iter().map(|(cluster, _)| cluster.neurons).max().unwrap_or(0);
        let runs = |len: usize| ROWS * len.div_ceil(InputBlock::LEN);
        let (inputs, scales) = (ROWS * block.hidden, 2 * ROWS * block.hidden);
        let gates = scales + ROWS * block.neurons;
        let (ups, rounded) = (gates + ROWS * widest, runs(block.hidden));
        let sizes = [
            (1 + 4 * block.clusters.len()) * size_of::<Dispatch>(),
            (ups + ROWS * widest) * size_of::<f32>(),
            (rounded + runs(widest)) * ROUNDED_BYTES,
            inputs * size_of::<f32>(),
        ];
        Self { inputs, scales, gates, ups, rounded, sizes }
    }
}

impl Scratch {
    /// Makes sure that there is one which suits `block`.
    pub fn suit<'a>(
        own: &'a mut Option<Self>,
        device: &Device,
        pipelines: &Pipelines,
        block: &Loaded,
    ) -> Result<&'a Self, Error> {
        let (needed, old) = (Places::of(block).sizes, own.as_ref().map_or([0; 4], |it| it.sizes));
        let sizes = std::array::from_fn(|index| needed[index].max(old[index]));
        let suited = own.take().filter(|_| sizes == old);
        Ok(own.insert(suited.map_or_else(|| Self::new(device, pipelines, sizes), Ok)?))
    }

    fn new(device: &Device, pipelines: &Pipelines, sizes: [usize; 4]) -> Result<Self, Error> {
        let settings = device.buffer(sizes[0], BufferUsages::UNIFORM)?;
        let floats = device.buffer(sizes[1], BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let rounded = device.buffer(sizes[2], BufferUsages::STORAGE)?;
        let results = device.buffer(sizes[3], BufferUsages::MAP_READ)?;
        let size = BufferSize::new(size_of::<Dispatch>() as u64);
        let one = BindingResource::Buffer(BufferBinding { buffer: &settings, offset: 0, size });
        let resources = [one, floats.as_entire_binding(), rounded.as_entire_binding()];
        let bindings = bind(&device.handle, &pipelines.job_layout, resources);
        Ok(Self { sizes, settings, floats, results, bindings })
    }

    /// Computes a `job` of at most [`ROWS`].
    pub fn run(
        &self,
        device: &Device,
        pipelines: &Pipelines,
        block: &Loaded,
        job: Job,
    ) -> Result<(), Error> {
        let (places, bytes) = (Places::of(block), |floats| (floats * size_of::<f32>()) as u64);
        let mut commands = device.handle.create_command_encoder(&Default::default());
        commands.clear_buffer(&self.floats, 0, Some(bytes(job.outputs.len())));
        let (mut pass, mut settings) =
            (commands.begin_compute_pass(&Default::default()), Vec::new());
        let mut dispatch = |pipeline, weights: Option<&BindGroup>, own: Dispatch| {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, &self.bindings, &[size_of_val(&settings[..]) as u32]);
            if let Some(weights) = weights {
                pass.set_bind_group(1, weights, &[]);
                pass.dispatch_workgroups(
                    own.outputs.div_ceil(PANEL_ROWS as u32),
                    own.row_count.div_ceil(TILE),
                    1,
                );
            } else {
                pass.dispatch_workgroups(
                    own.cols.div_ceil(InputBlock::LEN as u32 * RUNS_IN_A_GROUP),
                    own.row_count,
                    1,
                );
            }
            settings.push(own);
        };

        let of_inputs =
            |rows| Dispatch { cols: block.hidden as u32, input_at: places.inputs as u32, ..rows };
        dispatch(&pipelines.round_inputs, None, of_inputs(Dispatch::for_rows(0..job.rows)));
        let mut end = 0;
        for (cluster, weights) in &block.clusters {
            let first = end;
            end += cluster.neurons;
            let is_needed = |row: &usize| {
                job.scales[row * block.neurons..][first..end].iter().any(|&it| it != 0.0)
            };
            let rows = Dispatch::for_rows((0..job.rows).filter(is_needed));
            if rows.row_count == 0 {
                continue;
            }
            let of_neurons = Dispatch {
                cols: cluster.neurons as u32,
                input_at: places.gates as u32,
                rounded_at: places.rounded as u32,
                accumulate: 1,
                up_at: places.ups as u32,
                scales_at: (places.scales + first) as u32,
                scales_stride: block.neurons as u32,
                activation: block.activation.0,
                threshold: block.activation.1,
                ..rows
            };
            let product = |matrix: Tensor, inputs, output: usize| {
                let (outputs, matrix_at) = (matrix.rows as u32, matrix.offset as u32);
                let own = Dispatch { outputs, matrix_at, output_at: output as u32, ..inputs };
                (&pipelines.multiply[&matrix.format], Some(weights), own)
            };
            for (pipeline, weights, own) in [
                product(cluster.gate, of_inputs(rows), places.gates),
                product(cluster.up, of_inputs(rows), places.ups),
                (&pipelines.activate, None, of_neurons),
                product(cluster.down, of_neurons, 0),
            ] {
                dispatch(pipeline, weights, own);
            }
        }
        drop(pass);

        device.queue.write_buffer(&self.settings, 0, cast_slice(&settings));
        device.queue.write_buffer(&self.floats, bytes(places.inputs), cast_slice(job.inputs));
        device.queue.write_buffer(&self.floats, bytes(places.scales), cast_slice(job.scales));
        commands.copy_buffer_to_buffer(&self.floats, 0, &self.results, 0, bytes(job.outputs.len()));
        device.read(commands, &self.results, job.outputs)
    }
}
