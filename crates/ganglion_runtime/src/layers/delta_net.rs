//! A gated delta network's heads.

use ganglion_kernels::{DeltaHead, GridMut};
use ganglion_model::{DeltaNet, Part};

use super::recurrent::Pass;

/// Reorders a `row` that is interleaved by key head, so that each kind of projection is contiguous.
pub(super) fn ungroup(net: DeltaNet, row: &mut [f32], gates: &mut [f32], scratch: &mut [f32]) {
    let first = if net.grouped_input { 0 } else { net.channels() };
    let copy = &mut scratch[..row.len() - first];
    copy.copy_from_slice(&row[first..]);
    let (input, strengths) = copy.split_at(copy.len() - 2 * net.value_heads);
    let (queries, rest) = row.split_at_mut(net.key_heads * net.key_dim);
    let (keys, rest) = rest.split_at_mut(queries.len());
    let (values, rest) = rest.split_at_mut(gates.len());
    let (writes, decays) = rest[..strengths.len()].split_at_mut(net.value_heads);
    if net.grouped_input {
        deal(input, net.key_heads, [queries, keys, values, gates]);
    }
    deal(strengths, if net.grouped_gates { net.key_heads } else { 1 }, [writes, decays]);
}

/// De-interleaves `source`, in which each of the `groups` holds an equal share of each of the `kinds` in turn.
fn deal<const N: usize>(mut source: &[f32], groups: usize, mut kinds: [&mut [f32]; N]) {
    for group in 0..groups {
        for kind in &mut kinds {
            let len = kind.len() / groups;
            let share;
            (share, source) = source.split_at(len);
            kind[group * len..][..len].copy_from_slice(share);
        }
    }
}

/// Has each head read its matrix into `recalled`, and replace its `gates` by its output.
pub(super) fn recur(
    pass: &Pass,
    net: DeltaNet,
    matrices: &mut [f32],
    recalled: GridMut,
    gates: GridMut,
) {
    let &Pass { compute, layer, ref positions, folded, epsilon, .. } = pass;
    let states = matrices.chunks_mut(matrices.len() / net.value_heads).enumerate();
    let strips = recalled.strips(|_| net.value_dim).zip(gates.strips(|_| net.value_dim));
    compute.pool.for_each(
        states.zip(strips),
        |((number, state), ((_, mut out), (_, mut gates)))| {
            let (head, scratch) = (head(pass, net, number), &mut compute.workspace().floats);
            compute.kernels.delta_rule(head, positions.clone(), folded, state, &mut out, scratch);
            for row in 0..out.rows() {
                let (out, gates) = (out.row(row), gates.row(row));
                compute.renormalize(out, layer.vector(Part::StateNorm), epsilon);
                if net.sigmoid_gate {
                    compute.kernels.gate(out, gates);
                    gates.copy_from_slice(out);
                } else {
                    compute.kernels.swiglu(gates, out);
                }
            }
        },
    );
}

fn head<'a>(
    &Pass { layer, convolution, .. }: &Pass<'a>,
    net: DeltaNet,
    head: usize,
) -> DeltaHead<'a> {
    let (keys, query) = (net.key_heads * net.key_dim, net.key_head(head) * net.key_dim);
    DeltaHead {
        convolution,
        key_dim: net.key_dim,
        value_dim: net.value_dim,
        query,
        key: keys + query,
        value: 2 * keys + head * net.value_dim,
        write: net.channels() + head,
        decay: net.channels() + net.value_heads + head,
        decay_bias: layer.vector(Part::DecayBias)[head],
        decay_scale: layer.vector(Part::DecayScale)[head],
    }
}
