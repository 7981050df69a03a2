//! The recurrent mixers, against their definitions in double precision.

mod common;

use std::ops::Range;

use common::{bits, dot, noise};
use ganglion_kernels::{Convolution, DeltaHead, GridMut, Kernels, Scan};

const POSITIONS: usize = 45;

/// One head's inputs. A row is a query, a key, a value, and the write and decay gates.
struct Case {
    key_dim: usize,
    value_dim: usize,
    taps: usize,
    rows: Vec<Vec<f32>>,
    weights: Vec<f32>,
}

impl Case {
    const BIAS: f32 = 0.3;
    const SCALE: f32 = -0.2;

    /// With the usual widths, odd ones, the widest, and inputs so faint that the epsilon counts.
    fn all() -> impl Iterator<Item = Self> {
        let shapes = [(128, 128, 4, 2.0), (7, 21, 1, 30.0), (512, 512, 2, 1.0), (16, 3, 16, 1e-3)];
        shapes.into_iter().map(|(key_dim, value_dim, taps, gain)| {
            let channels = 2 * key_dim + value_dim;
            let row = |seed| noise(seed as u64, channels + 2).iter().map(|x| x * gain).collect();
            let rows = (1..POSITIONS + taps).map(row).collect();
            Self { key_dim, value_dim, taps, rows, weights: noise(99, taps * channels) }
        })
    }

    fn channels(&self) -> usize {
        2 * self.key_dim + self.value_dim
    }

    fn convolved(&self, position: usize) -> Vec<f64> {
        let sum = |channel: usize| {
            let inputs: Vec<_> =
                self.rows[position..][..self.taps].iter().map(|row| row[channel]).collect();
            let weights: Vec<_> =
                self.weights.chunks(self.channels()).map(|tap| tap[channel]).collect();
            dot(&inputs, &weights)
        };
        (0..self.channels()).map(sum).collect()
    }

    /// What each position reads from the state.
    fn expected(&self) -> Vec<f64> {
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let product = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let unit = |x: &[f64]| x.iter().map(|it| it / (product(x, x) + 1e-6).sqrt()).collect();
        let (dim, mut out) = (self.key_dim, Vec::new());
        let mut columns = vec![vec![0.0; dim]; self.value_dim];
        for position in 0..POSITIONS {
            let mixed: Vec<_> = self.convolved(position).iter().map(|&x| x * sigmoid(x)).collect();
            let (query, key): (Vec<_>, Vec<_>) = (unit(&mixed[..dim]), unit(&mixed[dim..2 * dim]));
            let gates = &self.rows[position + self.taps - 1][self.channels()..];
            let softplus = f64::from(gates[1] + Self::BIAS).exp().ln_1p();
            for (column, value) in columns.iter_mut().zip(&mixed[2 * dim..]) {
                column.iter_mut().for_each(|it| *it *= (f64::from(Self::SCALE) * softplus).exp());
                let change = (value - product(column, &key)) * sigmoid(gates[0].into());
                column.iter_mut().zip(&key).for_each(|(it, key)| *it += key * change);
                out.push(product(column, &query) / (dim as f64).sqrt());
            }
        }
        out
    }

    /// Computes each range of positions in a call, which leaves up to `lag` out of the state.
    fn run(
        &self,
        kernels: Kernels,
        calls: impl Iterator<Item = Range<usize>>,
        lag: usize,
    ) -> Vec<f32> {
        let &Self { key_dim, value_dim, taps, .. } = self;
        let head = DeltaHead {
            convolution: Convolution {
                rows: &|index| &self.rows[index],
                weights: &self.weights,
                bias: &[],
                taps,
                dilation: 1,
            },
            key_dim,
            value_dim,
            query: 0,
            key: key_dim,
            value: 2 * key_dim,
            write: self.channels(),
            decay: self.channels() + 1,
            decay_bias: Self::BIAS,
            decay_scale: Self::SCALE,
        };
        let mut state = vec![0.0; DeltaHead::state_len(key_dim, value_dim)];
        let (mut out, mut from) = (vec![f32::NAN; POSITIONS * value_dim], 0);
        for Range { start, end } in calls {
            let (folded, scratch) =
                (end.saturating_sub(lag), &mut vec![f32::NAN; DeltaHead::SCRATCH]);
            let out = &mut GridMut::new(&mut out[start * value_dim..end * value_dim], value_dim);
            kernels.delta_rule(head, from..end, folded, &mut state, out, scratch);
            from = folded;
        }
        out
    }
}

fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..POSITIONS).step_by(len).map(move |start| start..POSITIONS.min(start + len))
}

fn assert_close(got: &[f32], expected: &[f64]) {
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(got.len() == expected.len() && largest > 0.0);
    for (index, (&got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(got) - expected).abs() < 1e-5 * largest,
            "{index}: {got} for {expected}"
        );
    }
}

#[test]
fn a_head_decays_corrects_and_reads_its_state() {
    for case in Case::all() {
        assert_close(&case.run(Kernels::detect(), chunks(POSITIONS), 0), &case.expected());
    }
}

#[test]
fn no_bit_depends_on_the_instruction_set_the_calls_or_how_far_the_state_lags() {
    for case in Case::all().filter(|case| case.key_dim <= 128) {
        let expected = bits(&case.run(Kernels::SCALAR, chunks(POSITIONS), 0));
        for kernels in Kernels::available() {
            for (len, lag) in [(1, 1), (3, 16), (7, 0), (20, 5), (POSITIONS, 16)] {
                let got = bits(&case.run(kernels, chunks(len), lag));
                assert!(got == expected, "{} in calls of {len}, {lag} behind", kernels.name());
            }
        }
    }
}

#[test]
fn a_gated_convolution_weighs_each_channels_last_inputs() {
    for case in Case::all() {
        let gates = noise(7, case.channels());
        let convolution = Convolution {
            rows: &|index| &case.rows[index],
            weights: &case.weights,
            bias: &[],
            taps: case.taps,
            dilation: 1,
        };
        let run = |kernels: Kernels| {
            let mut out = vec![f32::NAN; case.channels()];
            kernels.convolve(convolution, 9, &mut out);
            kernels.scale_each(&mut out, &gates);
            out
        };
        let gated =
            case.convolved(9).into_iter().zip(&gates).map(|(sum, &gate)| sum * f64::from(gate));
        assert_close(&run(Kernels::SCALAR), &gated.collect::<Vec<_>>());
        Kernels::available().for_each(|it| assert_eq!(bits(&run(it)), bits(&run(Kernels::SCALAR))));
    }
}

/// Two heads of a scan, on a case's channels: `B` and `C` are its query and key, and `x` its value.
impl Case {
    const SKIP: f32 = 0.7;

    fn scan(
        &self,
        kernels: Kernels,
        calls: impl Iterator<Item = Range<usize>>,
        lag: usize,
    ) -> Vec<f32> {
        let (state_dim, head_dim, rows) =
            (self.key_dim, self.value_dim / 2, &|index: usize| &self.rows[index][..]);
        let scan = Scan {
            convolution: Convolution {
                rows,
                weights: &self.weights,
                bias: &[],
                taps: self.taps,
                dilation: 1,
            },
            state_dim,
            head_dim,
            b: 0,
            c: state_dim,
            x: 2 * state_dim,
            step: self.channels(),
            step_bias: &[Self::BIAS; 2],
            decay_scale: &[Self::SCALE; 2],
            skip: &[Self::SKIP; 2],
        };
        let (mut states, width) =
            (vec![0.0; 2 * DeltaHead::state_len(state_dim, head_dim)], 2 * head_dim);
        let (mut out, mut from) = (vec![f32::NAN; POSITIONS * width], 0);
        for Range { start, end } in calls {
            let (folded, scratch) =
                (end.saturating_sub(lag), &mut vec![f32::NAN; DeltaHead::SCRATCH]);
            let out = &mut GridMut::new(&mut out[start * width..end * width], width);
            kernels.scan(scan, from..end, folded, &mut states, out, scratch);
            from = folded;
        }
        out
    }

    fn expected_scan(&self) -> Vec<f64> {
        let (state_dim, head_dim, mut out) = (self.key_dim, self.value_dim / 2, Vec::new());
        let mut columns = vec![vec![0.0; state_dim]; 2 * head_dim];
        for position in 0..POSITIONS {
            let inputs: Vec<_> =
                self.convolved(position).iter().map(|x| x / (1.0 + (-x).exp())).collect();
            let steps = &self.rows[position + self.taps - 1][self.channels()..];
            for (index, (column, x)) in columns.iter_mut().zip(&inputs[2 * state_dim..]).enumerate()
            {
                let step = f64::from(steps[index / head_dim] + Self::BIAS).exp().ln_1p();
                for (state, b) in column.iter_mut().zip(&inputs) {
                    *state = *state * (f64::from(Self::SCALE) * step).exp() + b * x * step;
                }
                let read: f64 =
                    column.iter().zip(&inputs[state_dim..]).map(|(state, c)| state * c).sum();
                out.push(read + x * f64::from(Self::SKIP));
            }
        }
        out
    }
}

#[test]
fn a_scan_follows_its_recurrence_and_no_bit_depends_on_how_it_is_run() {
    for case in Case::all() {
        let expected = case.scan(Kernels::SCALAR, chunks(POSITIONS), 0);
        assert_close(&expected, &case.expected_scan());
        for kernels in Kernels::available() {
            for (len, lag) in [(1, 1), (3, 16), (7, 0), (20, 5)] {
                let got = case.scan(kernels, chunks(len), lag);
                assert!(
                    bits(&got) == bits(&expected),
                    "{} in calls of {len}, {lag} behind",
                    kernels.name()
                );
            }
        }
    }
}
