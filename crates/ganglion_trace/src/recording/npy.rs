//! One-dimensional arrays in the `.npy` format, version 1.0, which `numpy.lib.format` specifies.

use std::io::{self, BufReader, Read};

use super::error::ensure;

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Dtype {
    /// `b`ool, `i`nteger, `u`nsigned or `f`loat, always little-endian.
    kind: u8,
    pub bytes: usize,
}

impl Dtype {
    pub const BOOL: Self = Self { kind: b'b', bytes: 1 };
    pub const U8: Self = Self { kind: b'u', bytes: 1 };
    pub const U32: Self = Self { kind: b'u', bytes: 4 };
    pub const U64: Self = Self { kind: b'u', bytes: 8 };
    pub const I64: Self = Self { kind: b'i', bytes: 8 };
    pub const F32: Self = Self { kind: b'f', bytes: 4 };

    fn parse(descr: &str) -> Option<Self> {
        let &[b'<' | b'|', kind, digit] = descr.as_bytes() else { return None };
        let is_known = matches!(
            (kind, digit),
            (b'b', b'1') | (b'i' | b'u', b'1' | b'2' | b'4' | b'8') | (b'f', b'4' | b'8')
        );
        is_known.then(|| Self { kind, bytes: usize::from(digit - b'0') })
    }
}

/// An array's header, padded so that the values start at a multiple of 64 bytes.
pub(super) fn header(Dtype { kind, bytes }: Dtype, len: u64) -> Vec<u8> {
    let (order, kind) = (if bytes == 1 { '|' } else { '<' }, char::from(kind));
    let fields =
        format!("{{'descr': '{order}{kind}{bytes}', 'fortran_order': False, 'shape': ({len},), }}");
    [MAGIC, &118_u16.to_le_bytes(), format!("{fields:117}\n").as_bytes()].concat()
}

/// An array that is read from start to end. Any element width is accepted, because arithmetic in `NumPy`
/// often changes it.
pub(super) struct Array<R> {
    name: &'static str,
    dtype: Dtype,
    left: usize,
    reader: BufReader<R>,
}

impl<R: Read> Array<R> {
    /// `reader` has `size` bytes, and `like` is the type that the format gives the array.
    pub fn open(name: &'static str, like: Dtype, reader: R, size: u64) -> Result<Self, String> {
        let mut array = Self { name, dtype: like, left: 0, reader: BufReader::new(reader) };
        let mut start = [0; 10];
        array.fill(&mut start)?;
        ensure!(start.starts_with(MAGIC), "`{name}` is not an array of .npy version 1.0");
        let mut fields = vec![0; u16::from_le_bytes([start[8], start[9]]).into()];
        array.fill(&mut fields)?;
        let size = size.saturating_sub((start.len() + fields.len()) as u64);

        let fields = String::from_utf8_lossy(&fields);
        let between = |open, close| Some(fields.split_once(open)?.1.split_once(close)?.0);
        let wanted = if like == Dtype::F32 { "floats" } else { "integers" };
        array.dtype = between("'descr': '", "'")
            .and_then(Dtype::parse)
            .filter(|dtype| (dtype.kind == b'f') == (like.kind == b'f'))
            .ok_or_else(|| format!("`{name}` is not an array of little-endian {wanted}"))?;
        array.left = between("'shape': (", ",)")
            .and_then(|len| len.parse().ok())
            .ok_or_else(|| format!("`{name}` is not one-dimensional"))?;
        ensure!(
            (array.left as u64).checked_mul(array.dtype.bytes as u64) == Some(size),
            "`{name}` has {size} bytes for {} values",
            array.left
        );
        Ok(array)
    }

    /// How many values have not been read. The file holds them all.
    pub fn left(&self) -> usize {
        self.left
    }

    pub fn integer<T: TryFrom<i128>>(&mut self) -> Result<T, String> {
        let (bits, unused) = (self.bits()?, 64 - 8 * self.dtype.bytes);
        let value = match self.dtype.kind {
            b'i' => i128::from((bits << unused).cast_signed() >> unused),
            _ => i128::from(bits),
        };
        T::try_from(value).map_err(|_| format!("`{}` holds {value}, out of range", self.name))
    }

    pub fn float(&mut self) -> Result<f32, String> {
        let bits = self.bits()?;
        Ok(match self.dtype.bytes {
            4 => f32::from_bits(bits as u32),
            _ => f64::from_bits(bits) as f32,
        })
    }

    /// Checks that nothing is left. Reaching the end is also what verifies the checksum.
    pub fn finish(&mut self) -> Result<(), String> {
        ensure!(self.left == 0, "`{}` has {} values too many", self.name, self.left);
        io::copy(&mut self.reader, &mut io::sink())
            .map(drop)
            .map_err(|error| self.unreadable(error))
    }

    fn bits(&mut self) -> Result<u64, String> {
        ensure!(self.left > 0, "`{}` is too short", self.name);
        self.left -= 1;
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..self.dtype.bytes])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<(), String> {
        self.reader.read_exact(buffer).map_err(|error| self.unreadable(error))
    }

    fn unreadable(&self, error: io::Error) -> String {
        format!("`{}` cannot be read ({error})", self.name)
    }
}
