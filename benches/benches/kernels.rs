//! The kernels on one thread, for each vector instruction set that this CPU has.
//!
//! An item is one multiply-add.

use std::fmt;

use bytemuck::Zeroable;
use divan::{
    Bencher,
    counter::{BytesCount, ItemsCount},
};
use ganglion_kernels::{
    Attention, Format, GridMut, HeadPage, InputBlock, InputGroup, Inputs, Kernels, KvFormat,
    Matrix, PAGE_POSITIONS, PANEL_ROWS, RowInput, RowSum,
};

const COLS: usize = 2048;

fn main() {
    divan::main();
}

#[derive(Clone, Copy)]
struct Case<T>(Kernels, T);

impl<T: fmt::Debug> fmt::Display for Case<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.0.name(), self.1)
    }
}

fn cases<T: Copy>(values: &[T]) -> Vec<Case<T>> {
    let vector = Kernels::available().filter(|kernels| kernels.name() != Kernels::SCALAR.name());
    vector.flat_map(|kernels| values.iter().map(move |&value| Case(kernels, value))).collect()
}

fn product(bencher: Bencher, Case(kernels, format): Case<Format>, rows: usize, tokens: usize) {
    // This byte makes an ordinary number of every scale and float.
    let weights = vec![0x3c; format.matrix_bytes(rows, COLS)];
    let values: Vec<f32> = (0..tokens * COLS).map(|i| (i as f32).sin()).collect();
    let mut blocks = vec![InputBlock::zeroed(); values.len() / InputBlock::LEN];
    kernels.round_inputs(&values, &mut blocks);
    let mut out = vec![0.0; tokens * rows];
    let (matrix, inputs) =
        (Matrix::new(format, COLS, &weights), Inputs::new(&values, &blocks, COLS));
    bencher
        .counter(BytesCount::new(weights.len()))
        .counter(ItemsCount::new(rows * COLS * tokens))
        .bench_local(|| kernels.matmul(matrix, inputs, GridMut::new(&mut out, rows)));
}

/// One token, with weights too large for any cache.
#[divan::bench(args = cases(Format::ALL), sample_count = 10)]
fn decode(bencher: Bencher, case: Case<Format>) {
    product(bencher, case, 1 << 17, 1);
}

/// A drafted run of five tokens.
#[divan::bench(args = cases(Format::ALL), sample_count = 10)]
fn verify(bencher: Bencher, case: Case<Format>) {
    product(bencher, case, 1 << 17, 5);
}

#[divan::bench(args = cases(Format::ALL), sample_count = 30)]
fn prefill(bencher: Bencher, case: Case<Format>) {
    product(bencher, case, 1024, 96);
}

/// This many KiB of GGUF rows to panels: in the second cache, and too many for any cache.
#[divan::bench(args = cases(Format::ALL), consts = [256, 262_144], sample_count = 20)]
fn interleave<const KIB: usize>(bencher: Bencher, Case(kernels, format): Case<Format>) {
    let size = format.panel_bytes(COLS);
    let rows = vec![0x3c; (KIB << 10) / size * size];
    // A slot starts on a cache line.
    let mut slot = vec![1; rows.len() + 64];
    let start = slot.as_ptr().align_offset(64);
    bencher.counter(BytesCount::new(rows.len())).bench_local(|| {
        for (rows, panel) in rows.chunks(size).zip(slot[start..].chunks_mut(size)) {
            kernels.interleave(format, rows.chunks(size / PANEL_ROWS), panel);
        }
    });
}

/// This many queries of one head, at position 4,000.
#[divan::bench(args = cases(&[1, 2, 48]))]
fn attention(bencher: Bencher, Case(kernels, count): Case<usize>) {
    let (layout, position) = (HeadPage { format: KvFormat::F16, head_dim: 64, latent: None }, 4000);
    let cache = vec![vec![0x2c; layout.bytes()]; 4096 / PAGE_POSITIONS];
    let queries = vec![0.1; count * 64];
    let (mut out, mut scratch) = (queries.clone(), vec![0.0; Attention::SCRATCH]);
    let pages = &|page: usize| &cache[page][..];
    let attention = Attention {
        layout,
        pages,
        queries: &queries,
        stride: 64,
        position,
        scale: 0.125,
        window: usize::MAX,
        sinks: &[],
        selected: &[],
    };
    bencher
        .counter(ItemsCount::new(2 * position * queries.len()))
        .bench_local(|| kernels.attend(attention, GridMut::new(&mut out, 64), &mut scratch));
}

/// Rows of 4,096 weights, in calls of up to 64.
mod bundle_rows {
    use super::*;

    const COLS: usize = 4096;
    const CALL: usize = 64;
    const FORMATS: &[Format] = &[Format::F16, Format::Q8_0, Format::Q4_0];

    /// Times `call` on a random tenth of a buffer too large for any cache, a new tenth each sample.
    fn scattered(bencher: Bencher, format: Format, mut call: impl FnMut(&[&[u8]])) {
        let (size, mut state) = (format.bundle_row_bytes(COLS), 1_u64);
        let bytes = vec![0x1c; 1 << 30];
        let mut pick = |ten| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            &bytes[(10 * ten + (state >> 33) as usize % 10) * (size + 32)..]
        };
        let count = bytes.len() / (size + 32) / 10;
        let tenths: Vec<Vec<&[u8]>> =
            (0..10).map(|_| (0..count).map(&mut pick).collect()).collect();
        let mut tenths = tenths.iter().cycle();
        bencher
            .counter(BytesCount::new(count * size))
            .counter(ItemsCount::new(count * COLS))
            .bench_local(|| tenths.next().unwrap().chunks(CALL).for_each(&mut call));
    }

    /// Times `call` on the same `count` rows, each of which it uses for that many `tokens`.
    fn cached(
        bencher: Bencher,
        format: Format,
        count: usize,
        tokens: usize,
        mut call: impl FnMut(&[&[u8]]),
    ) {
        let size = format.bundle_row_bytes(COLS);
        let bytes = vec![0x1c; count * (size + 32)];
        let rows: Vec<&[u8]> = bytes.chunks(size + 32).collect();
        bencher.counter(ItemsCount::new(count * COLS * tokens)).bench_local(|| call(&rows));
    }

    fn products(
        Case(kernels, format): Case<Format>,
        tokens: usize,
        time: impl FnOnce(&mut dyn FnMut(&[&[u8]])),
    ) {
        let values: Vec<f32> = (0..tokens * COLS).map(|i| (i as f32).sin()).collect();
        let mut blocks = vec![InputBlock::zeroed(); tokens * InputBlock::count(COLS)];
        let mut groups = vec![InputGroup::zeroed(); tokens * InputGroup::count(COLS)];
        kernels.round_inputs(&values, &mut blocks);
        kernels.group_inputs(&blocks, &mut groups);
        let inputs: Vec<_> = (values.chunks(COLS).zip(groups.chunks(InputGroup::count(COLS))))
            .map(|(values, groups)| RowInput { values, groups })
            .collect();
        let mut out = vec![0.0; tokens * CALL];
        time(&mut |rows| kernels.dot_rows_many(format, rows, &inputs, &mut out));
    }

    /// Adds rows, and pours them after each call.
    fn sums(Case(kernels, format): Case<Format>, factor: f32) -> impl FnMut(&[&[u8]]) {
        let (mut sum, mut sums) = (RowSum::new(COLS), vec![0; COLS]);
        move |rows| {
            assert!(kernels.add_rows(format, COLS, rows, &[factor; CALL][..rows.len()], &mut sum));
            kernels.pour(&mut sum, &mut sums);
        }
    }

    #[divan::bench(args = cases(FORMATS), sample_count = 20)]
    fn dot_scattered(bencher: Bencher, case: Case<Format>) {
        products(case, 1, |call| scattered(bencher, case.1, call));
    }

    /// For this many tokens.
    #[divan::bench(args = cases(FORMATS), consts = [1, 48])]
    fn dot_cached<const TOKENS: usize>(bencher: Bencher, case: Case<Format>) {
        products(case, TOKENS, |call| cached(bencher, case.1, CALL, TOKENS, call));
    }

    #[divan::bench(args = cases(FORMATS), sample_count = 20)]
    fn add_scattered(bencher: Bencher, case: Case<Format>) {
        scattered(bencher, case.1, sums(case, 0.01));
    }

    /// With this many rows for each pour.
    #[divan::bench(args = cases(FORMATS), consts = [1, 8, 64])]
    fn add_cached<const ROWS: usize>(bencher: Bencher, case: Case<Format>) {
        cached(bencher, case.1, ROWS, 1, sums(case, 0.01));
    }

    /// With factors so large that every term needs 64 bits.
    #[divan::bench(args = cases(&[Format::Q4_0]))]
    fn add_giants(bencher: Bencher, case: Case<Format>) {
        cached(bencher, case.1, CALL, 1, sums(case, 1e4));
    }
}
