//! Weights whose scales are a tensor of their own: [MXFP4](super::mxfp4) and [FP8](super::fp8).

use std::{ops::Range, sync::Arc};

use ganglion_kernels::Format;

use super::{blob::Blob, checkpoint::Start, fp8::Fp8Scales, mxfp4};
use crate::Result;

/// How much is read at once: several experts' scales, since on the hub each read is a request.
pub(crate) const WINDOW_BYTES: usize = 2 << 20;

/// Where the scales are for the weights from some place in a tensor on.
#[derive(Clone, Copy)]
pub(crate) enum Scales {
    /// A byte for each block.
    Mxfp4(Start),
    /// The weights are read as F32.
    Fp8(Fp8Scales),
}

impl Scales {
    /// What a block of `format` takes in a tensor that has these `scales` apart.
    pub fn code_bytes(scales: Option<Self>, format: Format) -> u64 {
        match scales {
            None => format.block_bytes() as u64,
            Some(Self::Mxfp4(_)) => mxfp4::CODE_BYTES as u64,
            Some(Self::Fp8(_)) => 1,
        }
    }

    /// Those of the weights that are this many `blocks` further on.
    pub fn after(self, blocks: u64) -> Self {
        match self {
            Self::Mxfp4(start) => Self::Mxfp4(start.after(blocks)),
            Self::Fp8(scales) => Self::Fp8(scales.after(blocks)),
        }
    }

    /// How far into its file the scales of the earlier weights reach, at the least.
    pub fn reach(self) -> Start {
        match self {
            Self::Mxfp4(start) => start,
            Self::Fp8(scales) => scales.end(),
        }
    }

    /// Fills `blocks`, which start with the weights' codes, with the weights in their format.
    pub fn apply(
        self,
        blocks: &mut [u8],
        files: &[Arc<dyn Blob>],
        window: &mut ScaleWindow,
    ) -> Result<()> {
        match self {
            Self::Mxfp4(Start { file, offset }) => {
                let count = (blocks.len() / Format::Mxfp4.block_bytes()) as u64;
                mxfp4::join(window.read(files, file, offset..offset + count)?, blocks);
            }
            Self::Fp8(scales) => {
                let (file, range) = scales.range(blocks.len() / size_of::<f32>());
                scales.decode(window.read(files, file, range)?, blocks);
            }
        }
        Ok(())
    }
}

/// The scales that were read last.
#[derive(Default)]
pub(crate) struct ScaleWindow {
    file: usize,
    start: u64,
    bytes: Vec<u8>,
}

impl ScaleWindow {
    /// Those in a `range` of one of the `files`.
    fn read(&mut self, files: &[Arc<dyn Blob>], file: usize, range: Range<u64>) -> Result<&[u8]> {
        let held = self.start..self.start + self.bytes.len() as u64;
        if file != self.file || range.start < held.start || range.end > held.end {
            let end = files[file].len().min(range.start + WINDOW_BYTES as u64).max(range.end);
            *self = Self { file, start: range.start, bytes: Vec::new() };
            self.bytes = files[file].read(range.start..end)?;
        }
        Ok(&self.bytes[(range.start - self.start) as usize..(range.end - self.start) as usize])
    }
}
