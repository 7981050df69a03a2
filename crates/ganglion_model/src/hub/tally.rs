//! The running hash of a file that streams past once, from start to end, and is never stored.

use std::{fmt::Write, ops::Range};

use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256, digest::common::hazmat::SerializableState};

/// What the hub says that a file hashes to: 40 digits of SHA-1, or 64 of SHA-256.
#[derive(Clone)]
pub(super) struct Hash {
    pub digits: String,
    /// Whether it is Git's id of the file, which covers its length too.
    is_git: bool,
}

impl Hash {
    /// The SHA-256 of a file in Git LFS.
    pub fn large_file(digits: &str) -> Option<Self> {
        let hash = Self::git_blob(digits).filter(|_| digits.len() == 64)?;
        Some(Self { is_git: false, ..hash })
    }

    pub fn git_blob(digits: &str) -> Option<Self> {
        (matches!(digits.len(), 40 | 64) && super::is_hex(digits))
            .then(|| Self { digits: digits.to_ascii_lowercase(), is_git: true })
    }
}

/// A range that was read out of order, such as a header. It is verified when the sequential pass reaches it.
#[derive(Clone, Serialize, Deserialize)]
struct UnverifiedRange {
    range: Range<u64>,
    /// The CRC of what was read then.
    seen: u32,
    /// The CRC of as much as has been hashed.
    hashed: u32,
}

enum Hasher {
    Sha1(Sha1),
    Sha256(Sha256),
}

pub(super) struct RunningHash {
    expected: Hash,
    len: u64,
    hasher: Hasher,
    /// How much of the file has been hashed.
    position: u64,
    /// The out-of-order reads that have not yet been verified.
    glimpses: Vec<UnverifiedRange>,
}

/// The serialized form of a [`RunningHash`], for resuming in another process.
#[derive(Serialize, Deserialize)]
struct State {
    hasher: Vec<u8>,
    position: u64,
    glimpses: Vec<UnverifiedRange>,
}

impl RunningHash {
    pub fn new(expected: Hash, len: u64) -> Self {
        let mut hasher = match expected.digits.len() {
            40 => Hasher::Sha1(Sha1::new()),
            _ => Hasher::Sha256(Sha256::new()),
        };
        if expected.is_git {
            hasher.update(format!("blob {len}\0").as_bytes());
        }
        Self { expected, len, hasher, position: 0, glimpses: Vec::new() }
    }

    /// A tally of the same file, with nothing in it.
    pub fn fresh(&self) -> Self {
        Self::new(self.expected.clone(), self.len)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Notes that `range` was read out of turn, and had this CRC.
    pub fn glimpse(&mut self, range: Range<u64>, seen: u32) {
        if range.start >= self.position && !range.is_empty() {
            self.glimpses.push(UnverifiedRange { range, seen, hashed: 0 });
        }
    }

    /// Hashes whichever of the `bytes` at `offset` have not been hashed yet.
    pub fn update(&mut self, offset: u64, bytes: &[u8]) {
        let new = self.position.checked_sub(offset).and_then(|old| bytes.get(old as usize..));
        let Some(bytes) = new else { return };
        let (start, end) = (self.position, self.position + bytes.len() as u64);
        self.hasher.update(bytes);
        self.position = end;
        self.glimpses.retain_mut(|UnverifiedRange { range, seen, hashed }| {
            let within = |at: u64| (at.clamp(start, end) - start) as usize;
            let mut sum = crc32fast::Hasher::new_with_initial(*hashed);
            sum.update(&bytes[within(range.start)..within(range.end)]);
            *hashed = sum.finalize();
            range.end > end || hashed != seen
        });
    }

    /// Whether the whole file has been hashed, and verification failed.
    pub fn has_failed(&self) -> bool {
        self.position == self.len
            && (self.hasher.digits() != self.expected.digits || !self.glimpses.is_empty())
    }

    /// Goes back to the file's start.
    pub fn rewind(&mut self) {
        let glimpses =
            self.glimpses.drain(..).map(|it| UnverifiedRange { hashed: 0, ..it }).collect();
        *self = Self { glimpses, ..self.fresh() };
    }

    pub fn save(&self) -> serde_json::Value {
        let hasher = match &self.hasher {
            Hasher::Sha1(hasher) => hasher.serialize().to_vec(),
            Hasher::Sha256(hasher) => hasher.serialize().to_vec(),
        };
        let state = State { hasher, position: self.position, glimpses: self.glimpses.clone() };
        serde_json::to_value(state).unwrap_or_default()
    }

    pub fn restore(&mut self, saved: &serde_json::Value) -> Option<()> {
        fn hasher<T: SerializableState>(bytes: &[u8]) -> Option<T> {
            T::deserialize(bytes.try_into().ok()?).ok()
        }
        let state = State::deserialize(saved).ok().filter(|it| it.position <= self.len)?;
        self.hasher = match self.hasher {
            Hasher::Sha1(_) => Hasher::Sha1(hasher(&state.hasher)?),
            Hasher::Sha256(_) => Hasher::Sha256(hasher(&state.hasher)?),
        };
        (self.position, self.glimpses) = (state.position, state.glimpses);
        Some(())
    }
}

impl Hasher {
    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha1(hasher) => hasher.update(bytes),
            Self::Sha256(hasher) => hasher.update(bytes),
        }
    }

    fn digits(&self) -> String {
        let bytes = match self {
            Self::Sha1(hasher) => hasher.clone().finalize().to_vec(),
            Self::Sha256(hasher) => hasher.clone().finalize().to_vec(),
        };
        bytes.iter().fold(String::new(), |mut digits, byte| {
            _ = write!(digits, "{byte:02x}");
            digits
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// FIPS 180's example, and what `git hash-object` prints.
    fn hashes_of_abc() -> [Hash; 2] {
        let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        [Hash::large_file(sha256), Hash::git_blob("f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f")]
            .map(Option::unwrap)
    }

    #[test]
    fn a_tally_that_is_saved_halfway_reaches_the_published_hash() {
        for (rest, fails) in [(b"bc", false), (b"bd", true)] {
            for hash in hashes_of_abc() {
                let mut first = RunningHash::new(hash, 3);
                first.update(0, b"ab");
                let mut second = first.fresh();
                second.restore(&first.save()).unwrap();
                second.update(1, rest);
                assert_eq!((second.position(), second.has_failed()), (3, fails));
            }
        }
    }

    #[test]
    fn what_was_read_out_of_turn_must_agree() {
        for (glimpsed, fails) in [(b"bc", false), (b"xc", true)] {
            let [hash, _] = hashes_of_abc();
            let mut tally = RunningHash::new(hash, 3);
            tally.glimpse(1..3, crate::checksum(glimpsed));
            tally.update(0, b"ab");
            tally.update(2, b"c");
            assert_eq!(tally.has_failed(), fails);
        }
    }
}
