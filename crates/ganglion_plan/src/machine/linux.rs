//! Linux and Android: `/proc/meminfo`, within the limits of the cgroups above the process.

use std::path::Path;

use super::{Bytes, MachineMemory};

/// Where one version of cgroups keeps its figures.
struct Version {
    /// How `/proc/self/cgroup` names the hierarchy.
    controller: &'static str,
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys of `memory.stat` that count page cache.
    cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "memory",
        mount: "/sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
    Version {
        controller: "",
        mount: "/sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
];

pub fn memory() -> Option<MachineMemory> {
    read(|path| std::fs::read_to_string(path).ok())
}

fn read(file: impl Fn(&Path) -> Option<String>) -> Option<MachineMemory> {
    let meminfo = file(Path::new("/proc/meminfo"))?;
    let kib = |key| field(&meminfo, key).map(|kib| Bytes(kib.saturating_mul(1024)));
    let (total, free) = (kib("MemTotal:")?, kib("MemAvailable:")?);
    let mut least = MachineMemory { total, free, limit: None };

    let groups = file(Path::new("/proc/self/cgroup")).unwrap_or_default();
    for version in &VERSIONS {
        // A container mounts its own group as the root, where the walk upwards ends.
        for group in version.own_group(&groups).into_iter().flat_map(Path::ancestors) {
            let folder = Path::new(version.mount).join(group);
            if let Some(allowed) = version.allowance(|name| file(&folder.join(name))) {
                least.total = least.total.min(allowed.total);
                least.free = least.free.min(allowed.free);
            }
        }
    }
    least.limit = (least.total < total).then_some(least.total);
    Some(least)
}

impl Version {
    fn own_group<'a>(&self, groups: &'a str) -> Option<&'a Path> {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let ours = controllers.split(',').any(|name| name == self.controller);
            ours.then(|| Path::new(path.trim_start_matches('/')))
        })
    }

    /// What one group allows, if it has a limit.
    fn allowance(&self, file: impl Fn(&str) -> Option<String>) -> Option<MachineMemory> {
        let number = |name: &str| file(name)?.trim().parse::<u64>().ok();
        let limit = self.limits.iter().filter_map(|name| number(name)).min()?;
        let stat = file("memory.stat").unwrap_or_default();
        let cache = self.cache.iter().filter_map(|key| field(&stat, key)).sum();
        let used = number(self.usage).unwrap_or(0).saturating_sub(cache);
        Some(MachineMemory {
            total: Bytes(limit),
            free: Bytes(limit.saturating_sub(used)),
            limit: Some(Bytes(limit)),
        })
    }
}

/// The number on the line whose first word is `key`.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Total and free bytes, on a machine with 4,096,000 of which 3,072,000 are available.
    fn seen_with(files: &[(&str, &str)]) -> (u64, u64) {
        let meminfo = ("/proc/meminfo", "MemTotal: 4000 kB\nMemFree: 9 kB\nMemAvailable: 3000 kB");
        let memory = read(|path| {
            let found = files.iter().chain([&meminfo]).find(|file| Path::new(file.0) == path);
            found.map(|file| file.1.to_owned())
        });
        let MachineMemory { total, free, limit } = memory.unwrap();
        assert_eq!(limit, Some(total).filter(|total| total.0 < 4_096_000));
        (total.0, free.0)
    }

    #[test]
    fn without_a_limit_the_machine_decides() {
        let files = [("/proc/self/cgroup", "0::/a\n"), ("/sys/fs/cgroup/a/memory.max", "max\n")];
        assert_eq!(seen_with(&files), (4_096_000, 3_072_000));
    }

    #[test]
    fn a_parent_groups_limit_counts_and_its_page_cache_is_free() {
        let files = [
            ("/proc/self/cgroup", "0::/a/b\n"),
            ("/sys/fs/cgroup/a/b/memory.max", "9000\n"),
            ("/sys/fs/cgroup/a/memory.max", "max\n"),
            ("/sys/fs/cgroup/a/memory.high", "1000\n"),
            ("/sys/fs/cgroup/a/memory.current", "700\n"),
            ("/sys/fs/cgroup/a/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(seen_with(&files), (1000, 600));
    }

    #[test]
    fn a_container_finds_its_first_version_limit_at_the_root() {
        let files = [
            ("/proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/abc\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"),
            ("/sys/fs/cgroup/memory/memory.usage_in_bytes", "500\n"),
        ];
        assert_eq!(seen_with(&files), (2000, 1500));
    }
}
