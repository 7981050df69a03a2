use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::*;

/// Microseconds that pass only when someone sleeps.
#[derive(Clone, Default)]
struct Time(Arc<AtomicU64>);

impl Time {
    fn micros(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn reach(&self, micros: u64) {
        self.0.fetch_max(micros, Relaxed);
    }
}

impl Clock for Time {
    fn now(&self) -> Duration {
        Duration::from_micros(self.micros())
    }

    fn sleep(&self, duration: Duration) {
        self.reach(self.micros() + duration.as_micros() as u64);
    }
}

/// A disk on which each read takes the next of `delays`, side by side with the others.
struct Disk {
    time: Time,
    delays: iter::Cycle<std::vec::IntoIter<u64>>,
    reads: Vec<(u64, Transfer)>,
}

impl Device for Disk {
    fn submit(&mut self, transfer: Transfer) {
        self.reads.push((self.time.micros() + self.delays.next().unwrap(), transfer));
        self.reads.sort_by_key(|read| read.0);
    }

    fn flush(&mut self) {}

    fn poll(&mut self) -> Option<Transfer> {
        (self.reads.first()?.0 <= self.time.micros()).then(|| self.reads.remove(0).1)
    }

    fn wait(&mut self) -> Option<Transfer> {
        self.time.reach(self.reads.first()?.0);
        self.poll()
    }
}

/// A latency of 100 µs, and 10 µs in the queue for each block.
fn device(delays: &[u64]) -> (Simulated<Time>, Time) {
    let time = Time::default();
    let delays = Vec::from(delays).into_iter().cycle();
    let disk = Box::new(Disk { time: time.clone(), delays, reads: Vec::new() });
    let model = FlashModel::new(Duration::from_micros(100), [(4096, 409_600_000)]).unwrap();
    (Simulated::new(disk, 64, model, time.clone()), time)
}

/// Starts reads of these lengths, which are their ids too.
fn start(device: &mut Simulated<Time>, lens: &[usize]) {
    lens.iter().for_each(|&len| device.submit(Transfer::example(len as u64, 0, len)));
    device.flush();
}

/// Each read's id, and when it landed.
fn landings(device: &mut Simulated<Time>, time: &Time) -> Vec<(u64, u64)> {
    iter::from_fn(|| Some((device.wait()?.land().id, time.micros()))).collect()
}

#[test]
fn reads_take_turns_in_order_and_their_latencies_overlap() {
    let (mut device, time) = device(&[30, 20, 10]);
    start(&mut device, &[8192, 1, 12_288]);
    assert_eq!(landings(&mut device, &time), [(8192, 120), (1, 130), (12_288, 160)]);
    assert_eq!(device.late_reads(), 0);
}

#[test]
fn a_full_queue_delivers_the_tables_bandwidth() {
    let (mut device, time) = device(&[1]);
    start(&mut device, &[4096; 32]);
    for _ in 0..1000 {
        device.wait().unwrap();
        start(&mut device, &[4096]);
    }
    assert_eq!(time.micros(), 100 + 1000 * 10);
}

#[test]
fn a_read_starts_when_it_is_flushed_and_idle_time_is_not_saved_up() {
    let (mut device, time) = device(&[1]);
    device.submit(Transfer::example(0, 0, 4096));
    time.reach(5000);
    assert!(device.poll().is_none());
    device.flush();
    time.reach(5109);
    assert!(device.poll().is_none());
    time.reach(5110);
    assert!(device.poll().is_some());
    assert!(device.poll().is_none() && device.wait().is_none());
}

#[test]
fn a_read_that_the_disk_is_too_slow_for_is_counted_once() {
    let (mut device, time) = device(&[500, 1]);
    start(&mut device, &[1, 2]);
    assert_eq!(landings(&mut device, &time), [(1, 500), (2, 500)]);
    assert_eq!(device.late_reads(), 1);

    start(&mut device, &[3]);
    for (micros, lands) in [(700, false), (800, false), (1000, true)] {
        time.reach(micros);
        assert_eq!(device.poll().is_some(), lands);
    }
    assert_eq!(device.late_reads(), 2);
}

#[test]
fn a_read_that_the_caller_is_slow_to_ask_for_is_not_late() {
    let (mut device, time) = device(&[50]);
    start(&mut device, &[1]);
    time.reach(9000);
    assert_eq!(landings(&mut device, &time), [(1, 9000)]);
    assert_eq!(device.late_reads(), 0);
}
