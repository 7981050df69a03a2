//! The tensors that a checkpoint's safetensors files list.

use std::collections::BTreeMap;

use ganglion_kernels::Format;
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};

use super::{
    allowance::{Allowance, LIST_FACTOR},
    blob::Blob,
    checkpoint::Entry,
    fp8, mxfp4,
    safetensors::{MAX_HEADER_BYTES, ORIGINAL_WEIGHTS},
    sniff::{self, FileKind},
};
use crate::{Error, Result};

/// The tensors of integers that are read as settings are the constants of this module's hash.
const HASH_CONSTANTS: &str = ".ple.ple_embedding.";
const MAX_CONSTANTS: u64 = 1 << 10;

#[derive(Default)]
pub(super) struct Tensors {
    pub entries: Vec<Entry>,
    /// Those that cannot be used, which matters only if they are part of the text model.
    pub unusable: Vec<(String, Unusable)>,
    /// Lists of integers, by name.
    pub constants: Map<String, Value>,
    /// FP8 tensors that have yet to be given their scales.
    codes: Vec<Entry>,
}

/// Why a tensor cannot be used.
pub(super) enum Unusable {
    /// It has this type, in the file of this number.
    Type(usize, String),
    Offsets(usize),
    Unscaled,
}

impl Unusable {
    /// `file` gives the name of a file by its number.
    pub fn error<'a>(&self, name: &str, model: &str, file: impl Fn(usize) -> &'a str) -> Error {
        match self {
            Self::Type(number, kind) => {
                let problem =
                    format!("the tensor `{name}` is {kind}, not F32, F16, BF16 or F8_E4M3");
                Error::unsupported(file(*number), problem, ORIGINAL_WEIGHTS)
            }
            Self::Offsets(number) => {
                let problem = format!("the offsets of the tensor `{name}` do not suit its shape");
                Error::damaged(file(*number), problem)
            }
            Self::Unscaled => {
                let problem = format!("the FP8 tensor `{name}` has no scales that suit its shape");
                Error::unsupported(model, problem, ORIGINAL_WEIGHTS)
            }
        }
    }
}

impl Tensors {
    /// Adds those of the tensors in a `blob`, which is this `file` of the checkpoint, that are `wanted`.
    pub fn add(
        &mut self,
        (blob, file): (&dyn Blob, usize),
        wanted: impl Fn(&String) -> bool,
        allowance: &Allowance,
    ) -> Result<()> {
        let (data, tensors) = read_header(blob, allowance)?;
        for (name, TensorInfo { dtype, shape, data_offsets }) in tensors {
            let is_mxfp4 = name.ends_with(mxfp4::CODES) || name.ends_with(mxfp4::SCALES);
            let is_constants =
                name.contains(HASH_CONSTANTS) && matches!(shape[..], [..=MAX_CONSTANTS]);
            let (format, size) = match &*dtype {
                _ if !wanted(&name) => continue,
                "F32" => (Format::F32, 4),
                "F16" => (Format::F16, 2),
                "BF16" => (Format::Bf16, 2),
                "F8_E4M3" => (Format::F32, 1),
                "U8" if is_mxfp4 => (Format::Mxfp4, 1),
                "I64" if is_constants => (Format::F32, 8),
                _ => {
                    self.unusable.push((name, Unusable::Type(file, dtype)));
                    continue;
                }
            };
            let (start, end) = data_offsets;
            let bytes = shape.iter().try_fold(size, |bytes: u64, &dim| bytes.checked_mul(dim));
            if bytes.and_then(|bytes| start.checked_add(bytes)) != Some(end) {
                self.unusable.push((name, Unusable::Offsets(file)));
                continue;
            }
            let offset = data.saturating_add(start);
            let entry = Entry { name, file, offset, format, dims: shape, scales: None };
            match &*dtype {
                "F8_E4M3" => self.codes.push(entry),
                "I64" => {
                    let bytes = blob.read(offset..data.saturating_add(end))?;
                    let values = bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it));
                    self.constants.insert(entry.name, values.collect());
                }
                _ => self.entries.push(entry),
            }
        }
        Ok(())
    }

    /// Joins weights to their scales, of which FP8 has one for each `block`.
    pub fn pair(mut self, model: &str, block: Option<[u64; 2]>) -> Result<Self> {
        mxfp4::pair(&mut self.entries).map_err(|problem| Error::damaged(model, problem))?;
        let unscaled = fp8::pair(std::mem::take(&mut self.codes), &mut self.entries, block);
        self.unusable.extend(unscaled.into_iter().map(|name| (name, Unusable::Unscaled)));
        Ok(self)
    }
}

#[derive(Deserialize)]
struct TensorInfo {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// Where the data starts, and the tensors in it.
fn read_header(blob: &dyn Blob, allowance: &Allowance) -> Result<(u64, Vec<(String, TensorInfo)>)> {
    let damaged = |problem: String| Error::damaged(blob.name(), problem);
    let head = blob.head()?;
    sniff::refuse_stand_in(blob.name(), &head)?;
    Error::check_len(blob.name(), 9, blob.len())?;
    let len = u64::from_le_bytes(std::array::from_fn(|i| head[i]));
    if !matches!(sniff::identify(blob.name(), &head)?, FileKind::Safetensors)
        || len > MAX_HEADER_BYTES
    {
        let limit = MAX_HEADER_BYTES >> 20;
        return Err(damaged(format!(
            "its header claims to be {len} bytes long, and the limit is {limit} MiB"
        )));
    }
    allowance.spend(blob.name(), LIST_FACTOR * len)?;
    let bytes = blob.read(8..8 + len)?;
    let unreadable = |problem| damaged(format!("its header cannot be read: {problem}"));
    let mut raw: BTreeMap<String, &RawValue> =
        serde_json::from_slice(&bytes).map_err(unreadable)?;
    raw.remove("__metadata__");
    let parse = |(name, raw): (_, &RawValue)| Ok((name, serde_json::from_str(raw.get())?));
    Ok((8 + len, raw.into_iter().map(parse).collect::<Result<_, _>>().map_err(unreadable)?))
}
