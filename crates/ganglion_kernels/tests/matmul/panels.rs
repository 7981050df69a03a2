//! Panels, against the layout as `docs/formats.md` states it, one code at a time.

use ganglion_kernels::{Format, Kernels, PANEL_ROWS, interleave, panel_row};

use crate::common::noise;

/// Bytes in a field, and in its unit.
fn fields(format: Format) -> Vec<(usize, usize)> {
    let scale_then = |rest| vec![(2, 2), (rest, 4)];
    match format.to_string().as_str() {
        "F32" => vec![(4, 4)],
        "F16" | "BF16" => vec![(2, 2)],
        "Q8_0" => scale_then(32),
        "Q4_0" | "IQ4_NL" | "Q1_0" | "Q2_0" => scale_then(16),
        "Q5_0" => vec![(2, 2), (4, 4), (16, 4)],
        "Q4_K" => vec![(4, 2), (12, 1), (128, 4)],
        "Q6_K" => vec![(128, 4), (64, 4), (16, 1), (2, 2)],
        "Q4_1" => vec![(4, 2), (16, 4)],
        "Q5_1" => vec![(4, 2), (4, 4), (16, 4)],
        "Q2_K" => vec![(16, 1), (64, 4), (4, 2)],
        "Q3_K" => vec![(32, 4), (64, 4), (12, 1), (2, 2)],
        "Q5_K" => vec![(4, 2), (12, 1), (32, 4), (128, 4)],
        "IQ4_XS" => vec![(2, 2), (6, 1), (128, 4)],
        "MXFP4" => vec![(1, 1), (16, 4)],
        "TQ1_0" => vec![(52, 4), (2, 2)],
        "TQ2_0" => vec![(64, 4), (2, 2)],
        "NVFP4" => vec![(4, 1), (32, 4)],
        "IQ1_M" => vec![(56, 4)],
        "IQ1_S" | "IQ2_XXS" | "IQ2_XS" | "IQ2_S" | "IQ3_XXS" | "IQ3_S" => {
            scale_then(format.block_bytes() - 2)
        }
        other => panic!("the layout of {other} is not stated here"),
    }
}

/// The byte of its field, and the bit of that byte, at which a weight's code starts.
type Place = fn(usize) -> (usize, usize);

/// A GGUF block, with its codes where a panel has them.
fn recoded(format: Format, block: &[u8]) -> Vec<u8> {
    let mut out = block.to_vec();
    let mut move_codes = |start: usize, bits: usize, in_gguf: Place| {
        out[start..][..format.block_len() * bits / 8].fill(0);
        for weight in 0..format.block_len() {
            let ((from, shift), w) = (in_gguf(weight), weight % 32);
            let code = block[start + from] >> shift & ((1 << bits) - 1);
            let (byte, bit) = match bits {
                4 => (w % 16, w / 16 * 4),
                2 => (w / 16 * 4 + w % 4, w % 16 / 4 * 2),
                _ => (w % 4, w / 4),
            };
            out[start + weight / 32 * 4 * bits + byte] |= code << bit;
        }
    };
    let one_bit: Place = |w| (w % 32, w / 32);
    let two_bits: Place = |w| (w / 128 * 32 + w % 32, w % 128 / 32 * 2);
    let four_bits: Place = |w| (w / 64 * 32 + w % 32, w % 64 / 32 * 4);
    match format {
        Format::Q5_0 | Format::Q1_0 => move_codes(2, 1, |w| (w / 8, w % 8)),
        Format::Q5_1 => move_codes(4, 1, |w| (w / 8, w % 8)),
        Format::Q2_0 => move_codes(2, 2, |w| (w / 4, w % 4 * 2)),
        Format::Tq2_0 => move_codes(0, 2, two_bits),
        Format::Q2K => move_codes(16, 2, two_bits),
        Format::Q3K => {
            move_codes(0, 1, one_bit);
            move_codes(32, 2, two_bits);
        }
        Format::Q4K => move_codes(16, 4, four_bits),
        Format::Q5K => {
            move_codes(16, 1, one_bit);
            move_codes(48, 4, four_bits);
        }
        Format::Q6K => {
            move_codes(0, 4, |w| (w / 128 * 64 + w % 64, w % 128 / 64 * 4));
            move_codes(128, 2, two_bits);
        }
        Format::Q8_0 => out[2..].iter_mut().for_each(|code| *code ^= 0x80),
        _ => {}
    }
    out
}

fn stated_panel(format: Format, rows: &[Vec<u8>], len: usize) -> Vec<u8> {
    let mut panel = vec![0; len * PANEL_ROWS];
    for (lane, row) in rows.iter().enumerate() {
        let mut at = 0;
        for block in row.chunks(format.block_bytes()) {
            let mut rest = &recoded(format, block)[..];
            for (bytes, unit) in fields(format) {
                for copy in rest.split_off(..bytes).unwrap().chunks(unit) {
                    panel[at * PANEL_ROWS + lane * unit..][..unit].copy_from_slice(copy);
                    at += unit;
                }
            }
        }
    }
    panel
}

/// Rows of `len` bytes, each in an allocation of its own.
fn random_rows(count: usize, len: usize) -> Vec<Vec<u8>> {
    let byte = |x: f32| (x * 128.0).floor() as i8 as u8;
    (0..count)
        .map(|row| noise((row * 1000 + len) as u64, len).into_iter().map(byte).collect())
        .collect()
}

/// Every format with rows of each length that ends a row of floats in another way.
fn shapes() -> impl Iterator<Item = (Format, usize)> {
    Format::ALL.iter().flat_map(|&format| {
        let most = if format.is_quantized() { 3 } else { 17 };
        (0..=most).map(move |blocks| (format, blocks * format.block_bytes()))
    })
}

#[test]
fn every_instruction_set_lays_rows_out_as_the_format_says() {
    for (format, len) in shapes() {
        for count in [0, 1, 7, 15, 16] {
            let rows = random_rows(count, len);
            let expected = stated_panel(format, &rows, len);
            // Row `i` starts `i` bytes into its allocation, and ends with it.
            let shifted: Vec<_> = rows
                .iter()
                .enumerate()
                .map(|(i, row)| [&vec![0xee; i][..], row].concat())
                .collect();
            for kernels in Kernels::available() {
                let mut panel = vec![0xa5; 1 + expected.len()];
                let rows = shifted.iter().enumerate().map(|(i, row)| &row[i..]);
                kernels.interleave(format, rows, &mut panel[1..]);
                let name = kernels.name();
                assert!(
                    panel[1..] == expected,
                    "{count} rows of {len} bytes of {format} on {name}"
                );
            }
        }
    }
}

#[test]
fn a_panel_gives_back_the_bytes_of_its_rows() {
    for (format, len) in shapes() {
        let rows = random_rows(PANEL_ROWS, len);
        let panel = stated_panel(format, &rows, len);
        for (lane, expected) in rows.iter().enumerate() {
            let mut out = vec![0xff; len];
            panel_row(format, &panel, lane, &mut out);
            assert!(out == *expected, "row {lane} of {len} bytes of {format}");
        }
    }
}

#[test]
#[should_panic(expected = "rows must be whole blocks")]
fn rows_that_end_inside_a_block_are_refused() {
    interleave(Format::Q4_0, [&[0; 20][..]], &mut [0; 20 * PANEL_ROWS]);
}

#[test]
#[should_panic(expected = "rows must fit the panel")]
fn a_seventeenth_row_is_refused() {
    interleave(Format::Q4_0, [&[0; 18][..]; 17], &mut [0; 18 * PANEL_ROWS]);
}
