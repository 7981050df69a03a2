//! Windows: CPU sets, which steer a thread and give way to any affinity mask.

#![expect(unsafe_code, reason = "the standard library does not have these calls")]

use std::ptr;

use windows_sys::Win32::System::{
    SystemInformation::{
        CpuSetInformation, GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION,
    },
    Threading::{
        GetCurrentThread, SetThreadPriority, SetThreadSelectedCpuSets, THREAD_PRIORITY_BELOW_NORMAL,
    },
};

use super::{
    CoreClass, Cores,
    cpu_sets::{CpuSet, classify},
};

type Record = SYSTEM_CPU_SET_INFORMATION;

pub fn detect() -> Option<Cores> {
    let (buffer, mut sets) = (records()?, Vec::new());
    let mut rest: &[u8] = bytemuck::cast_slice(&buffer);
    while rest.len() >= size_of::<Record>() {
        // SAFETY: That many bytes are left, and any bytes are a valid record.
        let record = unsafe { rest.as_ptr().cast::<Record>().read_unaligned() };
        if record.Type == CpuSetInformation {
            // SAFETY: The record's type says that this is the union's field.
            let set = unsafe { record.Anonymous.CpuSet };
            let core = (set.Group, set.CoreIndex);
            sets.push(CpuSet { id: set.Id, core, class: set.EfficiencyClass });
        }
        // A later system's records may be longer.
        rest = rest.get((record.Size as usize).max(size_of::<Record>())..)?;
    }
    (!sets.is_empty()).then(|| classify(sets))
}

pub fn seat(class: Option<&CoreClass>, has_yielded: bool) {
    if let Some(class) = class {
        let ids: Vec<_> = class.cpus.iter().map(|&id| id as u32).collect();
        // SAFETY: The call reads as many ids as there are.
        unsafe { SetThreadSelectedCpuSets(GetCurrentThread(), ids.as_ptr(), ids.len() as u32) };
    }
    if has_yielded {
        lower_priority();
    }
}

pub fn lower_priority() {
    // SAFETY: The calls take plain values.
    unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_BELOW_NORMAL) };
}

/// The system's list of CPU sets, in words so that it is aligned.
fn records() -> Option<Vec<u64>> {
    let (mut len, process) = (0, ptr::null_mut());
    // SAFETY: Given no buffer, the call only says how long one must be.
    unsafe { GetSystemCpuSetInformation(ptr::null_mut(), 0, &mut len, process, 0) };
    let mut buffer = vec![0_u64; (len as usize).div_ceil(size_of::<u64>())];
    // SAFETY: The buffer has room for `len` bytes.
    let status = unsafe {
        GetSystemCpuSetInformation(buffer.as_mut_ptr().cast(), len, &mut len, process, 0)
    };
    (status != 0).then_some(buffer)
}
