//! The blocks in `assets/blocks.safetensors`, and what llama.cpp or its `gguf` package makes of them.

use ganglion_kernels::Format;
use safetensors::SafeTensors;

/// A quantized format's `bytes`, `values` or `checksum`.
pub fn asset(format: Format, part: &str) -> Vec<u8> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../assets/blocks.safetensors");
    let file = std::fs::read(path).unwrap();
    let name = format!("{format}.{part}").to_lowercase();
    SafeTensors::deserialize(&file).unwrap().tensor(&name).unwrap().data().to_vec()
}

/// The weights of some whole blocks.
pub fn decode(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / format.block_bytes() * format.block_len()];
    ganglion_kernels::dequantize(format, bytes, &mut values);
    values
}

/// Every format whose weights are integer codes.
pub fn quantized_formats() -> impl Iterator<Item = Format> {
    Format::ALL.iter().copied().filter(|format| format.is_quantized())
}
