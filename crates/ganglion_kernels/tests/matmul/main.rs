//! Matrix products, against decoded weights multiplied in double precision.
//!
//! The decoders share no code with the kernels, and `codec.rs` checks them against llama.cpp.

#[path = "../common/blocks.rs"]
mod blocks;
mod bundle;
#[path = "../common/mod.rs"]
mod common;
mod panels;

use blocks::{asset, decode, quantized_formats};
use bytemuck::Zeroable;
use common::{bits, dot, noise};
use ganglion_kernels::{
    Format, GridMut, InputBlock, Inputs, Kernels, Matrix, PANEL_ROWS, interleave,
};
use half::{bf16, f16};
use proptest::{
    prelude::*,
    sample::{Index, select},
};

const ROWS: usize = 19;
const COLS: usize = 512;

fn panels(format: Format, cols: usize, rows: &[u8]) -> Vec<u8> {
    let mut panels = vec![0; format.matrix_bytes(rows.len() / format.row_bytes(cols), cols)];
    let size = format.panel_bytes(cols);
    for (panel, rows) in panels.chunks_mut(size).zip(rows.chunks(size)) {
        interleave(format, rows.chunks(size / PANEL_ROWS), panel);
    }
    panels
}

/// `ROWS` GGUF rows of `COLS` weights.
fn rows(format: Format) -> Vec<u8> {
    // Multiples of 1/128, which every float format holds exactly.
    let exact = noise(1, ROWS * COLS).into_iter().map(|x| (x * 128.0).round() / 128.0);
    match format {
        Format::F32 => exact.flat_map(f32::to_le_bytes).collect(),
        Format::F16 => exact.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
        Format::Bf16 => exact.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
        _ => asset(format, "bytes"),
    }
}

#[derive(Clone)]
struct Weights {
    format: Format,
    cols: usize,
    panels: Vec<u8>,
    values: Vec<f32>,
}

impl Weights {
    fn new(format: Format, rows: &[u8]) -> Self {
        Self::with_cols(format, COLS, rows)
    }

    fn with_cols(format: Format, cols: usize, rows: &[u8]) -> Self {
        Self { format, cols, panels: panels(format, cols, rows), values: decode(format, rows) }
    }

    fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    fn of(format: Format) -> Self {
        Self::new(format, &rows(format))
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.format, self.cols, &self.panels)
    }

    fn times(&self, kernels: Kernels, inputs: &[f32]) -> Vec<f32> {
        let mut blocks =
            vec![InputBlock::zeroed(); inputs.len() / self.cols * InputBlock::count(self.cols)];
        kernels.round_inputs(inputs, &mut blocks);
        let mut out = vec![f32::NAN; inputs.len() / self.cols * self.rows()];
        kernels.matmul(
            self.matrix(),
            Inputs::new(inputs, &blocks, self.cols),
            GridMut::new(&mut out, self.rows()),
        );
        out
    }

    fn assert_products(&self, kernels: Kernels, inputs: &[f32], tolerance: f64) {
        for (input, out) in
            inputs.chunks(self.cols).zip(self.times(kernels, inputs).chunks(self.rows()))
        {
            for (row, &got) in self.values.chunks(self.cols).zip(out) {
                let (expected, size) =
                    (dot(row, input), (dot(row, row) * dot(input, input)).sqrt());
                let error = (f64::from(got) - expected).abs();
                assert!(
                    error <= tolerance * size,
                    "{} on {}: {got} for {expected}",
                    self.format,
                    kernels.name()
                );
            }
        }
    }
}

/// Inputs that rounding to blocks leaves as they are.
fn eight_bit_inputs(seed: u64, count: usize) -> Vec<f32> {
    let mut inputs: Vec<f32> = noise(seed, count).iter().map(|x| (x * 127.0).round()).collect();
    inputs.iter_mut().step_by(InputBlock::LEN).for_each(|x| *x = -127.0);
    inputs
}

fn every_case() -> impl Iterator<Item = (Weights, Kernels)> {
    let formats = Format::ALL.iter().copied().map(Weights::of);
    formats.flat_map(|weights| Kernels::available().map(move |kernels| (weights.clone(), kernels)))
}

#[test]
fn a_panel_keeps_every_weight() {
    for (weights, kernels) in every_case() {
        for (row, expected) in weights.values.chunks(COLS).enumerate() {
            let mut out = [0.0; COLS];
            kernels.matrix_row(weights.matrix(), row, &mut out);
            assert_eq!(out, expected, "{} on {}", weights.format, kernels.name());
        }
    }
}

#[test]
fn products_lose_nothing_when_the_inputs_fit_in_eight_bits() {
    let inputs = eight_bit_inputs(2, 7 * COLS);
    for (weights, kernels) in every_case() {
        weights.assert_products(kernels, &inputs, 2e-7);
    }
}

#[test]
fn products_of_any_inputs_are_off_by_their_rounding_at_most() {
    for (weights, kernels) in every_case() {
        weights.assert_products(kernels, &noise(3, 5 * COLS), 1e-3);
    }
}

#[test]
fn the_largest_codes_and_inputs_do_not_overflow() {
    for format in quantized_formats() {
        // The largest codes, and scales of one where they are whole halves.
        let (codes, scales) = match format {
            Format::Q8_0 => (0x7f, 0..2),
            Format::Q4_1 | Format::Q5_1 | Format::Q4K | Format::Q5K => (0xff, 0..4),
            Format::Q2K => (0xff, 80..84),
            Format::Q3K => (0xff, 108..110),
            Format::Q6K => (0xff, 208..210),
            Format::Tq1_0 => (0xff, 52..54),
            Format::Tq2_0 => (0xff, 64..66),
            Format::Mxfp4 | Format::Nvfp4 | Format::Iq1M => (0x77, 0..0),
            _ => (0xff, 0..2),
        };
        let mut block = vec![codes; format.block_bytes()];
        block[scales].as_chunks_mut().0.fill(f16::ONE.to_le_bytes());
        if format == Format::Iq3S {
            // Its signs, so that the weights are positive.
            block[74..106].fill(0);
        }
        let weights = Weights::new(format, &block.repeat(ROWS * COLS / format.block_len()));
        for kernels in Kernels::available() {
            // A tile, and a batch that is large enough to be unpacked.
            for pairs in [1, 8] {
                let inputs = [[127.0; COLS], [-127.0; COLS]].concat().repeat(pairs);
                weights.assert_products(kernels, &inputs, 1e-6);
            }
        }
    }
}

#[test]
fn every_batch_and_instruction_set_gives_the_bits_of_scalar_tokens_taken_one_by_one() {
    let inputs = noise(4, 15 * COLS);
    for weights in Format::ALL.iter().copied().map(Weights::of) {
        let alone: Vec<f32> =
            inputs.chunks(COLS).flat_map(|input| weights.times(Kernels::SCALAR, input)).collect();
        let batches = Kernels::available().flat_map(|kernels| {
            // Scalar tiles have one token, so all batches are alike.
            let most = if kernels.name() == Kernels::SCALAR.name() { 2 } else { 15 };
            (1..=most).map(move |tokens| (kernels, tokens))
        });
        for (kernels, tokens) in batches {
            let together = weights.times(kernels, &inputs[..tokens * COLS]);
            assert_eq!(
                bits(&together),
                bits(&alone[..tokens * ROWS]),
                "{} on {}",
                weights.format,
                kernels.name()
            );
        }
    }
}

#[test]
fn long_rows_times_many_picked_inputs_give_the_bits_of_scalar_code() {
    const TOKENS: usize = 21;
    let picks: Vec<u32> = (0..TOKENS as u32).rev().collect();
    for &format in Format::ALL {
        // A batch is unpacked at most 1,024 columns at a time. This ends in a short stretch.
        let cols = 1024 + format.block_len();
        let panels = panels(format, cols, &rows(format).repeat(3)[..ROWS * format.row_bytes(cols)]);
        let values = noise(7, TOKENS * cols);
        let product = |kernels: Kernels| {
            let mut blocks = vec![InputBlock::zeroed(); TOKENS * InputBlock::count(cols)];
            kernels.round_inputs(&values, &mut blocks);
            let inputs = Inputs::new(&values, &blocks, cols).picked(&picks);
            let mut out = vec![f32::NAN; TOKENS * ROWS];
            kernels.matmul(
                Matrix::new(format, cols, &panels),
                inputs,
                GridMut::new(&mut out, ROWS),
            );
            bits(&out)
        };
        let expected = product(Kernels::SCALAR);
        for kernels in Kernels::available() {
            assert!(product(kernels) == expected, "{format} on {}", kernels.name());
        }
    }
}

#[test]
fn more_tokens_than_pass_over_a_stretch_at_once_give_the_bits_of_tokens_taken_one_by_one() {
    let (weights, inputs) = (Weights::of(Format::Q4K), noise(8, 131 * COLS));
    let alone = inputs.chunks(COLS).flat_map(|input| weights.times(Kernels::SCALAR, input));
    let alone = bits(&alone.collect::<Vec<_>>());
    for kernels in Kernels::available() {
        assert!(bits(&weights.times(kernels, &inputs)) == alone, "on {}", kernels.name());
    }
}

#[test]
fn a_nan_input_is_not_rounded_away() {
    let mut inputs = noise(5, COLS);
    inputs[77] = f32::NAN;
    for (weights, kernels) in every_case() {
        assert!(weights.times(kernels, &inputs).iter().all(|out| out.is_nan()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn a_product_of_any_shape_is_right_and_has_the_bits_of_scalar_code(
        format in select(Format::ALL),
        (height, width, tokens) in (1..84_usize, 1..640_usize, 1..14_usize),
        first_block: Index,
        seed: u64,
    ) {
        let (cols, pool) = (width.next_multiple_of(format.block_len()), rows(format));
        let blocks = pool.chunks(format.block_bytes());
        let blocks = blocks.clone().cycle().skip(first_block.index(blocks.len()));
        let bytes: Vec<u8> = blocks.flatten().copied().take(height * format.row_bytes(cols)).collect();
        let weights = Weights::with_cols(format, cols, &bytes);

        weights.assert_products(Kernels::detect(), &eight_bit_inputs(seed, tokens * cols), 1e-6);
        let inputs = noise(seed, tokens * cols);
        let expected = bits(&weights.times(Kernels::SCALAR, &inputs));
        for kernels in Kernels::available().filter(|it| it.name() != Kernels::SCALAR.name()) {
            prop_assert!(bits(&weights.times(kernels, &inputs)) == expected, "on {}", kernels.name());
        }
    }
}
