//! The shaders' source: each algorithm once, and a small piece for each weight format.

use ganglion_kernels::Format;

/// The module with the entry points `round_inputs` and `activate`.
pub const ACTIVATIONS: &str = concat!(include_str!("job.wgsl"), include_str!("activations.wgsl"));

/// The module with the entry point `multiply`, if there is one for matrices of this `format`.
pub fn multiply(format: Format) -> Option<String> {
    let own = match format {
        Format::F32 => include_str!("formats/f32.wgsl"),
        Format::F16 => include_str!("formats/f16.wgsl"),
        Format::Bf16 => include_str!("formats/bf16.wgsl"),
        Format::Q8_0 => include_str!("formats/q8_0.wgsl"),
        Format::Q4_0 => include_str!("formats/q4_0.wgsl"),
        Format::Q5_0 => include_str!("formats/q5_0.wgsl"),
        Format::Q4_1 => include_str!("formats/q4_1.wgsl"),
        Format::Q5_1 => include_str!("formats/q5_1.wgsl"),
        Format::Q2K => include_str!("formats/q2_k.wgsl"),
        Format::Q3K => include_str!("formats/q3_k.wgsl"),
        Format::Q4K => include_str!("formats/q4_k.wgsl"),
        Format::Q5K => include_str!("formats/q5_k.wgsl"),
        Format::Q6K => include_str!("formats/q6_k.wgsl"),
        Format::Iq4Nl => include_str!("formats/iq4_nl.wgsl"),
        Format::Iq4Xs => include_str!("formats/iq4_xs.wgsl"),
        Format::Mxfp4 => include_str!("formats/mxfp4.wgsl"),
        _ => return None,
    };
    let (len, bytes) = (format.block_len(), format.block_bytes());
    let sizes = format!("const BLOCK_LEN = {len}u;\nconst BLOCK_BYTES = {bytes}u;\n");
    let kind = if format.is_quantized() {
        include_str!("blocks.wgsl")
    } else {
        include_str!("floats.wgsl")
    };
    Some([include_str!("job.wgsl"), include_str!("multiply.wgsl"), kind, own, &sizes].concat())
}

#[cfg(all(test, feature = "translate-shaders"))]
mod tests {
    use naga::{
        back::{hlsl, msl},
        front::wgsl,
        valid::{Capabilities, ValidationFlags, Validator},
    };

    use super::*;

    #[test]
    fn every_shader_translates_for_metal_and_direct3d() {
        let products = Format::ALL.iter().filter_map(|&format| multiply(format));
        for source in products.chain([ACTIVATIONS.to_owned()]) {
            let module = wgsl::parse_str(&source)
                .unwrap_or_else(|it| panic!("{}", it.emit_to_string(&source)));
            let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
                .validate(&module)
                .unwrap();
            let options = msl::Options { lang_version: (2, 1), ..Default::default() };
            let (metal, _) =
                msl::write_string(&module, &info, &options, &Default::default()).unwrap();
            let mut direct3d = String::new();
            let (options, pipeline) = Default::default();
            hlsl::Writer::new(&mut direct3d, &options, &pipeline)
                .write(&module, &info, None)
                .unwrap();
            assert!(metal.contains("kernel void") && direct3d.contains("[numthreads("));
        }
    }
}
