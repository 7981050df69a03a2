//! A vector of eight floats, in plain Rust that the compiler vectorises.
//!
//! Every operation is rounded as IEEE prescribes, and none is fused or reordered, so a result does
//! not depend on the instructions that were chosen for it.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

/// The number of lanes.
pub(super) const LANES: usize = 8;

/// A float whose last bit is worth one, as is that of its sum with any small number.
const ROUNDER: f32 = (3 << 22) as f32;

/// One float for each of eight groups of weights.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct Lanes(pub [f32; LANES]);

/// The outcome of a comparison: all ones or all zeros in each lane.
#[derive(Clone, Copy)]
pub(super) struct Mask([u32; LANES]);

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);

    #[inline(always)]
    pub fn map(self, f: impl Fn(f32) -> f32) -> Self {
        self.zip(self, |a, _| f(a))
    }

    #[inline(always)]
    fn zip(mut self, other: impl Into<Self>, f: impl Fn(f32, f32) -> f32) -> Self {
        let other = other.into();
        for lane in 0..LANES {
            self.0[lane] = f(self.0[lane], other.0[lane]);
        }
        self
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.map(f32::abs)
    }

    #[inline(always)]
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    /// The nearest integer from `low` to `high`.
    #[inline(always)]
    pub fn round_within(self, low: f32, high: f32) -> Self {
        self.max(low).min(high) + ROUNDER - ROUNDER
    }

    /// The quotient, or zero where the divisor is so small that it might overflow.
    #[inline(always)]
    pub fn over(self, divisor: Self) -> Self {
        Self::from(1e-20).below(divisor.abs()).pick(self / divisor, Self::ZERO)
    }

    /// The reciprocal, or zero where there is none.
    #[inline(always)]
    pub fn inverse(self) -> Self {
        Self::from(1.0).over(self)
    }

    #[inline(always)]
    pub fn below(self, other: Self) -> Mask {
        let mut mask = [0; LANES];
        for (lane, bits) in mask.iter_mut().enumerate() {
            *bits = if self.0[lane] < other.0[lane] { u32::MAX } else { 0 };
        }
        Mask(mask)
    }

    /// Each lane's integer as a byte, modulo 256.
    #[inline(always)]
    pub fn to_bytes(self) -> [u8; LANES] {
        let mut bytes = [0; LANES];
        for (byte, value) in bytes.iter_mut().zip(self.0) {
            // A cast would have to saturate, which is done one lane at a time.
            *byte = (value + ROUNDER).to_bits() as u8;
        }
        bytes
    }

    /// The lane that is farthest from zero.
    #[inline(always)]
    pub fn extreme(self) -> f32 {
        self.0.into_iter().fold(0.0, |a, b| if b.abs() > a.abs() { b } else { a })
    }
}

impl Mask {
    /// `yes` in the lanes where the comparison held, and `no` in the others.
    #[inline(always)]
    pub fn pick(self, yes: Lanes, mut no: Lanes) -> Lanes {
        for (lane, bits) in self.0.into_iter().enumerate() {
            no.0[lane] =
                f32::from_bits(yes.0[lane].to_bits() & bits | no.0[lane].to_bits() & !bits);
        }
        no
    }
}

impl From<f32> for Lanes {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self([value; LANES])
    }
}

macro_rules! lanewise {
    ($($operator:ident::$method:ident),*) => {$(
        impl<T: Into<Self>> $operator<T> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.zip(other, f32::$method)
            }
        }
    )*};
}

lanewise!(Add::add, Sub::sub, Mul::mul, Div::div);

impl AddAssign for Lanes {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Neg for Lanes {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.map(f32::neg)
    }
}
