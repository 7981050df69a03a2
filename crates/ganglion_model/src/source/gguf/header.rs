//! The header of one GGUF file: its metadata, then its list of tensors.

use std::io::{self, Write};

use ganglion_kernels::Format;
use serde_json::{Map, Value};

use super::cursor::{self, Cursor};
use crate::{
    Error, Result,
    source::{
        allowance::{Allowance, TREE_FACTOR},
        blob::Blob,
        checkpoint::Entry,
        sniff,
    },
};

const MAX_KEYS: u64 = 1 << 12;
/// In all the parts of a model together.
pub(super) const MAX_TENSORS: u64 = 1 << 16;
const MAX_DIMS: u32 = 4;
/// What a tensor takes in memory on its way into a checkpoint, apart from its name.
const ENTRY_BYTES: u64 = 512;

/// The longest setting, as JSON. What is longer, such as a licence's text, is no setting.
const MAX_SETTING_BYTES: usize = 4 << 10;

const TOKENIZER: &str = "tokenizer.";
/// Goes with the tokenizer, since some settings of tokens are known only from it.
const NAME: &str = "general.name";

/// GGUF's weight types by number. One is supported if a [`Format`] has its name.
#[rustfmt::skip]
const TYPE_NAMES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M",
    "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0",
    "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4", "NVFP4", "Q1_0", "Q2_0", "F8_E4M3",
];

/// A header whose metadata has been read.
pub(super) struct Header<'a> {
    /// All but the tokenizer's.
    pub metadata: Map<String, Value>,
    /// Whether it has PowerInfer's magic, which changes what an architecture's name means.
    pub is_powerinfer: bool,
    blob: &'a dyn Blob,
    cursor: Cursor<'a>,
    tensors: u64,
}

impl<'a> Header<'a> {
    /// Writes the `tokenizer.*` keys to `tokenizer` as a JSON object, and keeps the rest.
    pub fn read(
        blob: &'a dyn Blob,
        tokenizer: &mut dyn Write,
        allowance: &'a Allowance,
    ) -> Result<Self> {
        sniff::refuse_stand_in(blob.name(), &blob.head()?)?;
        let mut cursor = Cursor::new(blob, allowance)?;
        let is_powerinfer = match &cursor.bytes()? {
            b"GGUF" => false,
            b"PWRI" => true,
            _ => return Err(cursor.damaged("it does not begin as a GGUF file does")),
        };
        let version = cursor.u32()?;
        if !matches!(version, 2 | 3) {
            let problem = match version.swap_bytes() {
                1..=3 => "big-endian GGUF is not supported".to_owned(),
                _ => format!("version {version} of GGUF is not supported"),
            };
            return Err(Error::unsupported(
                blob.name(),
                problem,
                "Use a little-endian file of version 2 or 3",
            ));
        }
        let tensors = cursor.count("tensors", MAX_TENSORS)?;

        let failed = Error::io("copy", blob.name());
        let (mut metadata, mut separator) = (Map::new(), "");
        tokenizer.write_all(b"{").map_err(&failed)?;
        for _ in 0..cursor.count("keys", MAX_KEYS)? {
            let key = cursor.name()?;
            if key.starts_with(TOKENIZER) || key == NAME {
                (tokenizer.write_all(separator.as_bytes()))
                    .and_then(|()| cursor::json(tokenizer, &key))
                    .and_then(|()| tokenizer.write_all(b":"))
                    .map_err(&failed)?;
                cursor.value(tokenizer)?;
                separator = ",";
            } else {
                let mut json = Clipped(Vec::new());
                cursor.value(&mut json)?;
                cursor.keep(TREE_FACTOR * (key.len() + json.0.len()) as u64)?;
                metadata.insert(key, serde_json::from_slice(&json.0).unwrap_or("too long".into()));
            }
        }
        tokenizer.write_all(b"}").map_err(&failed)?;
        Ok(Self { metadata, is_powerinfer, blob, cursor, tensors })
    }

    /// Reads on, to list the tensors of what is file number `file` of its checkpoint.
    pub fn entries(mut self, file: usize) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for _ in 0..self.tensors {
            let name = self.cursor.name()?;
            self.cursor.keep(ENTRY_BYTES + 2 * name.len() as u64)?;
            let rank = self.cursor.u32()?;
            if rank > MAX_DIMS {
                let problem =
                    format!("`{name}` claims {rank} dimensions, and the limit is {MAX_DIMS}");
                return Err(self.cursor.damaged(problem));
            }
            let mut dims = (0..rank).map(|_| self.cursor.u64()).collect::<Result<Vec<_>>>()?;
            dims.reverse();
            let kind = self.cursor.u32()?;
            let format = self.format(&name, kind)?;
            entries.push(Entry {
                name,
                file,
                offset: self.cursor.u64()?,
                format,
                dims,
                scales: None,
            });
        }

        let alignment = self.metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
        let data = (alignment.and_then(|unit| self.cursor.position.checked_next_multiple_of(unit)))
            .ok_or_else(|| self.cursor.damaged("`general.alignment` is not a size"))?;
        entries.iter_mut().for_each(|entry| entry.offset = entry.offset.saturating_add(data));
        Ok(entries)
    }

    fn format(&self, tensor: &str, kind: u32) -> Result<Format> {
        let name = TYPE_NAMES.get(kind as usize).filter(|name| !name.is_empty());
        let name = name.map_or_else(|| format!("of type {kind}"), |&name| name.to_owned());
        Format::ALL.iter().copied().find(|format| format.to_string() == name).ok_or_else(|| {
            let known: Vec<_> = Format::ALL.iter().map(Format::to_string).collect();
            Error::unsupported(
                self.blob.name(),
                format!("the tensor `{tensor}` is {name}, which is not supported"),
                format!("Use a file of {}, such as a Q4_K_M or a Q8_0", known.join(", ")),
            )
        })
    }
}

/// Keeps the first [`MAX_SETTING_BYTES`] of what it is given.
struct Clipped(Vec<u8>);

impl Write for Clipped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend(bytes.iter().take(MAX_SETTING_BYTES - self.0.len()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
