use naga::{
    back::{hlsl, msl},
    front::wgsl,
    valid::{Capabilities, ValidationFlags, Validator},
};

use super::{Shader::*, *};
use crate::device::OPTIONAL_FEATURES;

#[test]
fn every_gpu_shader_translates_for_metal_and_direct3d() {
    let formats = Format::ALL.iter().filter(|&&format| has_shader(format));
    let products =
        formats.flat_map(|&format| [Tiling::Narrow, Tiling::Wide].map(|it| Multiply(format, it)));
    for shader in
        products.chain([Normalize, Activate, Rotate, Add, Weigh, Route, Sort, Store, Attend])
    {
        let all = Capabilities::SHADER_FLOAT16 | Capabilities::SUBGROUP;
        for (features, capabilities) in
            [(Features::empty(), Capabilities::empty()), (OPTIONAL_FEATURES, all)]
        {
            let source = shader.source(features);
            let module = wgsl::parse_str(&source)
                .unwrap_or_else(|it| panic!("{}", it.emit_to_string(&source)));
            let info = Validator::new(
                ValidationFlags::all(),
                capabilities | Capabilities::SHADER_FLOAT16_IN_FLOAT32,
            )
            .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
            .subgroup_operations(naga::valid::SubgroupOperationSet::all())
            .validate(&module)
            .unwrap_or_else(|it| panic!("{}", it.emit_to_string(&source)));
            let options = msl::Options { lang_version: (2, 1), ..Default::default() };
            let (metal, _) =
                msl::write_string(&module, &info, &options, &Default::default()).unwrap();
            let (mut direct3d, options, pipeline) =
                (String::new(), Default::default(), Default::default());
            hlsl::Writer::new(&mut direct3d, &options, &pipeline)
                .write(&module, &info, None)
                .unwrap();
            assert!(
                metal.contains("kernel void") && direct3d.contains("[numthreads("),
                "{shader:?}"
            );
        }
    }
}
