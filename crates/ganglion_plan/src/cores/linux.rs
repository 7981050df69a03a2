//! Linux and Android: affinity masks and nice values, both of which belong to a thread there.

use rustix::{
    process::{getpriority_process, setpriority_process},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use super::{CoreClass, Cores};

/// This gives a thread a third of the weight of an ordinary one.
const NICER_BY: i32 = 5;

pub fn detect() -> Option<Cores> {
    let mask = sched_getaffinity(None).ok()?;
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu));
    Some(Cores::from_sysfs("/sys/devices/system/cpu", allowed))
}

pub fn seat(class: Option<&CoreClass>, _has_yielded: bool) {
    let Some(class) = class else { return };
    let mut mask = CpuSet::new();
    class.cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| mask.set(cpu));
    _ = sched_setaffinity(None, &mask);
}

pub fn lower_priority() {
    // Whatever its nice value, an ordinary thread that a frame wakes can take the frame's core for a
    // whole time slice. A batch thread preempts nobody when it wakes.
    #[expect(unsafe_code, reason = "`rustix` does not have this call")]
    // SAFETY: All zeros are a valid `sched_param`, which is only read.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
    }
    // A thread that an Android app's main thread spawned starts well above the ordinary.
    if let Ok(nice) = getpriority_process(None) {
        _ = setpriority_process(None, nice.max(0) + NICER_BY);
    }
}
