//! Machines that offer less: the same bytes, within the same budget, and a word about why.

#![expect(unsafe_code, reason = "these tests ask the kernel what no safe call does")]

use std::{fs, thread};

use ganglion_flash::{Backend, Fallback, Flash, Options, page_size};
use rustix::fs::{Advice, fadvise, fcntl_getfl};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::support::{Fixture, KIB, MIB, skip};

/// Runs `test` on a thread where one system call fails with `EPERM`, as it would in a container.
fn without_call(number: libc::c_long, test: impl FnOnce() + Send) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, number as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    thread::scope(|scope| {
        scope.spawn(|| {
            let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
            // SAFETY: The program outlives the call, and both settings end with this thread.
            let installed = unsafe {
                libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) == 0
                    && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
            };
            if installed { test() } else { skip("seccomp") }
        });
    });
}

fn cached_bytes(fixture: &Fixture) -> usize {
    let map = memmap2::MmapOptions::new().map_raw_read_only(&fixture.file).unwrap();
    let mut pages = vec![0u8; map.len().div_ceil(page_size())];
    // SAFETY: The range is mapped, and `pages` has a byte for each of its pages.
    assert_eq!(unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|&page| page & 1 == 1).count() * page_size()
}

#[test]
fn a_disk_is_read_directly_through_io_uring_and_the_callers_flags_stay() {
    let fixture = Fixture::new(64 * KIB);
    let flags = fcntl_getfl(&fixture.file).unwrap();
    let flash = fixture.open(Options::default());
    assert_eq!(fcntl_getfl(&fixture.file).unwrap(), flags);
    if !flash.is_direct() {
        skip(&format!("a disk: {}", flash.fallbacks()[0]));
    } else if !fixture.has_io_uring() {
        skip("io_uring");
    } else {
        assert_eq!(flash.backend(), Backend::IoUring);
        assert!(flash.fallbacks().is_empty());
    }
}

#[test]
fn threads_stand_in_where_io_uring_is_forbidden() {
    let fixture = Fixture::new(64 * KIB);
    if !fixture.has_direct_io() {
        return skip("direct I/O");
    }
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        without_call(call, || {
            let mut flash = fixture.open(Options::default());
            assert_eq!(flash.backend(), Backend::Threads);
            assert!(matches!(flash.fallbacks(), [Fallback::Threads(_)]));
            assert_eq!(fixture.fetch(&mut flash, 3, 9000).bytes(), &fixture.bytes[3..9003]);
            let insisting = Options { backend: Backend::IoUring, ..Default::default() };
            assert!(fixture.try_open(insisting).is_err());
        });
    }
}

#[test]
fn a_batch_that_the_kernel_refuses_lands_as_errors_beside_the_reads_it_took() {
    let fixture = Fixture::new(4 * MIB);
    if !fixture.has_io_uring() {
        return skip("io_uring");
    }
    let mut flash = fixture.open(Options { backend: Backend::IoUring, ..Default::default() });
    flash.submit(fixture.read(&flash, 0, MIB)).unwrap();
    flash.flush();
    without_call(libc::SYS_io_uring_enter, || {
        flash.submit(fixture.read(&flash, MIB, MIB)).unwrap();
        let mut landed: Vec<_> = std::iter::from_fn(|| flash.wait()).collect();
        landed.sort_by_key(|landed| landed.id);
        assert!(landed[0].slot.bytes() == &fixture.bytes[..MIB]);
        assert_eq!(landed[1].result.as_ref().unwrap_err().raw_os_error(), Some(libc::EPERM));
    });
}

#[test]
fn readers_keep_to_their_core_and_read_all_the_same_without_it() {
    let fixture = Fixture::new(64 * KIB);
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core)).unwrap();
    if allowed.count() == 1 {
        return skip("a second core");
    }
    let pinned_readers = || {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let statuses = tasks.flat_map(|task| fs::read_to_string(task.path().join("status")));
        let pinned = format!("Cpus_allowed_list:\t{core}\n");
        statuses.filter(|it| it.contains("flash reader") && it.contains(&pinned)).count()
    };
    // Every reader lives to the end, since one that was joined can linger in `/proc`.
    let mut open = Vec::new();
    for (core, pinned) in [(usize::MAX, 0), (CpuSet::MAX_CPU - 1, 0), (core, 1)] {
        let one = Options { backend: Backend::Threads, readers: 1, ..Default::default() };
        let mut flash = fixture.open(Options { reader_core: Some(core), ..one });
        assert_eq!(fixture.fetch(&mut flash, 3, 9000).bytes(), &fixture.bytes[3..9003]);
        // A listing can miss a thread while another test's is ending.
        assert_eq!((0..3).map(|_| pinned_readers()).max(), Some(pinned));
        open.push(flash);
    }
}

#[test]
fn a_file_on_tmpfs_is_read_buffered_and_says_so() {
    let Ok(fixture) = Fixture::in_folder("/dev/shm", 64 * KIB) else { return skip("a tmpfs") };
    let mut flash = fixture.open(Options::default());
    assert!(matches!(flash.fallbacks(), [Fallback::Buffered(_)]));
    assert!(flash.fallbacks()[0].to_string().contains("tmpfs"));
    assert_eq!(fixture.fetch(&mut flash, 3, 9000).bytes(), &fixture.bytes[3..9003]);
}

#[test]
fn windows_on_tmpfs_beside_one_on_a_disk_are_reported_once() {
    let Ok(memory) = Fixture::in_folder("/dev/shm", 64 * KIB) else { return skip("a tmpfs") };
    let disk = Fixture::new(64 * KIB);
    let windows = [(&memory.file, 3, 5000), (&disk.file, 5003, 5000), (&memory.file, 10_003, 5000)];
    let mut flash = Flash::open_windows(windows, Options::default()).unwrap();
    assert!(matches!(flash.fallbacks(), [Fallback::Buffered(_)]));
    assert!(!flash.is_direct() && flash.page_cache_bytes() > 0);
    assert_eq!(disk.fetch(&mut flash, 0, 15_000).bytes(), &disk.bytes[3..15_003]);
}

#[test]
fn reads_leave_nothing_in_the_page_cache() {
    // The kernel spares the odd page that another core still holds in a batch.
    const SPARED: usize = 256 * KIB;
    let fixture = Fixture::new(8 * MIB);
    fadvise(&fixture.file, 0, None, Advice::DontNeed).unwrap();
    if cached_bytes(&fixture) > SPARED {
        return skip("a file system that lets go of its pages");
    }
    for options in fixture.every_way() {
        let mut flash = fixture.open(options.clone());
        for offset in [0, MIB + 5, 4 * MIB] {
            fixture.fetch(&mut flash, offset, 2 * MIB + 100);
        }
        let cached = cached_bytes(&fixture);
        assert!(cached <= SPARED, "{cached} bytes cached with {options:?}");
    }
}
