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
    Attention, Format, GridMut, HeadPage, InputBlock, Inputs, Kernels, KvFormat, Matrix,
    PAGE_POSITIONS,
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

/// This many queries of one head, at position 4,000.
#[divan::bench(args = cases(&[1, 2, 48]))]
fn attention(bencher: Bencher, Case(kernels, count): Case<usize>) {
    let (layout, position) = (HeadPage { format: KvFormat::F16, head_dim: 64 }, 4000);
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
    };
    bencher
        .counter(ItemsCount::new(2 * position * queries.len()))
        .bench_local(|| kernels.attend(attention, GridMut::new(&mut out, 64), &mut scratch));
}
