//! FP8 checkpoints: a weight is an E4M3 number, times the scale of its block, row or tensor.

use std::{collections::HashMap, ops::Range, sync::LazyLock};

use ganglion_kernels::{Format, dequantize};

use super::{
    checkpoint::{Entry, Start},
    scales::Scales,
};

/// What is appended to a tensor's name for its scales. Both kinds multiply.
const SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];

/// The value of each code: a sign, four bits of exponent with a bias of 7, and three of mantissa.
static VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let (exponent, mantissa) = (code >> 3 & 15, code & 7);
        let magnitude = match (exponent, mantissa) {
            (15, 7) => f32::NAN,
            (0, _) => mantissa as f32 / 512.0,
            _ => ((8 + mantissa) << exponent) as f32 / 1024.0,
        };
        if code < 128 { magnitude } else { -magnitude }
    })
});

/// A tensor's grid of scales, and a place among its weights.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Scales {
    start: Start,
    format: Format,
    /// How many matrices have scales of their own, and the rows and columns of each.
    dims: [u32; 3],
    /// The rows and columns that share a scale.
    block: [u32; 2],
    /// The number of weights before this place.
    first: u64,
}

impl Fp8Scales {
    /// The `scales` of some `codes`, if they are one for each `block`, row or matrix, or one in all.
    fn new(codes: &Entry, scales: &Entry, block: Option<[u64; 2]>) -> Option<Self> {
        let stacked = |dims: &[u64]| match *dims {
            [] | [1] => Some([1, 1, 1]),
            [rows, cols] => Some([1, rows, cols]),
            [count, rows, cols] => Some([count, rows, cols]),
            _ => None,
        };
        let ([count, rows, cols], grid) = (stacked(&codes.dims)?, stacked(&scales.dims)?);
        let dims = if grid[0] == count { [count, rows, cols] } else { [1, count * rows, cols] };
        let side = |axis: usize| {
            let (len, scales) = (dims[1 + axis], grid[1 + axis]);
            let sides = block.map(|block| block[axis]).into_iter().chain([len, 1]);
            sides
                .filter(|&side| side > 0)
                .find(|&side| len.div_ceil(side) == scales)?
                .try_into()
                .ok()
        };
        let [count, rows, cols] = dims.map(|dim| u32::try_from(dim).ok().filter(|&dim| dim > 0));
        (grid[0] == dims[0]).then_some(Self {
            start: Start { file: scales.file, offset: scales.offset },
            format: scales.format,
            dims: [count?, rows?, cols?],
            block: [side(0)?, side(1)?],
            first: 0,
        })
    }

    /// The same scales, `count` weights further on.
    pub fn after(self, count: u64) -> Self {
        Self { first: self.first + count, ..self }
    }

    /// Where the scales end.
    pub fn end(self) -> Start {
        let [count, rows, _] = self.dims.map(u64::from);
        self.start.after(self.offset(count * rows - 1) + self.row_bytes())
    }

    /// The file and the bytes that have the scales of the next `count` weights, which are whole rows.
    pub fn range(self, count: usize) -> (usize, Range<u64>) {
        let (Start { file, offset }, cols) = (self.start, u64::from(self.dims[2]));
        let last = self.offset((self.first + count as u64 - 1) / cols);
        (file, offset + self.offset(self.first / cols)..offset + last + self.row_bytes())
    }

    /// Fills `floats`, which start with the codes, from the `scales` in their [range](Self::range).
    pub fn decode(self, scales: &[u8], floats: &mut [u8]) {
        let (cols, side) = (self.dims[2] as usize, self.block[1] as usize);
        let (first, values) = (self.first / cols as u64, &*VALUES);
        let (mut codes, mut factors) = (vec![0; cols], vec![0.0; cols.div_ceil(side)]);
        // The last row first, so that no code is overwritten before it is read.
        for row in (0..floats.len() / size_of::<f32>() / cols).rev() {
            codes.copy_from_slice(&floats[row * cols..][..cols]);
            let at = (self.offset(first + row as u64) - self.offset(first)) as usize;
            dequantize(self.format, &scales[at..][..self.row_bytes() as usize], &mut factors);
            let out = &mut floats.as_chunks_mut().0[row * cols..][..cols];
            for ((out, codes), factor) in out.chunks_mut(side).zip(codes.chunks(side)).zip(&factors)
            {
                for (out, &code) in out.iter_mut().zip(codes) {
                    *out = (values[usize::from(code)] * factor).to_le_bytes();
                }
            }
        }
    }

    /// Where the scales of a `row` start, which is counted through all the matrices.
    fn offset(self, row: u64) -> u64 {
        let (rows, side) = (u64::from(self.dims[1]), u64::from(self.block[0]));
        (row / rows * rows.div_ceil(side) + row % rows / side) * self.row_bytes()
    }

    fn row_bytes(self) -> u64 {
        self.format.row_bytes(self.dims[2].div_ceil(self.block[1]) as usize) as u64
    }
}

/// Gives each tensor of `codes` its scales, which it takes out of the `entries`, and adds it to those.
/// Returns the names of the tensors that have no scales of the right shape.
pub(super) fn pair(
    codes: Vec<Entry>,
    entries: &mut Vec<Entry>,
    block: Option<[u64; 2]>,
) -> Vec<String> {
    if codes.is_empty() {
        return Vec::new();
    }
    // Activations are rounded in this engine's own way.
    entries
        .retain(|it| !it.name.ends_with(".activation_scale") && !it.name.ends_with(".input_scale"));
    let is_scales = |it: &mut Entry| {
        ["weight_scale", "proj_scale", "_scale_inv"].iter().any(|end| it.name.ends_with(end))
    };
    let scales: HashMap<_, _> =
        entries.extract_if(.., is_scales).map(|it| (it.name.clone(), it)).collect();
    let mut unscaled = Vec::new();
    for entry in codes {
        // The shards of a table share one scale.
        let table =
            entry.name.rsplit_once(".shard_").map(|(table, _)| format!("{table}.weight_scale"));
        let mut names =
            SUFFIXES.iter().map(|suffix| format!("{}{suffix}", entry.name)).chain(table);
        match names.find_map(|name| Fp8Scales::new(&entry, scales.get(&name)?, block)) {
            Some(own) => entries.push(Entry { scales: Some(Scales::Fp8(own)), ..entry }),
            None => unscaled.push(entry.name),
        }
    }
    unscaled
}
