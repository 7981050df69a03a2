//! macOS and iOS: there is no affinity, and a thread's quality of service steers it instead.

#![expect(unsafe_code, reason = "neither the standard library nor rustix has these calls")]

use std::{
    ffi::{CStr, CString},
    ptr,
};

use libc::qos_class_t::{self, QOS_CLASS_DEFAULT, QOS_CLASS_USER_INITIATED, QOS_CLASS_UTILITY};

use super::{
    CoreClass, Cores,
    perf_levels::{self, PerfLevel},
};

/// A priority within a quality of service, where 0 is the highest and −15 the lowest.
const YIELDED: i32 = -4;

pub fn detect() -> Option<Cores> {
    let level = |level| {
        let name = string(format!("hw.perflevel{level}.name"));
        Some(PerfLevel { name, count: count(format!("hw.perflevel{level}.logicalcpu"))? })
    };
    let levels: Option<Vec<_>> = (0..count("hw.nperflevels".into())?).map(level).collect();
    Some(perf_levels::classify(&levels?))
}

pub fn seat(class: Option<&CoreClass>, has_yielded: bool) {
    match class {
        Some(class) if class.is_little => set_quality(QOS_CLASS_UTILITY, 0),
        _ if has_yielded => lower_priority(),
        Some(_) => set_quality(QOS_CLASS_USER_INITIATED, 0),
        None => {}
    }
}

/// Stays within the default quality-of-service class, since the next one down has its reads throttled.
pub fn lower_priority() {
    set_quality(QOS_CLASS_DEFAULT, YIELDED);
}

fn set_quality(quality: qos_class_t, priority: i32) {
    // SAFETY: The call takes plain values, and refuses any that it does not like.
    unsafe { libc::pthread_set_qos_class_self_np(quality, priority) };
}

/// A count, if the system has it and it is not zero.
fn count(name: String) -> Option<usize> {
    Some(u32::from_ne_bytes(sysctl(name)?) as usize).filter(|&count| count > 0)
}

fn string(name: String) -> Option<String> {
    Some(CStr::from_bytes_until_nul(&sysctl::<64>(name)?).ok()?.to_str().ok()?.to_owned())
}

/// A value of up to `N` bytes, followed by zeros.
fn sysctl<const N: usize>(name: String) -> Option<[u8; N]> {
    let name = CString::new(name).ok()?;
    let (mut value, mut len) = ([0; N], N);
    // SAFETY: The name ends in a zero, and `value` has room for the `len` bytes that may be written.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, ptr::null_mut(), 0)
    };
    (status == 0).then_some(value)
}
