//! MXFP4 as gpt-oss's checkpoints have it: `NAME_blocks` holds each block's 32 codes in order, two to
//! a byte, and `NAME_scales` its exponent. GGUF's block has both, and pairs code `j` with `j + 16`.

use std::collections::HashMap;

use ganglion_kernels::Format;

use super::{
    checkpoint::{Entry, Start},
    scales::Scales,
};

pub(super) const CODES: &str = "_blocks";
pub(super) const SCALES: &str = "_scales";

/// The size of a block's codes.
pub(super) const CODE_BYTES: usize = 16;

/// Makes one entry of each two that are in [`Format::Mxfp4`], or says which is amiss.
pub(super) fn pair(entries: &mut Vec<Entry>) -> Result<(), String> {
    let is_scales = |it: &mut Entry| it.format == Format::Mxfp4 && it.name.ends_with(SCALES);
    let scales = entries.extract_if(.., is_scales).map(|entry| (entry.name.clone(), entry));
    let mut scales: HashMap<_, _> = scales.collect();
    for codes in entries.iter_mut().filter(|entry| entry.format == Format::Mxfp4) {
        let name = format!("{}{SCALES}", codes.name.strip_suffix(CODES).unwrap_or_default());
        let scales = scales.remove(&name).ok_or_else(|| format!("it lacks `{name}`"))?;
        if codes.dims.pop() != Some(CODE_BYTES as u64) || codes.dims != scales.dims {
            return Err(format!(
                "`{name}` does not have a scale for each block of `{}`",
                codes.name
            ));
        }
        if let Some(cols) = codes.dims.last_mut() {
            *cols = cols.saturating_mul(Format::Mxfp4.block_len() as u64);
        }
        codes.scales = Some(Scales::Mxfp4(Start { file: scales.file, offset: scales.offset }));
    }
    Ok(())
}

/// Makes GGUF's blocks of the `scales` and the codes that `blocks` starts with.
pub(super) fn join(scales: &[u8], blocks: &mut [u8]) {
    for (index, &scale) in scales.iter().enumerate().rev() {
        let codes: [u8; CODE_BYTES] = std::array::from_fn(|at| blocks[index * CODE_BYTES + at]);
        let code = |at: usize| codes[at / 2] >> (at % 2 * 4) & 15;
        let block = &mut blocks[index * (CODE_BYTES + 1)..][..=CODE_BYTES];
        block[0] = scale;
        for (at, pair) in block[1..].iter_mut().enumerate() {
            *pair = code(at) | code(at + CODE_BYTES) << 4;
        }
    }
}
