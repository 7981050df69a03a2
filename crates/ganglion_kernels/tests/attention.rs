//! Attention, against a plain softmax in double precision.

mod common;

use std::ops::Range;

use common::{bits, dot, noise};
use ganglion_kernels::{Attention, GridMut, HeadPage, Kernels, KvFormat, PAGE_POSITIONS};

const POSITIONS: usize = 300;
const GROUP: usize = 3;

struct Case {
    layout: HeadPage,
    window: usize,
    sinks: &'static [f32],
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        [(KvFormat::F16, 64, usize::MAX), (KvFormat::F16, 48, 70), (KvFormat::Q8, 16, usize::MAX)]
            .into_iter()
            .map(|(format, head_dim, window)| Self {
                layout: HeadPage { format, head_dim },
                window,
                sinks: if window == usize::MAX { &[] } else { &[-1.0, 4.0, 0.5] },
                queries: noise(1, POSITIONS * GROUP * head_dim),
                keys: noise(2, POSITIONS * head_dim),
                values: noise(3, POSITIONS * head_dim),
            })
    }

    /// Feeds all the positions, `chunk` at a time.
    fn run(&self, kernels: Kernels, chunk: usize) -> Vec<f32> {
        let Self { layout, window, sinks, .. } = *self;
        let (dim, stride) = (layout.head_dim, GROUP * layout.head_dim);
        let mut pages = vec![vec![0; layout.bytes()]; POSITIONS.div_ceil(PAGE_POSITIONS)];
        let (mut out, mut scratch) =
            (vec![0.0; self.queries.len()], vec![f32::NAN; Attention::SCRATCH]);
        for (position, band) in GridMut::new(&mut out, stride).bands(chunk) {
            for at in position..position + band.rows() {
                let (key, value) = (&self.keys[at * dim..][..dim], &self.values[at * dim..][..dim]);
                kernels.store_kv(layout, &mut pages[at / PAGE_POSITIONS], at, key, value);
            }
            let (pages, queries) =
                (&|page: usize| &pages[page][..], &self.queries[position * stride..]);
            kernels.attend(
                Attention { layout, pages, queries, stride, position, scale: 0.9, window, sinks },
                band,
                &mut scratch,
            );
        }
        out
    }

    fn expected(&self, query: &[f32], seen: Range<usize>, head: usize) -> Vec<f64> {
        let dim = query.len();
        let weights: Vec<f64> = seen
            .clone()
            .map(|at| (0.9 * dot(query, &self.keys[at * dim..][..dim])).exp())
            .collect();
        let mix = |i: usize| {
            seen.clone()
                .zip(&weights)
                .map(|(at, w)| w * f64::from(self.values[at * dim + i]))
                .sum::<f64>()
        };
        let sunk = self.sinks.get(head).map_or(0.0, |&sink| f64::from(sink).exp());
        (0..dim).map(|i| mix(i) / (weights.iter().sum::<f64>() + sunk)).collect()
    }
}

#[test]
fn attention_is_a_causal_softmax() {
    for case in Case::all() {
        let dim = case.layout.head_dim;
        let tolerance = if case.layout.format == KvFormat::F16 { 2e-3 } else { 2e-2 };
        let out = case.run(Kernels::detect(), POSITIONS);
        for (index, (query, out)) in case.queries.chunks(dim).zip(out.chunks(dim)).enumerate() {
            let end = index / GROUP + 1;
            for (&got, expected) in out.iter().zip(case.expected(
                query,
                end.saturating_sub(case.window)..end,
                index % GROUP,
            )) {
                assert!(
                    (f64::from(got) - expected).abs() < tolerance,
                    "query {index}: {got} for {expected}"
                );
            }
        }
    }
}

#[test]
fn every_chunking_and_instruction_set_gives_the_same_bits() {
    for case in Case::all() {
        let expected = bits(&case.run(Kernels::SCALAR, 1));
        for kernels in Kernels::available() {
            for chunk in [1, 3, 37, POSITIONS] {
                assert!(
                    bits(&case.run(kernels, chunk)) == expected,
                    "{} by {chunk}",
                    kernels.name()
                );
            }
        }
    }
}

#[test]
fn a_huge_value_at_a_later_position_does_not_reach_back() {
    let mut case = Case::all().next().unwrap();
    let before = case.run(Kernels::detect(), POSITIONS);
    let dim = case.layout.head_dim;
    case.values[10 * dim] = 1e9;
    let earlier = ..10 * GROUP * dim;
    assert_eq!(bits(&case.run(Kernels::detect(), POSITIONS)[earlier]), bits(&before[earlier]));
}
