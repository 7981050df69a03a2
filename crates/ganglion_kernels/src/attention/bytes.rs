//! A [`LineProduct`] computed with 8-bit multiplies. For each 16-bit product that an instruction
//! could do, `sdot` does four 8-bit products and `smmla` does eight.
//!
//! A code is `256 * high + low`, with both signed. A query's high and low bytes are multiplied as
//! two tokens are, by the lines' high bytes and then by their low ones. The sums are the same integers.

use bytemuck::cast;

use super::lines::{Factors, LineProduct, Run, load_pairs, prefetch};
use crate::simd::{LANES, Simd};

/// Half of each line of a run: its high bytes and its low ones, as four interleaved octets.
type Planes<S> = [[[<S as Simd>::Ints; 2]; 4]; 2];

/// Whether there are enough `queries` for splitting the lines into bytes to pay off.
#[inline(always)]
pub(super) const fn should_split<S: Simd>(queries: usize) -> bool {
    S::SPLITS && queries >= 4
}

/// Gives eight quads of high bytes, and then eight of low ones, in the order of the [`Planes`].
#[inline(always)]
pub(super) fn split_factors<S: Simd>(simd: S, pairs: S::Ints) -> Factors {
    let pairs: [[i32; 2]; 8] = cast(pairs);
    let mut sides = [[0; LANES]; 2];
    for (quad, [even, odd]) in pairs.into_iter().enumerate() {
        (sides[0][quad], sides[1][quad]) = (even, odd);
    }
    let [high, low]: [[[i32; 8]; 2]; 2] = cast(simd.split_pairs(cast(sides)));
    cast([high[0], low[0]])
}

#[inline(always)]
pub(super) fn multiply<S: Simd, const BYTES: usize>(simd: S, product: &mut LineProduct) {
    let LineProduct { runs, factors, sums, .. } = product;
    sums.fill([[0; LANES]; 2]);
    for (run, factors) in runs.iter().zip(factors.chunks_exact(sums.len())) {
        for half in 0..2 {
            let planes = split_lines::<S, BYTES>(simd, run, half);
            let ((sum_pairs, last_sums), (factor_pairs, last_factors)) =
                (sums.as_chunks_mut::<2>(), factors.as_chunks::<2>());
            for ([a, b], factors) in sum_pairs.iter_mut().zip(factor_pairs) {
                add(simd, &planes, factors, [&mut a[half], &mut b[half]]);
            }
            if let ([sums], [factors]) = (last_sums, last_factors) {
                add(simd, &planes, std::array::from_ref(factors), [&mut sums[half]]);
            }
        }
    }
}

#[inline(always)]
fn split_lines<S: Simd, const BYTES: usize>(simd: S, run: &Run, half: usize) -> Planes<S> {
    let (lines, zeros) = (run.lines.as_chunks::<BYTES>().0, [0; BYTES]);
    let load = {
        #[inline(always)]
        |index| load_pairs(simd, lines.get(index).unwrap_or(&zeros), half)
    };
    let split = {
        #[inline(always)]
        |octet: usize| {
            prefetch::<S, BYTES>(simd, run, 8 * half + 2 * octet);
            prefetch::<S, BYTES>(simd, run, 8 * half + 2 * octet + 1);
            let first = simd.split_pairs([load(4 * octet), load(4 * octet + 1)]);
            let second = simd.split_pairs([load(4 * octet + 2), load(4 * octet + 3)]);
            [simd.zip_tokens([first[0], second[0]]), simd.zip_tokens([first[1], second[1]])]
        }
    };
    // Written out, as below, so that every index is a constant.
    let [a, b, c, d] = [split(0), split(1), split(2), split(3)];
    [[a[0], b[0], c[0], d[0]], [a[1], b[1], c[1], d[1]]]
}

/// Adds the `planes` times `Q` queries' `factors` to their `sums`.
#[inline(always)]
fn add<S: Simd, const Q: usize>(
    simd: S,
    planes: &Planes<S>,
    factors: &[Factors; Q],
    sums: [&mut [i32; LANES]; Q],
) {
    let add_octet = {
        #[inline(always)]
        |mut partial: [[S::Ints; 2]; Q], plane: usize, octet: usize| {
            simd.register_barrier(&mut []);
            for q in 0..Q {
                let [high, low]: &[[i32; 8]; 2] = bytemuck::cast_ref(&factors[q]);
                partial[q] = simd.dot_two(partial[q], planes[plane][octet], [high, low], 2 * octet);
            }
            partial
        }
    };
    let add_plane = {
        #[inline(always)]
        |partial, plane| {
            let partial = add_octet(add_octet(partial, plane, 0), plane, 1);
            add_octet(add_octet(partial, plane, 2), plane, 3)
        }
    };
    let mut partial = add_plane([[simd.splat_int(0); 2]; Q], 0);
    for partial in partial.as_flattened_mut() {
        *partial = simd.shift_left(*partial, 8);
    }
    let partial = add_plane(partial, 1);
    for (sums, partial) in sums.into_iter().zip(partial) {
        let [high, low]: [S::Ints; 2] = cast(simd.unzip_tokens(cast(partial)));
        *sums = cast(simd.add_ints(simd.add_ints(simd.shift_left(high, 8), low), cast(*sums)));
    }
}
