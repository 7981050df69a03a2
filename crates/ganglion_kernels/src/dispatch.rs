//! Choosing an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use crate::simd::neon::{DotProd, I8mm, Neon, Plain};
use crate::simd::{Kernel, Simd, scalar::Scalar};
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2, avx512::Avx512};

/// The kernels for one instruction set that this CPU supports.
///
/// All instruction sets give bit-identical results, and differ only in speed.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Isa);

#[derive(Clone, Copy, Debug)]
enum Isa {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<Plain>),
    #[cfg(target_arch = "aarch64")]
    DotProd(Neon<DotProd>),
    #[cfg(target_arch = "aarch64")]
    I8mm(Neon<I8mm>),
}

impl Kernels {
    /// Plain Rust, which runs anywhere.
    pub const SCALAR: Self = Self(Isa::Scalar);

    /// The fastest kernels for this CPU.
    pub fn detect() -> Self {
        Self::available().next().unwrap_or(Self::SCALAR)
    }

    /// All the kernels that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Isa::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Isa::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Isa::I8mm),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Isa::DotProd),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Isa::Neon),
            Some(Isa::Scalar),
        ]
        .into_iter()
        .flatten()
        .map(Self)
    }

    /// The instruction set's name, in lower case.
    pub fn name(self) -> &'static str {
        match self.0 {
            Isa::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Isa::DotProd(_) => "dotprod",
            #[cfg(target_arch = "aarch64")]
            Isa::I8mm(_) => "i8mm",
        }
    }

    /// The kernels to use for the batch path with one token, where two-token instructions cannot
    /// help.
    pub(crate) fn unpaired(self) -> Self {
        match self.0 {
            #[cfg(target_arch = "aarch64")]
            Isa::I8mm(_) => Neon::detect().map(Isa::DotProd).map_or(self, Self),
            _ => self,
        }
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            Isa::Scalar => Scalar.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Isa::DotProd(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Isa::I8mm(simd) => simd.run(kernel),
        }
    }

    /// Runs plain loops, which the compiler vectorises for this instruction set.
    ///
    /// `body` must be `#[inline(always)]`. Rust neither reorders nor fuses float operations, so
    /// its result does not depend on the instruction set.
    pub(crate) fn vectorized<R>(self, body: impl FnOnce() -> R) -> R {
        struct Loops<F>(F);

        impl<R, F: FnOnce() -> R> Kernel for Loops<F> {
            type Output = R;

            #[inline(always)]
            fn run<S: Simd>(self, _: S) -> R {
                self.0()
            }
        }

        self.run(Loops(body))
    }
}
