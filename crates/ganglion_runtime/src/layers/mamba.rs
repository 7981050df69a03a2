//! Mamba-2's heads.

use ganglion_kernels::{GridMut, Scan};
use ganglion_model::{Mamba, Part};

use super::recurrent::Pass;

/// The most heads that a thread takes at a time. It convolves their group's `B` and `C` once for all.
const TILE_HEADS: usize = 8;

/// Has each head read its matrix into `recalled`, and replace its `gates` by its gated output.
pub(super) fn scan(
    pass: &Pass,
    mamba: Mamba,
    matrices: &mut [f32],
    recalled: GridMut,
    gates: GridMut,
) {
    let &Pass { compute, layer, convolution, ref positions, folded, .. } = pass;
    let Mamba { heads, head_dim, groups, state_dim, .. } = mamba;
    let (group, inner) = (heads / groups, heads * head_dim);
    let most = TILE_HEADS.min(heads.div_ceil(compute.pool.threads()));
    let count = (1..=most).rfind(|&count| group.is_multiple_of(count)).unwrap_or(1);
    let states = matrices.chunks_mut(matrices.len() / heads * count);
    let strips = recalled.strips(|_| count * head_dim).zip(gates.strips(|_| count * head_dim));
    compute.pool.for_each(states.zip(strips), |(states, ((x, mut out), (_, mut gates)))| {
        let (head, b) = (x / head_dim, inner + x / head_dim / group * state_dim);
        let scan = Scan {
            convolution,
            state_dim,
            head_dim,
            x,
            b,
            c: b + groups * state_dim,
            step: mamba.channels() + head,
            step_bias: &layer.vector(Part::DecayBias)[head..],
            decay_scale: &layer.vector(Part::DecayScale)[head..],
            skip: &layer.vector(Part::Skip)[head..],
        };
        let scratch = &mut compute.workspace().floats;
        compute.kernels.scan(scan, positions.clone(), folded, states, &mut out, scratch);
        (0..out.rows()).for_each(|row| compute.kernels.swiglu(gates.row(row), out.row(row)));
    });
}
