//! Core classes from the performance levels that Apple's systems list, fastest first.
//!
//! Only a level's name says what it is. Most chips have `Performance` and `Efficiency`, but the M5
//! Pro and Max have `Super` and `Performance`, and no efficiency cores.

use super::{CoreClass, Cores};

/// The system gives no speeds, so these shares of the first level's are assumed.
const EFFICIENCY_SPEED: f64 = 1.0 / 3.0;
const MIDDLE_SPEED: f64 = 2.0 / 3.0;

/// What `hw.perflevelN` holds.
pub(super) struct PerfLevel {
    /// Older systems give none.
    pub name: Option<String>,
    pub count: usize,
}

pub(super) fn classify(levels: &[PerfLevel]) -> Cores {
    let class = |(index, level): (usize, &PerfLevel)| {
        // A chip whose system names no levels is one whose last level is the efficient one.
        let is_last = index + 1 == levels.len();
        let is_efficient = level.name.as_ref().map_or(is_last, |name| name == "Efficiency");
        let (speed, is_little) = match index {
            0 => (1.0, false),
            _ if is_efficient => (EFFICIENCY_SPEED, true),
            _ => (MIDDLE_SPEED, false),
        };
        CoreClass { count: level.count, cpus: Vec::new(), speed, is_little }
    };
    Cores::of_classes(levels.iter().enumerate().map(class).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn threads(levels: &[(Option<&str>, usize)]) -> usize {
        let level =
            |&(name, count): &(Option<&str>, _)| PerfLevel { name: name.map(Into::into), count };
        classify(&levels.iter().map(level).collect::<Vec<_>>()).default_threads()
    }

    #[test]
    fn every_core_of_an_m5_max_computes() {
        assert_eq!(threads(&[(Some("Super"), 6), (Some("Performance"), 12)]), 18);
    }

    #[test]
    fn efficiency_cores_are_left_idle_whether_or_not_they_are_named() {
        assert_eq!(threads(&[(Some("Performance"), 4), (Some("Efficiency"), 6)]), 4);
        assert_eq!(threads(&[(Some("Super"), 4), (Some("Efficiency"), 6)]), 4);
        assert_eq!(threads(&[(None, 8), (None, 2)]), 8);
        assert_eq!(threads(&[(None, 8)]), 8);
    }
}
