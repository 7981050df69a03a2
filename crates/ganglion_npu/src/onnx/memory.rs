//! Memory that goes back to the system when it is freed.
//!
//! ONNX Runtime's own tensors come from `posix_memalign`. The GNU allocator seldom reuses what that
//! frees and keeps it all the same, so that runs leave tens of megabytes behind. Sessions are given
//! an allocator that maps each large tensor by itself.

#![expect(unsafe_code, reason = "allocators have interfaces in C")]

use std::{
    collections::HashMap,
    ffi::c_void,
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use memmap2::{MmapMut, MmapOptions};
use ort::{
    AsPointer,
    environment::Environment,
    memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType},
    sys::{ORT_API_VERSION, OrtAllocator, OrtMemoryInfo},
};

use crate::Error;

/// Allocations of at least this size get their own mapping.
const LARGE: usize = 128 << 10;
/// What tensors are aligned to, and more than ONNX Runtime's kernels read past their ends.
const SLACK: usize = 64;

/// Maps zeroed pages and populates them, which is cheaper than a page fault for each.
pub fn pages(bytes: usize) -> Result<MmapMut, Error> {
    let pages = MmapOptions::new().len(bytes).populate().map_anon();
    pages.map_err(|error| Error::Failed(format!("cannot map {bytes} bytes: {error}")))
}

/// Returns to the system the C heap memory that creating or dropping a session has freed.
pub fn release_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: It takes no pointers, is thread-safe, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Registers the allocator for every session that uses the environment's allocators.
pub fn register(environment: &Environment) -> ort::Result<()> {
    let info =
        MemoryInfo::new(AllocationDevice::CPU, 0, AllocatorType::Device, MemoryType::Default)?;
    let table = OrtAllocator {
        version: ORT_API_VERSION,
        Alloc: Some(allocate),
        Free: Some(free),
        Info: Some(describe),
        // SAFETY: The rest, whose number depends on `ort`'s features, are optional functions,
        // for which zero is `None`.
        ..unsafe { std::mem::zeroed() }
    };
    // Like the environment, it lasts as long as the process.
    let allocator = Box::into_raw(Box::new(Allocator { table, info, live: Mutex::default() }));
    // SAFETY: Both pointers stay valid, an `Allocator` starts with its table, and the status is new.
    unsafe {
        let status = (ort::api().RegisterAllocator)(environment.ptr().cast_mut(), allocator.cast());
        ort::Error::result_from_status(status)
    }
}

#[repr(C)]
struct Allocator {
    table: OrtAllocator,
    info: MemoryInfo<'static>,
    /// What owns each address that has been handed out.
    live: Mutex<HashMap<usize, Box<dyn Send>>>,
}

impl Allocator {
    /// # Safety
    ///
    /// `table` is the pointer that was registered.
    unsafe fn of(table: *const OrtAllocator) -> &'static Self {
        // SAFETY: That pointer is to an `Allocator`, which is never freed or borrowed mutably.
        unsafe { &*table.cast() }
    }

    fn live(&self) -> MutexGuard<'_, HashMap<usize, Box<dyn Send>>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// # Safety
///
/// As [`Allocator::of`].
unsafe extern "system" fn allocate(table: *mut OrtAllocator, size: usize) -> *mut c_void {
    let (start, owner): (_, Box<dyn Send>) = if size < LARGE {
        let mut bytes = Vec::<u8>::with_capacity(size + 2 * SLACK);
        (bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(SLACK)), Box::new(bytes))
    } else {
        let Ok(mut pages) = pages(size.saturating_add(SLACK)) else { return ptr::null_mut() };
        (pages.as_mut_ptr(), Box::new(pages))
    };
    // SAFETY: ONNX Runtime passes the pointer that it was given.
    unsafe { Allocator::of(table) }.live().insert(start.addr(), owner);
    start.cast()
}

/// # Safety
///
/// As [`Allocator::of`]. Nothing uses the block at `start` afterwards.
unsafe extern "system" fn free(table: *mut OrtAllocator, start: *mut c_void) {
    // SAFETY: ONNX Runtime passes the pointer that it was given.
    unsafe { Allocator::of(table) }.live().remove(&start.addr());
}

/// # Safety
///
/// As [`Allocator::of`].
unsafe extern "system" fn describe(table: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: ONNX Runtime passes the pointer that it was given.
    unsafe { Allocator::of(table) }.info.ptr()
}
