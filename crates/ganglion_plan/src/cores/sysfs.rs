//! Core classes from what Linux publishes about each core.

use std::{cmp::Reverse, fs, path::Path};

use super::{CoreClass, Cores};

/// The sysfs files that rank a core, in order of preference, each with the exponent that turns a ratio
/// of ranks into a ratio of speeds. Clock rates are squared, since a core that is clocked lower is
/// narrower too.
const RANKINGS: [(&str, i32); 2] = [("cpu_capacity", 1), ("cpufreq/cpuinfo_max_freq", 2)];
/// A core that ranks at this share of a class's best belongs to it. Favoured cores, and one design
/// at two clock rates, differ by less.
const ALIKE: f64 = 0.92;
/// The slowest class is little if it has less than this share of the machine's best speed.
const LITTLE: f64 = 0.5;

pub(super) fn read(root: &Path, mut cpus: Vec<usize>) -> Cores {
    let text = |cpu: usize, name: &str| fs::read_to_string(root.join(format!("cpu{cpu}/{name}")));
    let online = fs::read_to_string(root.join("online")).ok().and_then(|list| ranges(&list));
    cpus.sort_unstable();
    cpus.dedup();
    cpus.retain(|&cpu| match &online {
        Some(online) => online.iter().any(|&(first, last)| (first..=last).contains(&cpu)),
        None => !text(cpu, "online").is_ok_and(|state| state.trim() == "0"),
    });

    // A thread that shares a large core is about as fast as one with a small core to itself.
    let shared = |&cpu: &usize| {
        text(cpu, "topology/thread_siblings_list").is_ok_and(|list| list.contains([',', '-']))
    };
    if cpus.iter().any(shared) {
        return Cores::uniform(cpus.len());
    }
    let classes = RANKINGS.into_iter().find_map(|(name, power)| {
        let rank = |cpu| text(cpu, name).ok()?.trim().parse::<u32>().ok().filter(|&rank| rank > 0);
        let ranked = cpus.iter().map(|&cpu| Some((cpu, rank(cpu)?))).collect::<Option<Vec<_>>>()?;
        classify(ranked, all_cpus(root).filter_map(rank), power)
    });
    classes.map_or_else(|| Cores::uniform(cpus.len()), Cores::of_classes)
}

/// What counts as little depends on all of the `machine`'s ranks, so that middle cores do not
/// become little when the little ones are forbidden.
fn classify(
    mut ranked: Vec<(usize, u32)>,
    machine: impl Iterator<Item = u32>,
    power: i32,
) -> Option<Vec<CoreClass>> {
    ranked.sort_by_key(|&(_, rank)| Reverse(rank));
    let (best, worst) = (ranked.first()?.1, ranked.last()?.1);
    let (top, bottom) = machine.fold((best, worst), |(a, b), rank| (a.max(rank), b.min(rank)));
    let ratio = |rank: u32, to: u32| f64::from(rank) / f64::from(to);

    let (mut classes, mut rest) = (Vec::new(), &ranked[..]);
    while let Some(&(_, first)) = rest.first() {
        let count = rest.partition_point(|&(_, rank)| ratio(rank, first) >= ALIKE);
        let (class, slower) = rest.split_at(count);
        let last = class[count - 1].1;
        classes.push(CoreClass {
            count,
            cpus: class.iter().map(|&(cpu, _)| cpu).collect(),
            speed: ratio(last, best).powi(power),
            is_little: ratio(bottom, last) >= ALIKE && ratio(first, top).powi(power) < LITTLE,
        });
        rest = slower;
    }
    let fastest = classes[0].speed;
    classes.iter_mut().for_each(|class| class.speed /= fastest);
    Some(classes)
}

fn all_cpus(root: &Path) -> impl Iterator<Item = usize> {
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("cpu")?.parse().ok())
}

/// The first and last of each range in a list such as `0-3,5`.
fn ranges(list: &str) -> Option<Vec<(usize, usize)>> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().ok().zip(last.parse().ok())
    };
    list.trim().split(',').map(range).collect()
}
