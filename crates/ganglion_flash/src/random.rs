//! A small seeded random number generator, for read offsets and completion order.

/// The `SplitMix64` generator, for which every seed is a good one.
pub(crate) struct Random(pub u64);

impl Random {
    /// A number in `0..bound`, or 0 if that range is empty.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^= bits >> 31;
        ((u128::from(bits) * u128::from(bound)) >> 64) as u64
    }
}
