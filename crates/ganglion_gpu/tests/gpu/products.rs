use bytemuck::Zeroable;
use ganglion_gpu::{
    Gpu, has_shader,
    kernels::{Activate, Multiply, Piece, Rows, Sort},
};
use ganglion_kernels::{
    Format, GridMut, InputBlock, Inputs, Matrix, PANEL_ROWS, interleave, quantize,
};

use crate::{SCALAR, assert_close, blocks::asset, gpus, noise, read};

/// The shape of the matrices in the asset.
const ROWS: usize = 19;
const COLS: usize = 512;
const OUTPUT: usize = 1 << 17;
/// An input that lies between two codes may be rounded to either.
const ROUNDED: f32 = 1e-3;

fn panels(format: Format, cols: usize, rows: &[u8]) -> Vec<u8> {
    let mut panels = vec![0; format.matrix_bytes(rows.len() / format.row_bytes(cols), cols)];
    let size = format.panel_bytes(cols);
    for (panel, rows) in panels.chunks_mut(size).zip(rows.chunks(size)) {
        interleave(format, rows.chunks(size / PANEL_ROWS), panel);
    }
    panels
}

fn random_panels(format: Format, seed: usize, [rows, cols]: [usize; 2]) -> Vec<u8> {
    let mut bytes = vec![0; rows * format.row_bytes(cols)];
    quantize(format, &noise(seed as u64, rows * cols), &mut bytes);
    panels(format, cols, &bytes)
}

fn on_the_cpu(matrix: Matrix, inputs: &[f32], [rows, cols]: [usize; 2]) -> Vec<f32> {
    let count = inputs.len() / cols;
    let (mut blocks, mut out) =
        (vec![InputBlock::zeroed(); count * InputBlock::count(cols)], vec![0.0; count * rows]);
    inputs
        .chunks(cols)
        .zip(blocks.chunks_mut(InputBlock::count(cols).max(1)))
        .for_each(|(row, blocks)| SCALAR.round_inputs(row, blocks));
    SCALAR.matmul(matrix, Inputs::new(inputs, &blocks, cols), GridMut::new(&mut out, rows));
    out
}

fn give_inputs(gpu: &mut Gpu, inputs: &[f32], len: usize) {
    gpu.write(0, inputs);
    gpu.activate(inputs.len() / len, Activate { len, ..Activate::default() });
}

#[test]
fn on_a_gpu_each_format_gives_the_scalar_kernels_products() {
    let Some(mut gpu) = gpus().last() else { return };
    let formats: Vec<_> = Format::ALL.iter().copied().filter(|&it| has_shader(it)).collect();
    assert_eq!(formats.len(), 16);
    for format in formats {
        let weights = match format.is_quantized() {
            true => panels(format, COLS, &asset(format, "bytes")),
            false => random_panels(format, 1, [ROWS, COLS]),
        };
        let buffer = gpu.weights_buffer(weights.len());
        gpu.write_weights(buffer, 0, &weights);
        for rows in [1, 3, 37] {
            let inputs = noise(2, rows * COLS);
            give_inputs(&mut gpu, &inputs, COLS);
            let product = Multiply {
                cols: COLS,
                outputs: ROWS,
                stride: ROWS,
                output: OUTPUT,
                ..Multiply::default()
            };
            gpu.multiply(
                Rows::dense(rows),
                (buffer, format),
                &[Piece { at: 0, first: 0, len: ROWS }],
                product,
            );
            let (found, expected) = (
                read(&mut gpu, OUTPUT, rows * ROWS),
                on_the_cpu(Matrix::new(format, COLS, &weights), &inputs, [ROWS, COLS]),
            );
            // The asset's rows differ in scale by orders of magnitude.
            let own = |all: &[f32], output| {
                all.iter().skip(output).step_by(ROWS).copied().collect::<Vec<_>>()
            };
            for output in (0..ROWS)
                .filter(|&it| rows > ROWS && own(&expected, it).iter().any(|&it| it != 0.0))
            {
                assert_close(
                    &own(&found, output),
                    &own(&expected, output),
                    ROUNDED,
                    (format, output),
                );
            }
            assert_close(&found, &expected, ROUNDED, (format, rows));
        }
    }
}

#[test]
fn on_a_gpu_each_route_sums_the_pieces_of_its_expert_that_are_there() {
    const EXPERTS: usize = 5;
    const OUTPUTS: usize = 70;
    const CHOICES: usize = 1 << 16;
    const BIAS: usize = CHOICES + 4096;

    let Some(mut gpu) = gpus().last() else { return };
    for (format, widths, routes) in
        [(Format::Q4_0, [64, 32], 3), (Format::Q4_0, [64, 32], 130), (Format::F16, [21, 50], 130)]
    {
        let (cols, bias) = (widths[0] + widths[1], noise(3, EXPERTS * OUTPUTS));
        let (buffer, inputs) = (gpu.weights_buffer(1 << 20), noise(4, routes * cols));
        // The last of these is no expert.
        let choices: Vec<_> =
            (0..routes).map(|route| [1, 4, 0, 1, 2, 1, u32::MAX][route % 7]).collect();
        let (mut pieces, mut expected) = (Vec::new(), vec![0.0; routes * OUTPUTS]);
        for index in 0..2 * EXPERTS {
            let (expert, first, len) = (index / 2, index % 2 * widths[0], widths[index % 2]);
            let weights = random_panels(format, 5 + index, [OUTPUTS, len]);
            gpu.write_weights(buffer, index << 16, &weights);
            let is_there = ![0, 1, 2].contains(&index);
            pieces.push(Piece { at: index << 16, first, len: if is_there { len } else { 0 } });
            for route in (0..routes).filter(|&route| is_there && choices[route] as usize == expert)
            {
                let product = on_the_cpu(
                    Matrix::new(format, len, &weights),
                    &inputs[route * cols + first..][..len],
                    [OUTPUTS, len],
                );
                SCALAR.add_scaled(&mut expected[route * OUTPUTS..][..OUTPUTS], &product, 1.0);
                SCALAR.add_scaled(
                    &mut expected[route * OUTPUTS..][..OUTPUTS],
                    &bias[expert * OUTPUTS..],
                    f32::from(first == 0),
                );
            }
        }
        give_inputs(&mut gpu, &inputs, cols);
        gpu.write(CHOICES, &choices);
        gpu.write(BIAS, &bias);
        let stale = choices.iter().flat_map(|&it| [f32::from(it != u32::MAX); OUTPUTS]);
        gpu.write(OUTPUT, &stale.collect::<Vec<_>>());
        let sorted = gpu.sort(routes, Sort { choices: CHOICES, experts: EXPERTS }, CHOICES + 1024);
        let product = Multiply {
            cols,
            outputs: OUTPUTS,
            stride: OUTPUTS,
            output: OUTPUT,
            cuts_columns: true,
            bias: Some(BIAS),
            ..Multiply::default()
        };
        for times in [1.0, 2.0] {
            gpu.multiply(
                sorted,
                (buffer, format),
                &pieces,
                Multiply { accumulates: times > 1.0, ..product },
            );
            let expected: Vec<_> = expected.iter().map(|it| it * times).collect();
            assert_close(
                &read(&mut gpu, OUTPUT, routes * OUTPUTS),
                &expected,
                ROUNDED,
                (format, routes, times),
            );
        }
    }
}
