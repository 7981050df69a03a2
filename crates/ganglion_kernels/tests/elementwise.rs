//! Row operations, against their definitions in double precision.

mod common;

use common::{bits, dot, noise};
use ganglion_kernels::Kernels;
use proptest::prelude::*;

/// No multiple of any vector's length.
const LEN: usize = 102;

fn check(operation: impl Fn(Kernels, &mut [f32]), expected: impl Fn(&[f64], usize) -> f64) {
    check_on(noise(1, LEN), operation, expected);
}

/// Checks `operation` against `expected`, and that every instruction set gives the same bits.
fn check_on(
    input: Vec<f32>,
    operation: impl Fn(Kernels, &mut [f32]),
    expected: impl Fn(&[f64], usize) -> f64,
) {
    let run = |kernels| {
        let mut row = input.clone();
        operation(kernels, &mut row);
        row
    };
    let (scalar, wide) =
        (run(Kernels::SCALAR), input.iter().map(|&x| f64::from(x)).collect::<Vec<_>>());
    for (i, &got) in scalar.iter().enumerate() {
        assert!(
            (f64::from(got) - expected(&wide, i)).abs() < 1e-6,
            "{i}: {got} for {}",
            expected(&wide, i)
        );
    }
    Kernels::available().for_each(|kernels| assert_eq!(bits(&run(kernels)), bits(&scalar)));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn the_norm_divides_by_the_root_mean_square(len in 1..300_usize, seed: u64) {
        let (values, weights) = (noise(seed, len), noise(!seed, len));
        let root = (dot(&values, &values) / len as f64 + 0.25).sqrt();
        check_on(
            weights.clone(),
            |kernels, row| kernels.rms_norm(&values, &weights, 0.25, row),
            |x, i| x[i] * f64::from(values[i]) / root,
        );
    }

    #[test]
    fn swiglu_gates_by_silu(len in 1..300_usize, seed: u64) {
        let ups = noise(!seed, len);
        check_on(
            noise(seed, len),
            |kernels, row| kernels.swiglu(row, &ups),
            |x, i| f64::from(ups[i]) * x[i] / (1.0 + (-x[i]).exp()),
        );
    }
}

#[test]
fn a_quarter_turn_swaps_a_heads_halves() {
    let rotation = [[0.0; 17], [1.0; 17]].concat();
    check(
        |kernels, row| kernels.rotate(row, 34, &rotation),
        |x, i| if i % 34 < 17 { -x[i + 17] } else { x[i - 17] },
    );
}

#[test]
fn a_short_rotation_leaves_the_end_of_a_head() {
    let rotation = [[0.0; 4], [1.0; 4]].concat();
    let turned = |x: &[f64], i: usize| match i % 34 {
        0..4 => -x[i + 4],
        4..8 => x[i - 4],
        _ => x[i],
    };
    check(|kernels, row| kernels.rotate(row, 34, &rotation), turned);
}

#[test]
fn each_head_is_normalised_alone() {
    let root = |head: &[f64]| (head.iter().map(|x| x * x).sum::<f64>() / 34.0 + 0.25).sqrt();
    let normed = |x: &[f64], i: usize| x[i] / root(&x[i / 34 * 34..][..34]);
    check(|kernels, row| kernels.rms_norm_each(row, 34, &[], 0.25), normed);
    check(
        |kernels, row| kernels.rms_norm_each(row, 34, &[0.5; 34], 0.25),
        |x, i| normed(x, i) / 2.0,
    );
}

#[test]
fn the_other_gates_follow_their_definitions() {
    let sigmoid = |x: f64| (1.0 + (-x).exp()).recip();
    let inner = |x: f64| (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
    check(|kernels, row| kernels.geglu(row, &[2.0; LEN]), |x, i| x[i] * (1.0 + inner(x[i]).tanh()));
    check(|kernels, row| kernels.gate(row, &[0.5; LEN]), |x, i| x[i] * sigmoid(0.5));
    check(|kernels, row| kernels.soft_cap(row, 0.5), |x, i| 0.5 * (x[i] / 0.5).tanh());
    check(
        |kernels, row| kernels.clamped_swiglu(row, &[-2.0; LEN], 1.5, 0.25),
        |x, i| x[i].min(0.25) * sigmoid(1.5 * x[i].min(0.25)) * 0.75,
    );
}

#[test]
fn exact_sums_keep_a_small_term_between_large_ones_that_cancel() {
    let small = noise(2, LEN);
    let operation = |kernels: Kernels, row: &mut [f32]| {
        let mut sums = [0; LEN];
        for (terms, scale) in [(&[1e6; LEN][..], 1.0), (&small, 0.5), (&[1e6; LEN], -1.0)] {
            assert!(kernels.add_exact(&mut sums, terms, scale));
        }
        kernels.drain_exact(&mut sums, 3.0, row);
        assert_eq!(sums, [0; LEN]);
    };
    check(operation, |x, i| x[i] + 1.5 * f64::from(small[i]));
}

#[test]
fn exact_sums_report_what_they_cannot_hold() {
    for term in [f32::NAN, f32::INFINITY, -4e7] {
        Kernels::available()
            .for_each(|kernels| assert!(!kernels.add_exact(&mut [0; 2], &[1.0, term], 1.0)));
    }
}
