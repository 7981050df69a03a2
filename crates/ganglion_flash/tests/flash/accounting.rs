//! Whatever is done with slots and leases, the arena's bytes add up and a lease's never change.

use std::{cell::RefCell, collections::BTreeMap, ops::Range};

use ganglion_flash::{Arena, Lease, Options, Read, Slot, page_size};
use proptest::{collection::vec, prelude::*, sample::Index};

use crate::support::{Fixture, KIB};

const FILE: usize = 64 * KIB;

#[derive(Clone, Debug)]
enum Action {
    Take {
        pages: usize,
    },
    /// It fails if it passes the end of the file.
    Read {
        slot: Index,
        bytes: Range<usize>,
    },
    Lend(Index),
    DropSlot(Index),
    DropLease(Index),
}

fn action() -> impl Strategy<Value = Action> {
    let read = |(slot, start, len)| Action::Read { slot, bytes: start..start + len };
    prop_oneof![
        3 => (2..5_usize).prop_map(|pages| Action::Take { pages }),
        4 => (any::<Index>(), 0..FILE * 3 / 2, 1..4 * KIB).prop_map(read),
        2 => any::<Index>().prop_map(Action::Lend),
        2 => any::<Index>().prop_map(Action::DropSlot),
        2 => any::<Index>().prop_map(Action::DropLease),
    ]
}

/// A slot or a lease, and what is expected of it.
struct Held<T> {
    handle: T,
    /// The number of the action that took the slot, and its size.
    claim: (usize, usize),
    /// The part of the file that it holds.
    bytes: Range<usize>,
}

fn pick<T>(from: &mut Vec<T>, index: Index) -> Option<T> {
    (!from.is_empty()).then(|| from.swap_remove(index.index(from.len())))
}

#[test]
fn the_live_bytes_are_those_of_the_slots_that_something_holds() {
    let fixture = Fixture::new(2 * FILE);
    let flash = RefCell::new(fixture.open(Options::default()));
    fixture.file.set_len(FILE as u64).unwrap();
    proptest!(ProptestConfig::with_cases(64), |(actions in vec(action(), 0..60))| {
        let (arena, mut flash) = (Arena::default(), flash.borrow_mut());
        let (mut slots, mut leases) = (Vec::<Held<Slot>>::new(), Vec::<Held<Lease>>::new());
        for (number, action) in actions.into_iter().enumerate() {
            match action {
                Action::Take { pages } => {
                    let handle = arena.slot(pages * page_size() - number).unwrap();
                    slots.push(Held { handle, claim: (number, pages * page_size()), bytes: 0..0 });
                }
                Action::Read { slot, bytes } => {
                    let Some(held) = pick(&mut slots, slot) else { continue };
                    let is_leased = leases.iter().any(|lease| lease.claim == held.claim);
                    let read = Read { id: 0, offset: bytes.start as u64, len: bytes.len(), slot: held.handle };
                    let outcome = flash.submit(read);
                    prop_assert_eq!(outcome.is_err(), is_leased);
                    if let Err(refused) = outcome {
                        slots.push(Held { handle: refused.read.slot, ..held });
                        continue;
                    }
                    let landed = flash.wait().unwrap();
                    prop_assert_eq!(landed.result.is_ok(), bytes.end <= FILE);
                    let bytes = landed.result.map_or(0..0, |()| bytes);
                    slots.push(Held { handle: landed.slot, claim: held.claim, bytes });
                }
                Action::Lend(slot) if !slots.is_empty() => {
                    let Held { handle, claim, bytes } = slot.get(&slots);
                    leases.push(Held { handle: handle.lease(), claim: *claim, bytes: bytes.clone() });
                }
                Action::Lend(_) => {}
                Action::DropSlot(slot) => drop(pick(&mut slots, slot)),
                Action::DropLease(lease) => drop(pick(&mut leases, lease)),
            }

            let views = slots.iter().map(|it| (it.claim, it.handle.bytes(), &it.bytes));
            let views = views.chain(leases.iter().map(|it| (it.claim, &*it.handle, &it.bytes)));
            prop_assert!(views.clone().all(|(_, got, bytes)| *got == fixture.bytes[bytes.clone()]));
            let claims: BTreeMap<_, _> = views.map(|(claim, ..)| claim).collect();
            prop_assert_eq!(arena.live_bytes(), claims.values().sum::<usize>());
        }
    });
}
