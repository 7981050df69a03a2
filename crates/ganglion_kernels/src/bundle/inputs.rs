//! One token's activations, in the lane order of a bundle row.

use bytemuck::{Pod, Zeroable};

use crate::{InputBlock, Kernels, simd::LANES};

/// Sixteen [`InputBlock`]s, a block to a lane.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct InputGroup {
    pub(super) quads: [[i32; LANES]; 8],
    pub(super) scales: [f32; LANES],
    pub(super) offsets: [i32; LANES],
}

impl InputGroup {
    /// The number of groups in a row of `cols`.
    pub const fn count(cols: usize) -> usize {
        InputBlock::count(cols).div_ceil(LANES)
    }
}

/// One token's activations, exactly as long as the rows that they multiply.
#[derive(Clone, Copy, Debug)]
pub struct RowInput<'a> {
    /// The activations as floats, which float rows read.
    pub values: &'a [f32],
    /// The activations from [`Kernels::group_inputs`], which quantized rows read.
    pub groups: &'a [InputGroup],
}

impl Kernels {
    /// Regroups one token's `blocks` for bundle rows, padding the last group with zeros.
    ///
    /// # Panics
    ///
    /// If the blocks do not make that many groups.
    pub fn group_inputs(self, blocks: &[InputBlock], groups: &mut [InputGroup]) {
        assert_eq!(blocks.len().div_ceil(LANES), groups.len(), "blocks and groups differ in width");
        for (blocks, group) in blocks.chunks(LANES).zip(groups) {
            if blocks.len() < LANES {
                *group = InputGroup::zeroed();
            }
            for (lane, block) in blocks.iter().enumerate() {
                for (lanes, quad) in group.quads.iter_mut().zip(block.quads) {
                    lanes[lane] = quad;
                }
                (group.scales[lane], group.offsets[lane]) = (block.scale, block.offset);
            }
        }
    }
}
