//! The compiled shaders, and the layouts of what they bind.

use std::collections::{HashMap, hash_map::Entry};

use ganglion_kernels::Format;
use wgpu::{
    BindGroup, BindGroupDescriptor, BindGroupEntry, BindGroupLayout, BindGroupLayoutDescriptor,
    BindGroupLayoutEntry, BindingResource, BindingType, BufferBindingType, ComputePipeline,
    ComputePipelineDescriptor, Device, PipelineLayoutDescriptor, ShaderModuleDescriptor,
    ShaderSource, ShaderStages,
};

use super::shaders;
use crate::Error;

pub struct Pipelines {
    /// A dispatch's settings, the floats, and the rounded activations.
    pub job_layout: BindGroupLayout,
    pub weights_layout: BindGroupLayout,
    pub round_inputs: ComputePipeline,
    pub activate: ComputePipeline,
    /// Those of the formats that have been [prepared](Self::prepare).
    pub multiply: HashMap<Format, ComputePipeline>,
}

impl Pipelines {
    pub fn new(device: &Device) -> Self {
        let scratch = BufferBindingType::Storage { read_only: false };
        let job_layout = layout(device, &[BufferBindingType::Uniform, scratch, scratch]);
        let [round_inputs, activate] = ["round_inputs", "activate"]
            .map(|entry| compile(device, shaders::ACTIVATIONS, entry, &[Some(&job_layout)]));
        let weights_layout = layout(device, &[BufferBindingType::Storage { read_only: true }]);
        Self { job_layout, weights_layout, round_inputs, activate, multiply: HashMap::new() }
    }

    /// Compiles the product for a `format`, the first time that it is met.
    pub fn prepare(&mut self, device: &Device, format: Format) -> Result<(), Error> {
        if let Entry::Vacant(entry) = self.multiply.entry(format) {
            let source = shaders::multiply(format);
            let source = source.ok_or_else(|| {
                Error::Invalid(format!("weights in {format}, for which it has no shader"))
            })?;
            entry.insert(compile(
                device,
                &source,
                "multiply",
                &[Some(&self.job_layout), Some(&self.weights_layout)],
            ));
        }
        Ok(())
    }
}

pub fn bind<const N: usize>(
    device: &Device,
    layout: &BindGroupLayout,
    resources: [BindingResource; N],
) -> BindGroup {
    let entries: Vec<_> = (0..)
        .zip(resources)
        .map(|(binding, resource)| BindGroupEntry { binding, resource })
        .collect();
    device.create_bind_group(&BindGroupDescriptor { label: None, layout, entries: &entries })
}

fn layout(device: &Device, kinds: &[BufferBindingType]) -> BindGroupLayout {
    let entry = |(binding, &ty)| BindGroupLayoutEntry {
        binding,
        visibility: ShaderStages::COMPUTE,
        ty: BindingType::Buffer {
            ty,
            has_dynamic_offset: ty == BufferBindingType::Uniform,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = (0..).zip(kinds).map(entry).collect();
    device.create_bind_group_layout(&BindGroupLayoutDescriptor { label: None, entries: &entries })
}

fn compile(
    device: &Device,
    source: &str,
    entry: &str,
    bind_group_layouts: &[Option<&BindGroupLayout>],
) -> ComputePipeline {
    let (label, source) = (Some(entry), ShaderSource::Wgsl(source.into()));
    let layout = device.create_pipeline_layout(&PipelineLayoutDescriptor {
        bind_group_layouts,
        ..Default::default()
    });
    device.create_compute_pipeline(&ComputePipelineDescriptor {
        label,
        layout: Some(&layout),
        module: &device.create_shader_module(ShaderModuleDescriptor { label, source }),
        entry_point: label,
        compilation_options: Default::default(),
        cache: None,
    })
}
