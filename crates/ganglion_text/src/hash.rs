//! FNV-1a over words, for hashes that must be the same in every run.

pub(crate) const FNV_BASIS: u64 = 0xCBF2_9CE4_8422_2325;

pub(crate) fn fnv(hash: u64, word: u64) -> u64 {
    (hash ^ word).wrapping_mul(0x0100_0000_01B3)
}

pub(crate) fn hash(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(FNV_BASIS, fnv)
}
