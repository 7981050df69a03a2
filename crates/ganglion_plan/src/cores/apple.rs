//! macOS and iOS: there is no affinity, and a thread's quality of service steers it instead.

#![expect(unsafe_code, reason = "neither the standard library nor rustix has these calls")]

use std::{ffi::CString, ptr};

use libc::qos_class_t::{self, QOS_CLASS_DEFAULT, QOS_CLASS_USER_INITIATED, QOS_CLASS_UTILITY};

use super::{CoreClass, Cores};

/// The system does not say how fast a level is, so the efficient one is assumed to be this, and
/// any between it and the first to be halfway.
const LITTLE_SPEED: f64 = 1.0 / 3.0;
/// A priority within a quality of service, where 0 is the highest and −15 the lowest.
const YIELDED: i32 = -4;

pub fn detect() -> Option<Cores> {
    let last = sysctl("hw.nperflevels".into())? - 1;
    let class = |level: usize| {
        let count = sysctl(format!("hw.perflevel{level}.logicalcpu"))?;
        let speed = 1.0 - (1.0 - LITTLE_SPEED) * level as f64 / last.max(1) as f64;
        Some(CoreClass { count, cpus: Vec::new(), speed, is_little: level > 0 && level == last })
    };
    (0..=last).map(class).collect::<Option<_>>().map(Cores::of_classes)
}

pub fn seat(class: Option<&CoreClass>, has_yielded: bool) {
    match class {
        Some(class) if class.is_little => set_quality(QOS_CLASS_UTILITY, 0),
        _ if has_yielded => lower_priority(),
        Some(_) => set_quality(QOS_CLASS_USER_INITIATED, 0),
        None => {}
    }
}

/// Stays within the default quality, since the next one down has its reads throttled.
pub fn lower_priority() {
    set_quality(QOS_CLASS_DEFAULT, YIELDED);
}

fn set_quality(quality: qos_class_t, priority: i32) {
    // SAFETY: The call takes plain values, and refuses any that it does not like.
    unsafe { libc::pthread_set_qos_class_self_np(quality, priority) };
}

/// A count, if the system has it and it is not zero.
fn sysctl(name: String) -> Option<usize> {
    let name = CString::new(name).ok()?;
    let (mut value, mut len) = (0_u32, size_of::<u32>());
    // SAFETY: The name ends in a zero, and `value` has room for the `len` bytes that may be written.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut len, ptr::null_mut(), 0)
    };
    (status == 0 && value > 0).then_some(value as usize)
}
