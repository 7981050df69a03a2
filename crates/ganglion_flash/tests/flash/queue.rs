//! What is submitted comes back once, whichever thread asks and in whatever order.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::{hint, iter, thread};

use ganglion_flash::{Flash, Options, Read, Refusal};

use crate::support::{Fixture, KIB, MIB, simulated};

const READS: usize = 16;
const LEN: usize = 128 * KIB;

fn submit_all(fixture: &Fixture, flash: &mut Flash) {
    for index in 0..READS {
        flash.submit(fixture.read(flash, index * LEN, LEN)).unwrap();
    }
    flash.flush();
}

/// Polls until nothing is in flight, checks the bytes, and returns the ids in order of landing.
fn poll_all(fixture: &Fixture, flash: &mut Flash) -> Vec<u64> {
    let mut ids = Vec::new();
    while flash.in_flight() > 0 {
        let Some(landed) = flash.poll() else { continue };
        landed.result.unwrap();
        assert!(landed.slot.bytes() == &fixture.bytes[landed.id as usize..][..LEN]);
        ids.push(landed.id);
    }
    assert_eq!(ids.len(), READS);
    ids
}

#[test]
fn a_refused_read_comes_back_with_its_slot_untouched() {
    let fixture = Fixture::new(MIB);
    let mut flash = fixture.open(Options { depth: 1, ..Default::default() });
    let mut slot = Some(fixture.fetch(&mut flash, 0, LEN));
    let lease = slot.as_ref().unwrap().lease();
    let mut refusal = |flash: &mut Flash, offset, len| {
        let read = Read { id: 0, offset, len, slot: slot.take().unwrap() };
        let refused = flash.submit(read).unwrap_err();
        assert!(refused.read.slot.bytes() == &fixture.bytes[..LEN]);
        slot = Some(refused.read.slot);
        refused.reason
    };

    assert_eq!(refusal(&mut flash, 0, 1), Refusal::Leased);
    drop(lease);
    let needed = LEN + ganglion_flash::page_size();
    assert_eq!(refusal(&mut flash, 1, LEN), Refusal::SlotTooSmall { needed });
    assert_eq!(refusal(&mut flash, MIB as u64, 1), Refusal::OutsideWindow);
    assert_eq!(refusal(&mut flash, u64::MAX, usize::MAX), Refusal::OutsideWindow);
    flash.submit(fixture.read(&flash, 0, 1)).unwrap();
    assert_eq!(refusal(&mut flash, 0, 1), Refusal::QueueFull);
    assert_eq!(flash.in_flight(), 1);
}

#[test]
fn an_idle_queue_has_nothing_to_wait_for() {
    let fixture = Fixture::new(1);
    for options in fixture.every_way() {
        for shuffle in [None, Some(1)] {
            let mut flash = fixture.open(Options { shuffle, ..options.clone() });
            assert!(flash.poll().is_none() && flash.wait().is_none());
        }
    }
}

#[test]
fn reads_reach_a_poller_while_the_submitter_spins_sleeps_or_is_gone() {
    let fixture = Fixture::new(READS * LEN);
    let pastimes: [fn(&AtomicBool); 3] = [
        |done| iter::from_fn(|| (!done.load(Relaxed)).then(hint::spin_loop)).for_each(drop),
        |done| iter::from_fn(|| (!done.load(Relaxed)).then(thread::park)).for_each(drop),
        |_| {},
    ];
    for options in fixture.every_way() {
        for pastime in pastimes {
            let mut flash = fixture.open(options.clone());
            let (done, (hand_over, take_over)) = (AtomicBool::new(false), mpsc::channel());
            thread::scope(|scope| {
                let submitter = scope.spawn(|| {
                    submit_all(&fixture, &mut flash);
                    hand_over.send(flash).unwrap();
                    pastime(&done);
                });
                let mut flash = take_over.recv().unwrap();
                let landed: Vec<_> =
                    iter::repeat_with(|| flash.poll()).flatten().take(READS).collect();
                done.store(true, Relaxed);
                submitter.thread().unpark();
                landed.into_iter().for_each(|landed| landed.result.unwrap());
            });
        }
    }
}

#[test]
fn a_shuffled_order_depends_on_the_seed_alone() {
    let fixture = Fixture::new(READS * LEN);
    let order = |options: &Options, seed| {
        let mut flash = fixture.open(Options { shuffle: Some(seed), ..options.clone() });
        submit_all(&fixture, &mut flash);
        poll_all(&fixture, &mut flash)
    };
    let first = order(&Options::default(), 1);
    assert!(!first.is_sorted());
    for options in fixture.every_way() {
        assert_eq!(order(&options, 1), first);
        assert_ne!(order(&options, 2), first);
    }
}

#[test]
fn which_polls_find_a_shuffled_read_does_not_depend_on_how_slow_the_disk_is() {
    let fixture = Fixture::new(READS * LEN);
    let polls = |options| {
        let mut flash = fixture.open(Options { shuffle: Some(1), ..options });
        submit_all(&fixture, &mut flash);
        (0..READS).map(|_| flash.poll().map(|landed| landed.id)).collect::<Vec<_>>()
    };
    let first = polls(Options::default());
    assert!(first.contains(&None) && first.iter().any(Option::is_some), "{first:?}");
    for options in fixture.every_way() {
        assert_eq!(polls(simulated(options)), first);
    }
}

#[test]
fn a_simulated_device_lands_the_files_bytes_in_order() {
    let fixture = Fixture::new(READS * LEN);
    for options in fixture.every_way() {
        let mut flash = fixture.open(simulated(options));
        submit_all(&fixture, &mut flash);
        assert!(poll_all(&fixture, &mut flash).is_sorted());
        assert!(fixture.fetch(&mut flash, 5, LEN).bytes() == &fixture.bytes[5..][..LEN]);
    }
}

#[test]
fn dropping_with_reads_in_flight_releases_their_slots() {
    let fixture = Fixture::new(READS * LEN);
    for options in fixture.every_way() {
        let mut flash = fixture.open(options);
        submit_all(&fixture, &mut flash);
        flash.submit(fixture.read(&flash, 0, LEN)).unwrap();
        drop(flash);
        assert_eq!(fixture.arena.live_bytes(), 0);
    }
}
