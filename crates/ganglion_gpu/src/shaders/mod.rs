//! The shaders' source: each algorithm once, and a small piece for each weight format.

#[cfg(test)]
mod tests;

use std::fmt::Write;

use ganglion_kernels::Format;
use wgpu::Features;

use crate::{
    kernels::{self, Settings, THREADS, Tiling},
    submission::Access,
};

/// The fields that every `Job` starts with, which common.wgsl explains.
const HEADER: [&str; 5] = ["first_group", "list", "count", "tiles", "tile_rows"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shader {
    Multiply(Format, Tiling),
    Normalize,
    Activate,
    Rotate,
    Add,
    Weigh,
    Route,
    Sort,
    Store,
    Attend,
}

impl Shader {
    /// What it does with a buffer of its own, if it binds one.
    pub fn access(self) -> Option<Access> {
        match self {
            Self::Multiply(..) => Some(Access::Read),
            Self::Store | Self::Attend => Some(Access::Write),
            _ => None,
        }
    }

    /// Its WGSL, for a device with these `features`.
    pub fn source(self, features: Features) -> String {
        const PIECES: &str = include_str!("pieces.wgsl");
        const CACHE: &str = include_str!("cache.wgsl");

        let (fields, own): (_, &[&str]) = match self {
            Self::Multiply(format, tiling) => {
                (kernels::Multiply::FIELDS, &[PIECES, &product(format, tiling)])
            }
            Self::Normalize => (kernels::Normalize::FIELDS, &[include_str!("normalize.wgsl")]),
            Self::Activate => (kernels::Activate::FIELDS, &[PIECES, include_str!("activate.wgsl")]),
            Self::Rotate => (kernels::Rotate::FIELDS, &[include_str!("rotate.wgsl")]),
            Self::Add => (kernels::Add::FIELDS, &[include_str!("add.wgsl")]),
            Self::Weigh => (kernels::Weigh::FIELDS, &[include_str!("weigh.wgsl")]),
            Self::Route => (kernels::Route::FIELDS, &[include_str!("route.wgsl")]),
            Self::Sort => (kernels::Sort::FIELDS, &[include_str!("sort.wgsl")]),
            Self::Store => (kernels::Store::FIELDS, &[CACHE, include_str!("store.wgsl")]),
            Self::Attend => (kernels::Attend::FIELDS, &[CACHE, include_str!("attend.wgsl")]),
        };
        let mut source = String::from(match features.contains(Features::SHADER_F16) {
            true => "enable f16;\nalias Half = f16;\n",
            false => "alias Half = f32;\n",
        });
        _ = writeln!(source, "const THREADS = {THREADS}u;\nstruct Job {{");
        for (name, kind) in HEADER.map(|name| (name, "u32")).iter().chain(fields) {
            _ = writeln!(source, "    {name}: {kind},");
        }
        let reduce = match features.contains(Features::SUBGROUP) {
            true => include_str!("reduce_subgroups.wgsl"),
            false => include_str!("reduce.wgsl"),
        };
        source.extend(["}\n", reduce, include_str!("common.wgsl")].iter().chain(own).copied());
        source
    }
}

/// Whether the GPU can multiply matrices of this `format`.
pub fn has_shader(format: Format) -> bool {
    decoder(format).is_some()
}

fn product(format: Format, tiling: Tiling) -> String {
    let (len, bytes, tile, (width, parts)) =
        (format.block_len(), format.block_bytes(), tiling.rows(), tiling.threads());
    let sizes = [
        ("BLOCK_LEN", len),
        ("BLOCK_BYTES", bytes),
        ("TILE", tile),
        ("WIDTH", width),
        ("PARTS", parts),
    ];
    let sizes = sizes.map(|(name, value)| format!("const {name} = {value}u;\n")).concat();
    let kind = if format.is_quantized() {
        include_str!("blocks.wgsl")
    } else {
        include_str!("floats.wgsl")
    };
    let own = decoder(format).expect("the format has a shader");
    [&sizes, include_str!("panels.wgsl"), kind, own, include_str!("multiply.wgsl")].concat()
}

fn decoder(format: Format) -> Option<&'static str> {
    Some(match format {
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
    })
}
