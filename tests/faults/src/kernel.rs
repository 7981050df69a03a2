//! Holding and answering system calls, as `seccomp_unotify(2)` describes.

#![expect(unsafe_code, reason = "no safe call does this")]

use std::{
    io::{self, PipeReader},
    mem,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
    process::Child,
};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_notif};

use crate::{
    Effect,
    call::{NUMBERS, is_direct},
};

const DIRECT_BLOCK: u64 = 4096;

/// Where held calls arrive. Once it is dropped they fail, so a test that panics cannot hang.
pub(crate) struct Listener(OwnedFd);

impl Listener {
    /// Holds the calls of this thread, and of all that it starts from now on.
    pub fn install() -> io::Result<Self> {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
        for &(number, _) in NUMBERS {
            filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, 1, number as u32));
            filter.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_USER_NOTIF));
        }
        filter.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW));
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        // SAFETY: The program outlives the call, and the descriptor that comes back has no owner.
        unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
            match libc::syscall(libc::SYS_seccomp, mode, flags, &program) {
                ..0 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(OwnedFd::from_raw_fd(descriptor as i32))),
            }
        }
    }

    /// Waits for a call, or for the other end of `ended` to be closed.
    pub fn next(&self, ended: &PipeReader) -> Option<seccomp_notif> {
        loop {
            let mut watched = [self.0.as_raw_fd(), ended.as_raw_fd()].map(|fd| libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            });
            // SAFETY: The array has two entries.
            unsafe { libc::poll(watched.as_mut_ptr(), 2, -1) };
            if watched[0].revents & libc::POLLIN != 0 {
                // SAFETY: It is plain integers, which the kernel wants zeroed and then fills in.
                unsafe {
                    let mut held: seccomp_notif = mem::zeroed();
                    // This fails if the caller has been killed meanwhile.
                    if libc::ioctl(watched[0].fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut held) == 0 {
                        return Some(held);
                    }
                }
            } else if watched[1].revents != 0 {
                return None;
            }
        }
    }

    /// Lets a `held` call return, with any `effect`.
    pub fn answer(&self, held: &seccomp_notif, effect: Option<Effect>) {
        let outcome = match effect {
            None => None,
            Some(Effect::Fail(number)) => Some(Err(number)),
            Some(effect @ (Effect::Halve | Effect::Garble)) => Some(carry_out(held, effect)),
            Some(Effect::Signal(number)) => {
                assert!(!is_ours(held), "only a child process may be sent a signal");
                send(held.pid, number);
                None
            }
        };
        let (val, error, flags) = match outcome {
            None => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Some(Ok(count)) => (count, 0, 0),
            Some(Err(number)) => (0, -number, 0),
        };
        let answer = libc::seccomp_notif_resp { id: held.id, val, error, flags };
        // SAFETY: The kernel only reads it. The call fails, harmlessly, if a signal has come first.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    }
}

/// Makes a `held` read or write on its caller's behalf, badly.
fn carry_out(held: &seccomp_notif, effect: Effect) -> Result<i64, i32> {
    let (number, [file, buffer, mut len, offset, ..]) = (held.data.nr.into(), held.data.args);
    let is_read = [libc::SYS_read, libc::SYS_pread64].contains(&number);
    let is_write = [libc::SYS_write, libc::SYS_pwrite64].contains(&number);
    assert!(is_ours(held) && (is_read || is_write && effect == Effect::Halve));
    if effect == Effect::Halve {
        len = len.div_ceil(2).next_multiple_of(if is_direct(held) { DIRECT_BLOCK } else { 1 });
    }
    // SAFETY: The caller shares our memory and descriptors, and has lent the buffer until it is
    // answered. The length is no more than it gave.
    let count = unsafe { libc::syscall(number, file, buffer, len, offset) };
    if count < 0 {
        return Err(io::Error::last_os_error().raw_os_error().unwrap());
    }
    if effect == Effect::Garble {
        for at in (0..count as u64).step_by(32) {
            // SAFETY: The read has just written this byte of that buffer.
            unsafe { *((buffer + at) as *mut u8) ^= 1 };
        }
    }
    Ok(count as _)
}

fn is_ours(held: &seccomp_notif) -> bool {
    Path::new(&format!("/proc/self/task/{}", held.pid)).exists()
}

/// Sends a signal to a `child` that has not been waited for.
pub fn signal(child: &Child, number: i32) {
    send(child.id(), number);
}

fn send(process: u32, number: i32) {
    // SAFETY: It takes no memory.
    assert_eq!(unsafe { libc::kill(process as i32, number) }, 0);
}

/// Keeps this thread, and all that it starts from now on, to the core that it is on.
pub fn keep_to_one_core() {
    // SAFETY: The set is plain integers, and its size is given with it.
    unsafe {
        let mut cores: libc::cpu_set_t = mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
    }
}
