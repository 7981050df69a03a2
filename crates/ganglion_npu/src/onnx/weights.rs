//! Converts a block's weights to the encodings that a graph uses.
//!
//! For each output, `MatMulNBits` stores groups of 32 unsigned codes with a scale, and the middle
//! code stands for zero. At 4 bits that is `Q4_0` with its nibbles reordered. At 8 bits it holds
//! `Q5_0`, `Q8_0` and `IQ4_NL` exactly. Other formats are requantized to 8 bits, which is far finer
//! than their own steps.

use ganglion_kernels::{Format, dequantize};
use half::{f16, slice::HalfFloatSliceExt};

use super::{
    network::{Matrix, Network},
    proto::{Element, Model},
    rows::Rows,
};
use crate::{
    Block, Error,
    block::{Encoding, GROUP},
};

/// A model with a block's weights as its constants.
pub fn constants(network: &Network, block: Block) -> Result<Model, Error> {
    let mut model = Model::new(&Matrix::ALL.map(|matrix| network.tensors(matrix)).concat())?;
    let mut tensors: Vec<_> = model.constants().collect();
    for matrix in Matrix::ALL {
        let (values, encoding) = (tensors.remove(0), network.encodings[matrix as usize]);
        if encoding == Encoding::Halves {
            write_halves(network, block, matrix, values);
        } else {
            let per_output = network.sides(matrix)[0] / GROUP;
            let (scales, float) = (tensors.remove(0), network.float);
            Groups { codes: values, scales, per_output, encoding, float }.fill(block, matrix);
        }
    }
    Ok(model)
}

/// Writes a matrix as F16, `[inputs][outputs]`. The padding is left as it was.
pub fn write_halves(network: &Network, block: Block, matrix: Matrix, out: &mut [u8]) {
    /// Rows that are transposed together, so that whole cache lines are written.
    const TILE: usize = 32;

    let out = out.as_chunks_mut::<2>().0;
    let outputs = network.sides(matrix)[1];
    let mut bytes = Vec::new();
    for rows in Rows::of(block, matrix) {
        let (format, cols) = (rows.tensor.format, rows.tensor.cols);
        // Rows a power of two apart would all fall in one set of the cache.
        let stride = cols + TILE;
        let (mut values, mut tile) = (vec![0.0; cols], vec![f16::ZERO; TILE * stride]);
        for start in (0..rows.tensor.rows).step_by(TILE) {
            let count = TILE.min(rows.tensor.rows - start);
            for (row, halves) in tile.chunks_exact_mut(stride).take(count).enumerate() {
                dequantize(format, rows.read(start + row, &mut bytes), &mut values);
                halves[..cols].convert_from_f32_slice(&values);
            }
            let tile: [&[f16]; TILE] = std::array::from_fn(|row| &tile[row * stride..][..cols]);
            let (input, output) = match (matrix, rows.are_neurons()) {
                (Matrix::Down, true) => {
                    let out = &mut out[(rows.first + start) * outputs..][..count * cols];
                    let halves = tile.into_iter().flatten();
                    out.iter_mut().zip(halves).for_each(|(out, half)| *out = half.to_le_bytes());
                    continue;
                }
                (Matrix::Down, false) => (rows.first, start),
                _ => (0, rows.first + start),
            };
            for (col, out) in (0..cols).zip(out[input * outputs + output..].chunks_mut(outputs)) {
                let column = out[..count].iter_mut().zip(&tile);
                column.for_each(|(out, row)| *out = row[col].to_le_bytes());
            }
        }
    }
}

/// The two tensors of a `MatMulNBits`. A group that is never set has a scale of zero.
struct Groups<'a> {
    codes: &'a mut [u8],
    scales: &'a mut [u8],
    per_output: usize,
    encoding: Encoding,
    float: Element,
}

impl Groups<'_> {
    fn fill(&mut self, block: Block, matrix: Matrix) {
        if matrix == Matrix::Down && Rows::of(block, matrix).all(|rows| rows.are_neurons()) {
            return self.fill_transposed(block);
        }
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        for rows in Rows::of(block, matrix) {
            values.resize(rows.tensor.cols, 0.0);
            for row in 0..rows.tensor.rows {
                let first = if rows.are_neurons() {
                    (rows.first + row) * self.per_output
                } else {
                    row * self.per_output + rows.first / GROUP
                };
                self.set_row(first, rows.tensor.format, rows.read(row, &mut bytes), &mut values);
            }
        }
    }

    /// For the down matrix of bundles, whose rows are the graph's inputs.
    fn fill_transposed(&mut self, block: Block) {
        let (hidden, neurons) = (block.hidden, block.shape().neurons());
        let (mut bytes, mut tile) = (Vec::new(), vec![0.0; GROUP * hidden]);
        for rows in Rows::of(block, Matrix::Down) {
            for row in 0..rows.tensor.rows {
                let neuron = rows.first + row;
                let (values, rest) = tile[neuron % GROUP * hidden..].split_at_mut(hidden);
                dequantize(rows.tensor.format, rows.read(row, &mut bytes), values);
                if rest.is_empty() || neuron + 1 == neurons {
                    rest.fill(0.0);
                    for output in 0..hidden {
                        let values = std::array::from_fn(|input| tile[input * hidden + output]);
                        let group = output * self.per_output + neuron / GROUP;
                        self.set_bytes(group, &values, reaching(&values));
                    }
                }
            }
        }
    }

    /// Sets the groups from `first` on to a GGUF row, with `values` for scratch.
    fn set_row(&mut self, first: usize, format: Format, row: &[u8], values: &mut [f32]) {
        let own_scale = |index: usize| {
            let block = &row[index * format.block_bytes()..];
            f16::from_le_bytes([block[0], block[1]])
        };
        if self.encoding == Encoding::Nibbles {
            for (index, block) in row.as_chunks::<18>().0.iter().enumerate() {
                // `Q4_0` pairs weight `i` with `i + 16`, and `MatMulNBits` with `i + 1`.
                let codes = &mut self.codes.as_chunks_mut::<16>().0[first + index];
                for (i, [even, odd]) in block[2..].as_chunks().0.iter().enumerate() {
                    codes[i] = even & 0x0f | odd << 4;
                    codes[i + 8] = even >> 4 | odd & 0xf0;
                }
                self.set_scale(first + index, own_scale(index));
            }
            return;
        }
        dequantize(format, row, values);
        let exact = matches!(format, Format::Q4_0 | Format::Q5_0 | Format::Q8_0 | Format::Iq4Nl);
        for (index, values) in values.as_chunks().0.iter().enumerate() {
            let scale = if exact { own_scale(index) } else { reaching(values) };
            self.set_bytes(first + index, values, scale);
        }
    }

    fn set_bytes(&mut self, group: usize, values: &[f32; GROUP], scale: f16) {
        let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
        self.codes.as_chunks_mut().0[group] = values.map(|value| (value * inverse + 128.5) as u8);
        self.set_scale(group, scale);
    }

    fn set_scale(&mut self, group: usize, scale: f16) {
        match self.float {
            Element::F16 => self.scales.as_chunks_mut().0[group] = scale.to_le_bytes(),
            _ => self.scales.as_chunks_mut().0[group] = scale.to_f32().to_le_bytes(),
        }
    }
}

/// The scale that maps the largest magnitude to code 127. It is NaN if any value is NaN.
fn reaching(values: &[f32; GROUP]) -> f16 {
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    f16::from_f32(f32::from_bits(largest) / 127.0)
}
