//! The compiled shaders, and the layouts of what they bind.

use std::collections::{HashMap, hash_map::Entry};

use wgpu::{
    BindGroup, BindGroupDescriptor, BindGroupEntry, BindGroupLayout, BindGroupLayoutDescriptor,
    BindGroupLayoutEntry, BindingResource, BindingType, BufferBindingType, ComputePipeline,
    ComputePipelineDescriptor, Device, PipelineCompilationOptions, PipelineLayoutDescriptor,
    ShaderModuleDescriptor, ShaderRuntimeChecks, ShaderSource, ShaderStages,
};

use crate::shaders::Shader;

pub(crate) struct Pipelines {
    /// A dispatch's settings, the lists, the activations and the rounded activations.
    pub shared_layout: BindGroupLayout,
    /// One more buffer, by [`Access`](crate::submission::Access).
    pub own_layouts: [BindGroupLayout; 2],
    compiled: HashMap<Shader, ComputePipeline>,
}

impl Pipelines {
    pub fn new(device: &Device) -> Self {
        let [read, write] = [true, false].map(|read_only| BufferBindingType::Storage { read_only });
        Self {
            shared_layout: layout(device, &[BufferBindingType::Uniform, read, write, write]),
            own_layouts: [read, write].map(|kind| layout(device, &[kind])),
            compiled: HashMap::new(),
        }
    }

    /// Compiles `shader` unless it is already compiled, and returns whether it did.
    #[expect(
        unsafe_code,
        reason = "wgpu's counter in every loop would keep them from being unrolled"
    )]
    pub fn compile(&mut self, device: &Device, shader: Shader) -> bool {
        let Entry::Vacant(entry) = self.compiled.entry(shader) else { return false };
        let (name, source) = (format!("{shader:?}"), shader.source(device.features()));
        let (label, source) = (Some(name.as_str()), ShaderSource::Wgsl(source.into()));
        let checks =
            ShaderRuntimeChecks { force_loop_bounding: false, ..ShaderRuntimeChecks::checked() };
        // SAFETY: Every loop steps towards a bound. Accesses are still checked.
        let module = unsafe {
            device.create_shader_module_trusted(ShaderModuleDescriptor { label, source }, checks)
        };
        let own = shader.access().map(|access| &self.own_layouts[access as usize]);
        let layouts: Vec<_> = [&self.shared_layout].into_iter().chain(own).map(Some).collect();
        let layout = device.create_pipeline_layout(&PipelineLayoutDescriptor {
            bind_group_layouts: &layouts,
            ..Default::default()
        });
        entry.insert(device.create_compute_pipeline(&ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        }));
        true
    }

    pub fn get(&self, shader: Shader) -> &ComputePipeline {
        &self.compiled[&shader]
    }
}

pub(crate) fn bind<const N: usize>(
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
