//! Core classes from what Windows says of each logical processor.

use std::cmp::Reverse;

use super::{CoreClass, Cores};

/// The system ranks its classes and gives no speeds, so each is assumed to have this share of the
/// speed of the one before.
const STEP: f64 = 0.6;

/// One logical processor.
pub(super) struct CpuSet {
    pub id: u32,
    /// Its group, and its core within that.
    pub core: (u16, u8),
    /// Higher is faster.
    pub class: u8,
}

pub(super) fn classify(mut sets: Vec<CpuSet>) -> Cores {
    sets.sort_by_key(|set| (Reverse(set.class), set.core));
    let (mut classes, mut speed) = (Vec::new(), 1.0);
    for class in sets.chunk_by(|a, b| a.class == b.class) {
        let cpus = class.iter().map(|set| set.id as usize).collect();
        // A PC's second class is too much of the machine to leave idle, unlike a phone's.
        let is_little = classes.len() >= 2;
        classes.push(CoreClass { count: class.len(), cpus, speed, is_little });
        // A thread that shares a large core is about as fast as one with a small core to itself.
        if class.array_windows().all(|[a, b]| a.core != b.core) {
            speed *= STEP;
        }
    }
    Cores::of_classes(classes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is a core: its class, and how many threads it runs. Ids start at 256.
    fn machine(cores: &[(u8, usize)]) -> Cores {
        let threads = cores.iter().zip(0..).flat_map(|(&(class, n), core)| vec![(class, core); n]);
        let set = |((class, core), id)| CpuSet { id, core: (0, core), class };
        classify(threads.zip(256..).map(set).collect())
    }

    #[test]
    fn threads_go_to_performance_cores_first_wherever_those_are_listed() {
        let cores = machine(&[(0, 1), (0, 1), (1, 2), (1, 2)]);
        let placement = cores.place(cores.default_threads());
        let seats: Vec<_> = placement.threads().iter().map(|it| (it.cpus[0], it.speed)).collect();
        assert_eq!(seats, [[(258, 1.0); 4].as_slice(), &[(256, 1.0); 2]].concat());
    }

    #[test]
    fn only_a_third_class_is_left_idle() {
        let cores = machine(&[(2, 1), (1, 1), (1, 1), (0, 1)]);
        assert_eq!(cores.default_threads(), 3);
        assert!(cores.classes().is_sorted_by(|a, b| a.speed > b.speed));
    }

    #[test]
    fn one_class_is_left_to_the_scheduler() {
        assert_eq!(machine(&[(0, 2), (0, 2)]), Cores::uniform(4));
    }
}
