//! The two records that frame a pack: the header at its start, which points to the index at its end.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Extent, Manifest, Result, checksum};

/// The first bytes of every pack.
pub(crate) const MAGIC: &[u8; 8] = b"GANGPACK";

/// The newest version of the pack format, which this crate writes. It reads the older ones too.
pub const PACK_VERSION: u32 = 4;

/// The oldest version.
pub(crate) const FIRST_VERSION: u32 = 1;

/// The maximum size of the index, which is enough for the maximum number of clusters.
pub(crate) const MAX_INDEX_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub version: u32,
    pub pack_len: u64,
    pub index: Section,
}

/// Bytes that are read whole, with their checksum.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Section {
    pub extent: Extent,
    pub checksum: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Index {
    pub manifest: Manifest,
    pub text_files: BTreeMap<String, Section>,
}

impl Section {
    pub fn fits(self, max_len: u64, end: u64) -> bool {
        self.extent.len <= max_len && self.extent.offset.saturating_add(self.extent.len) <= end
    }
}

impl Header {
    pub const LEN: usize = 44;

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(self.version.to_le_bytes());
        bytes.extend(self.index.checksum.to_le_bytes());
        bytes.extend(self.index.extent.offset.to_le_bytes());
        bytes.extend(self.index.extent.len.to_le_bytes());
        bytes.extend(self.pack_len.to_le_bytes());
        bytes.extend(checksum(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(file: &str, bytes: &[u8; Self::LEN]) -> Result<Self> {
        let u32_at = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let u64_at = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let version = u32_at(8);
        if !(FIRST_VERSION..=PACK_VERSION).contains(&version) {
            return Err(Error::unsupported(
                file,
                format!(
                    "the pack is of version {version}, and this release reads up to {PACK_VERSION}"
                ),
                "Update Ganglion, or convert the model again",
            ));
        }
        if u32_at(40) != checksum(&bytes[..40]) {
            return Err(Error::damaged(file, "its header fails its checksum"));
        }
        let extent = Extent { offset: u64_at(16), len: u64_at(24) };
        let header =
            Self { version, pack_len: u64_at(32), index: Section { extent, checksum: u32_at(12) } };
        if !header.index.fits(MAX_INDEX_BYTES, header.pack_len) {
            let limit = MAX_INDEX_BYTES >> 20;
            let problem = format!(
                "its index is too long: it must lie inside the pack, and take at most {limit} MiB"
            );
            return Err(Error::damaged(file, problem));
        }
        Ok(header)
    }
}
