//! One file of the cache, as `docs/prompt-cache.md` lays it out.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    path::Path,
    sync::Arc,
};

use ganglion_flash::{DirectReader, Uncached};
use ganglion_model::checksum;

use super::{
    MIN_TOKENS,
    blocks::{Blocks, framed_bytes, read_array, require},
};
use crate::SavedKv;

const MAGIC: [u8; 8] = *b"GNGLPRMT";
const VERSION: u32 = 1;

/// Identifies an engine and a client. KV caches are interchangeable only within one scope.
#[derive(Clone)]
pub struct Scope {
    pub fingerprint: u64,
    pub client: Option<Arc<str>>,
}

impl Scope {
    /// The file name prefix of every entry that could serve these `tokens`.
    pub fn key(&self, tokens: &[u32]) -> String {
        let first = to_bytes(tokens.iter().take(MIN_TOKENS).copied());
        format!("{:08x}", checksum(&[self.bytes(), first].concat()))
    }

    fn bytes(&self) -> Vec<u8> {
        let client = self.client.as_deref().map(str::as_bytes);
        let len = client.map_or(u32::MAX, |it| it.len() as u32);
        [&self.fingerprint.to_le_bytes()[..], &len.to_le_bytes(), client.unwrap_or_default()]
            .concat()
    }
}

/// An entry that has been read as far as its keys and values.
pub struct Entry {
    /// How many tokens it has, and how many of those were the prompt. The latter is 0 for an entry at a branch point.
    pub len: usize,
    pub prompt: usize,
    /// The length of the prefix that it shares with the tokens that were looked up.
    pub shared: usize,
    /// The minimum and maximum of each range of lengths that it can be rolled back to.
    reaches: [[usize; 2]; 2],
    rest: Blocks<Uncached>,
    file: File,
}

impl Entry {
    /// Fails unless the file is of this version and this `scope`.
    pub fn open(path: &Path, scope: &Scope, tokens: &[u32]) -> io::Result<Self> {
        let own = File::open(path)?;
        let mut file = Uncached::new(own.try_clone()?);
        require(file.read_bytes()? == MAGIC && file.read_bytes()? == VERSION.to_le_bytes())?;
        let (mut rest, expected) = (Blocks::new(file), scope.bytes());
        let mut found = vec![0; expected.len()];
        rest.read_exact(&mut found)?;
        require(found == expected)?;

        let mut next = || read_array(&mut rest).map(|it| u32::from_le_bytes(it) as usize);
        let (len, prompt) = (next()?, next()?);
        let reaches = [[next()?, next()?], [next()?, next()?]];
        let mut shared = 0;
        for index in 0..len {
            let is_same = Some(next()?) == tokens.get(index).map(|&it| it as usize);
            shared += usize::from(is_same && shared == index);
        }
        Ok(Self { len, prompt, shared, reaches, rest, file: own })
    }

    /// The keys and values. They are read with direct I/O where the file system allows, which is faster.
    pub fn into_body(self) -> io::Result<impl Read> {
        let direct = DirectReader::new(
            &self.file,
            (&self.file).stream_position()?..self.file.metadata()?.len(),
        );
        Ok(self.rest.map(|buffered| -> Box<dyn Read> {
            match direct {
                Ok(direct) => Box::new(direct),
                Err(_) => Box::new(buffered),
            }
        }))
    }

    /// The greatest length, up to `len`, that it can be cut back to.
    pub fn reach(&self, len: usize) -> usize {
        let usable = self.reaches.iter().filter(|&&[least, _]| least <= len);
        usable.map(|&[_, most]| most.min(len).min(self.shared)).max().unwrap_or(0)
    }
}

/// The size of the file that [`write`] makes.
pub fn size(scope: &Scope, kv: &SavedKv) -> u64 {
    let head = scope.bytes().len() + 4 * (6 + kv.tokens().len());
    (MAGIC.len() + 4) as u64 + framed_bytes(head as u64) + framed_bytes(kv.len_bytes())
}

pub fn write(file: &mut Uncached, scope: &Scope, prompt: usize, kv: &SavedKv) -> io::Result<()> {
    file.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
    let mut blocks = Blocks::new(file);
    let counts = [kv.tokens().len(), prompt].into_iter().chain(kv.reaches().into_iter().flatten());
    blocks.write_all(&scope.bytes())?;
    blocks.write_all(&to_bytes(counts.map(|it| it as u32)))?;
    kv.tokens().iter().try_for_each(|token| blocks.write_all(&token.to_le_bytes()))?;
    // A search reads no further.
    blocks.flush()?;
    kv.write_to(&mut blocks)?;
    blocks.flush()
}

fn to_bytes(numbers: impl Iterator<Item = u32>) -> Vec<u8> {
    numbers.flat_map(u32::to_le_bytes).collect()
}
