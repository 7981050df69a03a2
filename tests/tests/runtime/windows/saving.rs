//! A saved cache has the window, and that of the prompt's end.

use std::io;

use ganglion_runtime::Owner;

use super::{converse, families, pages, with_pages};
use crate::{
    conversations::{prompt, task},
    support::{assert_a_save_has_only_its_own, family, reused_for, rewritten, roomy, save, turn},
};

fn at_end(from: &mut &[u8]) -> io::Result<()> {
    from.is_empty().then_some(()).ok_or(io::Error::other("bytes are left"))
}

#[test]
fn a_saved_cache_has_the_window_and_a_snapshot_for_a_budget_that_can_take_it() {
    for model in families() {
        let (mut first, owner) = (roomy(&model), Owner::default());
        let said = converse(&mut first, &owner);
        let (tokens, bytes) = save(&mut first, &owner);
        assert!(bytes.len() < pages(&model, 11, 6), "it has old pages");

        for (more, kept, reused) in [(4, 350, 349), (4, 184, 184), (0, 333, 333), (0, 184, 0)] {
            let mut second = with_pages(&model, 352, more);
            assert!(second.restore_kv(&owner, tokens.clone(), &mut &bytes[..], at_end).unwrap());
            assert!(second.kv_memory() <= pages(&model, 11, 4 + more));
            let mut next = rewritten(&said, kept);
            next.truncate(352);
            assert_eq!(reused_for(&model, &mut second, &next), reused, "{more} more pages");
        }
    }
}

#[test]
fn pages_that_the_window_and_its_snapshot_share_are_saved_once() {
    for model in families() {
        for (asked, replied) in [(5, 1), (5, 4), (200, 4), (200, 30)] {
            let (mut first, mut second, owner) = (roomy(&model), roomy(&model), Owner::default());
            turn(&mut first, &owner, &prompt(1, asked), task(replied));
            let (tokens, bytes) = save(&mut first, &owner);
            assert!(second.restore_kv(&owner, tokens, &mut &bytes[..], at_end).unwrap());
            // All but the counts is in memory.
            assert!(bytes.len() <= second.kv_memory() + 5 * 8);
            assert!(save(&mut second, &owner).1 == bytes);
            assert_eq!(reused_for(&model, &mut second, &prompt(1, asked)), asked - 1);
        }
    }
}

#[test]
fn a_saved_window_has_nothing_of_the_conversation_that_it_was_copied_from() {
    for model in families() {
        assert_a_save_has_only_its_own(&model, 200);
    }
}

#[test]
fn a_saved_window_whose_counts_are_out_of_range_is_refused() {
    let (model, owner) = (family("mistral"), Owner::default());
    let mut runtime = roomy(&model);
    converse(&mut runtime, &owner);
    let (tokens, bytes) = save(&mut runtime, &owner);
    // With no global layer it starts with the number of states, a length of 349 and its first page.
    for (field, value) in [(0, 3), (1, 348), (2, 8), (2, 10), (2, u64::MAX)] {
        let mut damaged = bytes.clone();
        damaged[8 * field..][..8].copy_from_slice(&value.to_le_bytes());
        let result = runtime.restore_kv(&owner, tokens.clone(), &mut &damaged[..], |_| Ok(()));
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
