//! MXFP4 as gpt-oss's checkpoints have it: `NAME_blocks` holds each block's 32 codes in order, two to
//! a byte, and `NAME_scales` its exponent. GGUF's block has both, and pairs code `j` with `j + 16`.

use std::{collections::HashMap, ops::Range, sync::Arc};

use ganglion_kernels::Format;

use super::{
    blob::Blob,
    checkpoint::{Entry, Start},
};

pub(super) const CODES: &str = "_blocks";
pub(super) const SCALES: &str = "_scales";

/// The size of a block's codes.
const CODE_BYTES: usize = 16;

/// How many scales are read at once: several experts', since on the hub each read is a request.
pub(crate) const WINDOW_BYTES: usize = 2 << 20;

/// The scales that were read last.
#[derive(Default)]
pub(crate) struct Scales {
    file: usize,
    start: u64,
    bytes: Vec<u8>,
}

impl Scales {
    /// Those in a `range` of one of the `files`.
    pub fn read(
        &mut self,
        files: &[Arc<dyn Blob>],
        file: usize,
        range: Range<u64>,
    ) -> crate::Result<&[u8]> {
        let held = self.start..self.start + self.bytes.len() as u64;
        if file != self.file || range.start < held.start || range.end > held.end {
            let end = files[file].len().min(range.start + WINDOW_BYTES as u64).max(range.end);
            *self = Self { file, start: range.start, bytes: Vec::new() };
            self.bytes = files[file].read(range.start..end)?;
        }
        Ok(&self.bytes[(range.start - self.start) as usize..(range.end - self.start) as usize])
    }
}

/// Makes one entry of each two that are in [`Format::Mxfp4`], or says which is amiss.
pub(super) fn pair<T>(entries: &mut Vec<(T, Entry)>) -> Result<(), String> {
    let is_scales =
        |(_, it): &mut (T, Entry)| it.format == Format::Mxfp4 && it.name.ends_with(SCALES);
    let scales = entries.extract_if(.., is_scales).map(|(_, entry)| (entry.name.clone(), entry));
    let mut scales: HashMap<_, _> = scales.collect();
    for (_, codes) in entries.iter_mut().filter(|(_, entry)| entry.format == Format::Mxfp4) {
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
        codes.scales = Some(Start { file: scales.file, offset: scales.offset });
    }
    Ok(())
}

/// Makes GGUF's blocks of the `scales` and the codes that `blocks` starts with.
pub(crate) fn join(scales: &[u8], blocks: &mut [u8]) {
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
