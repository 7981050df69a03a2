//! MXFP4 as gpt-oss's checkpoints have it: `NAME_blocks` holds each block's 32 codes in order, two to
//! a byte, and `NAME_scales` its exponent. GGUF's block has both, and pairs code `j` with `j + 16`.

/// The size of a block's codes.
pub(crate) const CODE_BYTES: usize = 16;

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
