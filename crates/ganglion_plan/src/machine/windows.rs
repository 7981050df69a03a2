//! Windows: the memory that is available, as far as the process may commit it.

#![expect(unsafe_code, reason = "the standard library does not have this call")]

use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

use super::{Bytes, MachineMemory};

pub fn memory() -> Option<MachineMemory> {
    let len = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: len, ..Default::default() };
    // SAFETY: The structure says how long it is, and the call writes only to it.
    let answered = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    // What is available includes the file cache's standby pages.
    let free = Bytes(status.ullAvailPhys.min(status.ullAvailPageFile));
    answered.then_some(MachineMemory { total: Bytes(status.ullTotalPhys), free, limit: None })
}
