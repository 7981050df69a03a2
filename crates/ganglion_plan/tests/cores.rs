//! Core classes, on trees that are laid out as phones' and computers' are.

use std::fs;

use ganglion_plan::{Cores, Placement};
use tempfile::TempDir;

const CAPACITY: &str = "cpu_capacity";
const FREQUENCY: &str = "cpufreq/cpuinfo_max_freq";
/// The shape of a Snapdragon 8 Gen 3: two little cores, three middle, two slower middle, one big.
const EIGHT_GEN_3: [u32; 8] = [379, 379, 923, 923, 923, 867, 867, 1024];

struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn file(self, name: &str, text: impl ToString) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string() + "\n").unwrap();
        self
    }

    fn each(self, name: &str, values: impl IntoIterator<Item: ToString>) -> Self {
        let values = values.into_iter().enumerate();
        values.fold(self, |tree, (cpu, value)| tree.file(&format!("cpu{cpu}/{name}"), value))
    }

    fn phone(name: &str, values: [u32; 8]) -> Self {
        let tree = Self::new().file("online", "0-7").file("cpufreq/boost", 0);
        tree.each("topology/thread_siblings_list", 0..8).each(name, values)
    }

    fn cores(&self, allowed: impl IntoIterator<Item = usize>) -> Cores {
        Cores::from_sysfs(self.0.path(), allowed)
    }
}

/// The cores of each class, with a star if they are little.
fn shape(cores: &Cores) -> String {
    let class = |class: &ganglion_plan::CoreClass| {
        let cpus: String = class.cpus.iter().map(ToString::to_string).collect();
        cpus + if class.is_little { "*" } else { "" }
    };
    cores.classes().iter().map(class).collect::<Vec<_>>().join(" ")
}

#[test]
fn phones_compute_on_their_big_and_middle_cores_and_read_on_the_next() {
    let megahertz = |clocks: [u32; 8]| clocks.map(|clock| clock * 1000);
    let by_clock = megahertz([2265, 2265, 3148, 3148, 3148, 2956, 2956, 3302]);
    for (name, ranks, classes, threads, reader) in [
        (CAPACITY, EIGHT_GEN_3, "7 23456 01*", 6, 0),
        (FREQUENCY, by_clock, "7234 56 01*", 6, 0),
        (CAPACITY, [325, 325, 325, 325, 828, 828, 828, 1024], "7 456 0123*", 4, 0),
        (CAPACITY, [367, 367, 367, 367, 367, 367, 1024, 1024], "67 012345*", 2, 0),
        (CAPACITY, [160, 160, 160, 160, 498, 498, 1024, 1024], "67 45 0123*", 4, 0),
        (CAPACITY, [765, 765, 765, 765, 765, 765, 1024, 1024], "67 012345", 8, 5),
    ] {
        let cores = Tree::phone(name, ranks).cores(0..8);
        assert_eq!((shape(&cores).as_str(), cores.default_threads()), (classes, threads));
        assert_eq!(cores.place(threads).reader_core(), Some(reader), "{classes}");
    }
}

#[test]
fn threads_fill_the_classes_in_order_and_keep_off_the_readers_core() {
    let cores = Tree::phone(CAPACITY, [256, 256, 256, 256, 768, 768, 768, 1024]).cores(0..8);
    let seats = |threads| {
        let placement = cores.place(threads);
        let seats = placement.threads().iter().map(|class| (class.cpus.clone(), class.speed));
        (seats.collect::<Vec<_>>(), placement.reader_core())
    };
    assert_eq!(seats(0), (vec![(vec![7], 1.0)], Some(4)));
    assert_eq!(seats(2), (vec![(vec![7], 1.0), (vec![4, 6], 0.75)], Some(5)));
    assert_eq!(seats(5).0[3..], [(vec![4, 5, 6], 0.75), (vec![0, 2, 3], 0.25)]);
    assert_eq!((&seats(8).0[7], seats(8).1), (&(vec![0, 1, 2, 3], 0.25), Some(3)));
    assert_eq!(cores.place(9), Placement::anywhere(9));
}

#[test]
fn only_cores_that_are_online_and_allowed_count() {
    let phone = || Tree::phone(CAPACITY, EIGHT_GEN_3);
    assert_eq!(shape(&phone().file("online", "0-2,4,5-6").cores(0..8)), "2456 01*");
    assert_eq!(shape(&phone().file("online", "").file("cpu3/online", 0).cores(0..8)), "7 2456 01*");
    assert_eq!(shape(&phone().cores([2, 0, 1, 2])), "2 01*");
    assert_eq!(phone().cores(0..2), Cores::uniform(2));
    assert_eq!(phone().cores([]).default_threads(), 1);
    assert_eq!(phone().cores(0..8).with_quota(3).default_threads(), 3);

    let slow_middle = Tree::phone(CAPACITY, [160, 160, 160, 160, 498, 498, 1024, 1024]);
    assert_eq!(shape(&slow_middle.cores(4..8)), "67 45");
}

#[test]
fn clock_rates_stand_in_for_capacities_that_cannot_all_be_read() {
    let clocks = [1800, 1800, 1800, 1800, 2400, 2400, 2400, 3000];
    // A folder in a file's place fails to read, even for root.
    let tree = Tree::phone(FREQUENCY, clocks).each(CAPACITY, [1; 7]).file("cpu7/cpu_capacity/x", 0);
    assert_eq!(shape(&tree.cores(0..8)), "7 456 0123*");
}

#[test]
fn a_machine_without_classes_is_left_to_its_scheduler() {
    let siblings = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"];
    let hybrid = [4700, 4700, 4700, 4700, 3300, 3300, 3300, 3300];
    for tree in [
        Tree::new(),
        Tree::phone(CAPACITY, [1024; 8]),
        Tree::phone(CAPACITY, [0; 8]),
        Tree::phone(FREQUENCY, [5500, 5500, 5800, 5800, 5500, 5500, 5500, 5500]),
        Tree::phone(FREQUENCY, hybrid).each("topology/thread_siblings_list", siblings),
    ] {
        let cores = tree.cores(0..8);
        assert_eq!((cores.default_threads(), cores.place(3)), (8, Placement::anywhere(3)));
    }
}

#[cfg(target_os = "linux")]
mod this_machine {
    use std::thread;

    use super::*;

    fn allowed_list() -> String {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:\t")).unwrap().into()
    }

    fn nice() -> i32 {
        let stat = fs::read_to_string("/proc/thread-self/stat").unwrap();
        stat.rsplit_once(") ").unwrap().1.split(' ').nth(16).unwrap().parse().unwrap()
    }

    fn on_a_new_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        thread::spawn(work).join().unwrap()
    }

    #[test]
    fn a_seat_pins_its_thread_unless_the_system_refuses() {
        let before = allowed_list();
        let real: usize = before.rsplit(['-', ',']).next().unwrap().parse().unwrap();
        let tree = Tree::new().file(&format!("cpu{real}/{CAPACITY}"), 1024);
        let placement = tree.file("cpu99999/cpu_capacity", 1).cores([real, 99_999]).place(2);
        let seated = |seat: Box<dyn FnOnce() + Send>| {
            on_a_new_thread(|| {
                seat();
                (allowed_list(), Cores::detect().default_threads())
            })
        };
        assert_eq!(seated(Box::new(placement.seat(0))), (real.to_string(), 1));
        assert_eq!(seated(Box::new(placement.seat(1))).0, before);
        assert_eq!(seated(Box::new(Placement::anywhere(2).seat(0))).0, before);
    }

    #[test]
    fn yielding_lowers_a_thread_once_and_those_it_spawns_and_no_other() {
        let before = nice();
        let lowered = on_a_new_thread(|| {
            (0..2).for_each(|_| ganglion_plan::yield_to_host());
            [nice(), on_a_new_thread(nice)]
        });
        assert_eq!((lowered, nice()), ([(before.max(0) + 5).min(19); 2], before));
    }
}
