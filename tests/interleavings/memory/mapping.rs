//! A mapping whose pages know who touched them, and in what order.

use std::{io, ops::Range, ptr, sync::atomic::AtomicU8};

use crate::Plain;

pub const PAGES: usize = 4;

loom::lazy_static! {
    /// The accesses to each page of the one region that a test has at a time.
    static ref ACCESSES: [Plain; PAGES] = Default::default();
}

pub fn page_size() -> usize {
    1
}

/// The record of the page that `bytes` start in.
pub fn page(bytes: &[u8]) -> &'static Plain {
    &ACCESSES[bytes.as_ptr().addr() % PAGES]
}

#[derive(Default)]
#[repr(align(4))]
struct Bytes([AtomicU8; PAGES]);

pub struct Mapping(Box<Bytes>);

impl Mapping {
    pub fn new(len: usize) -> io::Result<Self> {
        assert!(len <= PAGES);
        ACCESSES.iter().for_each(Plain::write);
        Ok(Self(Box::default()))
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        ptr::from_ref(&self.0.0).cast::<u8>().cast_mut().wrapping_add(offset)
    }

    pub fn commit(&self, _range: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    pub fn advise_huge(&self, _range: Range<usize>, _huge: bool) {}

    /// # Safety
    ///
    /// Nothing refers to the bytes in `range`.
    #[expect(unsafe_code, reason = "it stands in for a function that is")]
    pub unsafe fn discard(&self, range: Range<usize>) {
        ACCESSES[range.clone()].iter().for_each(Plain::write);
        // SAFETY: The index has shown the range to be inside the bytes, which are mutable through
        // a shared reference, and the caller vouches that they are unused.
        unsafe { self.at(range.start).write_bytes(0, range.len()) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        ACCESSES.iter().for_each(Plain::write);
    }
}
