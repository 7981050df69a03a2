//! A disk that fills or stumbles, at each call of a conversion in turn.

use std::fs;

use ganglion_faults::{
    Call, EIO, ENOSPC, Effect, READS, WRITES, files_in, strike, stumble, with_faults,
};
use ganglion_model::{Conversion, Pack};
use tempfile::TempDir;

use crate::{
    fixtures::{Converted, assert_says, asset, copy_of, open},
    writers::Gguf,
};

fn one_thread() -> Conversion<'static> {
    Conversion { threads: 1, ..Conversion::default() }
}

#[test]
fn a_conversion_that_fails_at_any_write_leaves_the_old_pack_and_the_next_succeeds() {
    let folder = TempDir::new().unwrap();
    let [dense, copied, path] = ["dense", "copied", "model.pack"].map(|it| folder.path().join(it));
    fs::write(&dense, Gguf::llama(32, 16, 32).encode(32)).unwrap();
    fs::write(&copied, Converted::new(&dense, None).bytes).unwrap();
    // Panels are written in one pass, bundles in two, and a pack as it is.
    for model in [dense, asset("tiny-relu.powerinfer.gguf"), copied] {
        let source = open(&model).unwrap();
        fs::write(&path, "an older pack").unwrap();
        with_faults(folder.path(), |faults| {
            faults.assert_replaces_whole(&path, || source.convert(&path, one_thread()).map(drop));
            Pack::open(&path).unwrap().verify().unwrap();
        });
    }
}

#[test]
fn a_source_that_fails_at_any_read_makes_no_pack() {
    let (model, out) = (copy_of("families/granite"), TempDir::new().unwrap());
    let convert = || open(&model)?.convert(out.path().join("model.pack"), one_thread());
    with_faults(model.path(), |faults| {
        for nth in 0.. {
            let (outcome, struck) =
                faults.inject(strike(READS, nth..=nth, Effect::Fail(EIO)), convert);
            if struck.is_empty() {
                assert!(nth > 10 && outcome.unwrap().verify().is_ok());
                break;
            }
            assert_says(outcome, "Input/output error");
            assert_eq!(files_in(out.path()), [""; 0]);
        }
    });
}

#[test]
fn calls_that_are_short_interrupted_or_refused_for_now_change_no_byte_of_a_pack() {
    let folder = copy_of("tiny-bamboo");
    let (path, expected) = (folder.path().join("model.pack"), Converted::new(&folder, None));
    with_faults(folder.path(), |faults| {
        let convert = || open(&folder)?.convert(&path, Conversion::default());
        let (outcome, struck) = faults.inject(stumble(), convert);
        outcome.unwrap();
        assert!(struck.contains(&Call::Read) && struck.contains(&Call::Write));
        assert!(fs::read(&path).unwrap() == expected.bytes);
    });
}

#[test]
fn a_split_that_fails_at_any_write_leaves_a_whole_set_or_none() {
    let (folder, Converted { pack, .. }) =
        (TempDir::new().unwrap(), Converted::new(asset("families/granite.gguf"), None));
    let (base, old_size) = (folder.path().join("model.pack"), pack.len() * 2 / 3);
    with_faults(folder.path(), |faults| {
        for nth in 0.. {
            pack.split(&base, old_size).unwrap();
            let old = files_in(folder.path());
            let rule = strike(WRITES, nth..=nth, Effect::Fail(ENOSPC));
            let (outcome, struck) = faults.inject(rule, || pack.split(&base, pack.len() / 2));
            let [call] = struck[..] else {
                assert!(nth > 10 && outcome.unwrap().len() == 3);
                break;
            };
            assert_says(outcome, "No space left");
            if call == Call::Rename {
                assert_eq!(files_in(folder.path()), [""; 0]);
            } else {
                assert_eq!(files_in(folder.path()), old, "at call {nth}, {call:?}");
                Pack::open(&base).unwrap().verify().unwrap();
            }
        }
    });
}
