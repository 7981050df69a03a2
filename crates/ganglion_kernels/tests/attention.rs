//! Attention, against a plain softmax in double precision.

mod common;

use common::{bits, dot, noise};
use ganglion_kernels::{
    Attention, GridMut, HeadPage, Kernels, KvFormat, PAGE_POSITIONS, SelectedPage,
};
use proptest::{prelude::*, sample::select};

const POSITIONS: usize = 300;
const GROUP: usize = 3;
const SINKS: [f32; 8] = [-1.0, 4.0, 0.5, 0.0, 2.0, -3.0, 1.0, 0.25];

struct Case {
    layout: HeadPage,
    group: usize,
    window: usize,
    sinks: &'static [f32],
    /// If it is set, every query sees these positions alone.
    selected: Option<Vec<usize>>,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        [
            (KvFormat::F16, 64, None, usize::MAX),
            (KvFormat::F16, 48, None, 70),
            (KvFormat::Q8, 16, None, usize::MAX),
            (KvFormat::F16, 576, Some(512), usize::MAX),
            (KvFormat::Q8, 40, Some(32), usize::MAX),
        ]
        .into_iter()
        .map(|(format, head_dim, latent, window)| Self {
            window,
            sinks: if window == usize::MAX { &[] } else { &SINKS[..GROUP] },
            ..Self::new(HeadPage { format, head_dim, latent }, GROUP, POSITIONS, 1)
        })
    }

    fn new(layout: HeadPage, group: usize, positions: usize, seed: u64) -> Self {
        let len = positions * layout.head_dim;
        let (queries, keys, values) =
            (noise(seed, group * len), noise(seed + 1, len), noise(seed + 2, len));
        // Scores keep their spread however long a key is.
        let shrink = (64.0 / layout.head_dim as f32).sqrt().min(1.0);
        let queries = queries.iter().map(|x| x * shrink).collect();
        let values = if layout.latent.is_some() { keys.clone() } else { values };
        Self {
            layout,
            group,
            window: usize::MAX,
            sinks: &[],
            selected: None,
            queries,
            keys,
            values,
        }
    }

    /// Feeds all the positions, `chunk` at a time.
    fn run(&self, kernels: Kernels, chunk: usize) -> Vec<f32> {
        let Self { layout, window, sinks, .. } = *self;
        let (dim, stride) = (layout.head_dim, self.group * layout.head_dim);
        let mut pages =
            vec![vec![0; layout.bytes()]; (self.keys.len() / dim).div_ceil(PAGE_POSITIONS)];
        let (positions, width) = (self.keys.len() / dim, self.group * layout.value_dim());
        let (mut out, mut scratch) =
            (vec![0.0; positions * width], vec![f32::NAN; Attention::SCRATCH]);
        let by_page = self
            .selected
            .iter()
            .flat_map(|it| it.chunk_by(|a, b| a / PAGE_POSITIONS == b / PAGE_POSITIONS));
        let selected = &by_page
            .map(|page| SelectedPage {
                index: (page[0] / PAGE_POSITIONS) as u32,
                positions: page.iter().map(|at| 1 << (at % PAGE_POSITIONS)).sum(),
            })
            .collect::<Vec<_>>();
        for (position, band) in GridMut::new(&mut out, width).bands(chunk) {
            for at in position..position + band.rows() {
                let (key, value) = (&self.keys[at * dim..][..dim], &self.values[at * dim..][..dim]);
                kernels.store_kv(layout, &mut pages[at / PAGE_POSITIONS], at, key, value);
            }
            let (pages, queries) =
                (&|page: usize| &pages[page][..], &self.queries[position * stride..]);
            kernels.attend(
                Attention {
                    layout,
                    pages,
                    queries,
                    stride,
                    position,
                    scale: 0.9,
                    window,
                    sinks,
                    selected,
                },
                band,
                &mut scratch,
            );
        }
        out
    }

    fn assert_softmax(&self, out: &[f32]) {
        let dim = self.layout.head_dim;
        let tolerance = if self.layout.format == KvFormat::F16 { 2e-3 } else { 2e-2 };
        let outs = out.chunks(self.layout.value_dim());
        for (index, (query, out)) in self.queries.chunks(dim).zip(outs).enumerate() {
            let end = index / self.group + 1;
            let causal = || (end.saturating_sub(self.window)..end).collect();
            let seen = self.selected.clone().unwrap_or_else(causal);
            for (&got, expected) in out.iter().zip(self.expected(query, &seen, index % self.group))
            {
                assert!(
                    (f64::from(got) - expected).abs() < tolerance,
                    "query {index}: {got} for {expected}"
                );
            }
        }
    }

    fn expected(&self, query: &[f32], seen: &[usize], head: usize) -> Vec<f64> {
        let (dim, seen) = (query.len(), seen.iter());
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
        (0..self.layout.value_dim())
            .map(|i| mix(i) / (weights.iter().sum::<f64>() + sunk))
            .collect()
    }
}

#[test]
fn attention_is_a_causal_softmax() {
    for case in Case::all() {
        case.assert_softmax(&case.run(Kernels::detect(), POSITIONS));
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
fn a_sparse_query_sees_its_selected_positions_alone() {
    let blocks = |at: &usize| [0, 3, 4, 9, 30, 31, 47, 60, 61, 74].contains(&(at / 4));
    for selected in
        [(0..POSITIONS).filter(blocks).collect(), (1..POSITIONS).step_by(3).collect(), vec![77]]
    {
        let layout = HeadPage { format: KvFormat::F16, head_dim: 48, latent: None };
        let case = Case { selected: Some(selected), ..Case::new(layout, GROUP, POSITIONS, 5) };
        let expected = case.run(Kernels::SCALAR, POSITIONS);
        case.assert_softmax(&expected);
        Kernels::available()
            .for_each(|it| assert!(bits(&case.run(it, POSITIONS)) == bits(&expected)));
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

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn attention_of_any_shape_is_right_and_has_the_bits_of_scalar_code(
        format in select(&[KvFormat::F16, KvFormat::Q8][..]),
        (head_dim, group, positions) in (1..80_usize, 1..=SINKS.len(), 1..80_usize),
        (window, chunk) in (prop_oneof![Just(usize::MAX), 1..80_usize], 1..80_usize),
        has_sinks: bool,
        rope in proptest::option::of(0..16_usize),
        seed: u32,
    ) {
        let sinks = if has_sinks { &SINKS[..group] } else { &[] };
        let latent = rope.map(|rope| head_dim.saturating_sub(rope).max(1));
        let layout = HeadPage { format, head_dim, latent };
        let case = Case { window, sinks, ..Case::new(layout, group, positions, seed.into()) };
        let expected = case.run(Kernels::SCALAR, 1);
        case.assert_softmax(&expected);
        for kernels in Kernels::available() {
            prop_assert!(bits(&case.run(kernels, chunk)) == bits(&expected), "on {}", kernels.name());
        }
    }
}
