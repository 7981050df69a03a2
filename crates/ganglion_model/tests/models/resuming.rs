//! Downloads that stop, and downloads that go wrong.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, SystemTime},
};

use ganglion_model::{
    Cache, CacheEntryKind, Conversion, Error, HubSettings, Pack, Progress, Quant, Result, Source,
};
use tempfile::TempDir;

use crate::{
    fixtures::*,
    mock_hub::{ID, MockHub, Reply, Request},
    packs::assert_has_panel_checksums,
    writers::{Gguf, Safetensors},
};

/// A cache, and a hub that has one model.
struct Setup {
    /// The model on disk.
    model: PathBuf,
    folder: TempDir,
    cache: Cache,
    _parent: TempDir,
}

impl Setup {
    fn new(name: &str) -> Self {
        let (folder, _parent) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let mut model = folder.path().to_owned();
        if name.ends_with(".gguf") {
            model.push(name);
            fs::copy(asset(name), &model).unwrap();
        } else {
            copy_into(name, &model);
        }
        Self { model, folder, cache: Cache::new(_parent.path()), _parent }
    }

    fn hub(&self, behave: impl Fn(&Request) -> Reply + Send + 'static) -> MockHub {
        MockHub::start(self.folder.path(), move |request, _| behave(request))
    }

    fn download(&self, hub: &MockHub, conversion: Conversion) -> Result<Pack> {
        self.cache.convert(&Source::open_with(ID, hub.settings()).unwrap(), conversion)
    }

    /// Cancels a download once `percent` of it is done.
    fn stop_at(&self, percent: u64, hub: &MockHub) {
        let cancel = AtomicBool::new(false);
        let mut progress =
            |at: Progress| cancel.store(100 * at.done >= percent * at.total, Ordering::Relaxed);
        let conversion =
            Conversion { progress: Some(&mut progress), cancel: Some(&cancel), ..<_>::default() };
        assert!(matches!(self.download(hub, conversion), Err(Error::Cancelled)));
    }

    fn partial(&self) -> (PathBuf, Progress) {
        let [entry] = &self.cache.entries().unwrap()[..] else { panic!("not one entry") };
        let CacheEntryKind::Partial(Some(progress)) = entry.kind else { panic!("{entry:?}") };
        (entry.path.clone(), progress)
    }

    /// Finishes the download, and checks its pack. Returns where it began, and what it fetched.
    #[track_caller]
    fn finish(&self) -> (u64, u64) {
        let (hub, mut first) = (self.hub(|_| Reply::Properly), None);
        let mut progress = |at: Progress| _ = first.get_or_insert(at.done);
        let conversion = Conversion { progress: Some(&mut progress), ..Conversion::default() };
        let pack = self.download(&hub, conversion).unwrap();
        assert!(fs::read(pack.path().unwrap()).unwrap() == Converted::new(&self.model, None).bytes);
        assert_eq!(self.cache.entries().unwrap().len(), 1);
        let ranges = hub.requests().into_iter().filter_map(|request| request.range);
        (first.unwrap(), ranges.map(|(first, last)| (last + 1 - first) as u64).sum())
    }
}

/// The most that the settings and the headers of a tiny model take to fetch.
const METADATA_BYTES: u64 = 100_000;

fn flip(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_download_that_is_cancelled_twice_fetches_only_the_rest() {
    for (name, percent) in
        [("tiny-granite.gguf", 30), ("tiny-granite", 30), ("families/gptoss", 40)]
    {
        let setup = Setup::new(name);
        if name == "tiny-granite" {
            Safetensors::shard(&setup.model);
        }
        let hub = setup.hub(|_| Reply::Properly);
        setup.stop_at(percent, &hub);
        let earlier = setup.partial().1.done;
        setup.stop_at(2 * percent, &hub);
        let Progress { done, total } = setup.partial().1;
        let (first, fetched) = setup.finish();
        assert!(earlier < done && first == done, "{name}: {earlier} {done} {first}");
        assert!(fetched < total - done + METADATA_BYTES, "{name}: {fetched}");
    }
}

#[test]
fn a_download_resumes_in_the_middle_of_a_matrix() {
    let setup = Setup::new("tiny-llama.gguf");
    let model = Gguf::llama(1000, 16, 307);
    fs::write(&setup.model, model.encode(32)).unwrap();
    let gate = model.tensors.iter().position(|tensor| tensor.name.contains("ffn_gate")).unwrap();
    let start_of =
        |index| model.tensors[..index].iter().map(|it| it.bytes.len() as u64).sum::<u64>();
    let hub = setup.hub(|request| match request.range {
        Some((0, _)) | None => Reply::Cut(1_400_000),
        _ => Reply::Status(503),
    });
    assert_says(setup.download(&hub, Conversion::default()), "503");
    let (first, fetched) = setup.finish();
    assert!((start_of(gate) + METADATA_BYTES..start_of(gate + 1)).contains(&first));
    assert!(fetched < start_of(model.tensors.len()) - first + METADATA_BYTES, "{fetched}");
}

#[test]
fn a_download_keeps_the_panel_checksums_from_before_it_stopped() {
    let setup = Setup::new("tiny-llama.gguf");
    setup.stop_at(90, &setup.hub(|_| Reply::Properly));
    assert!(setup.finish().0 > 0);
    assert_has_panel_checksums(&Converted::new(&setup.cache.entries().unwrap()[0].path, None));
}

#[test]
fn a_sparse_model_is_begun_again_and_still_checked() {
    let setup = Setup::new("tiny-bamboo");
    setup.stop_at(32, &setup.hub(|_| Reply::Properly));
    assert_eq!(files_in(setup.cache.folder()), [""; 0]);
    let hub = setup.hub(|request| match request.path.ends_with(".safetensors") {
        true => Reply::Flip(100_000),
        false => Reply::Properly,
    });
    assert_says(setup.download(&hub, Conversion::default()), "the hub's hash");
    assert_eq!(setup.finish().0, 0);
}

#[test]
fn a_stopped_download_is_removed_by_the_name_that_it_was_run_with() {
    let setup = Setup::new("tiny-llama.gguf");
    let hub = setup.hub(|_| Reply::Properly);
    let other = Conversion { quant: Some(Quant::F16), ..Conversion::default() };
    setup.download(&hub, other).unwrap();
    setup.stop_at(60, &hub);
    for kind_is_pack in [true, false] {
        let entry = setup.cache.entries_of_with(ID, HubSettings::new("")).unwrap().remove(0);
        assert_eq!(entry.kind == CacheEntryKind::Pack, kind_is_pack);
        setup.cache.remove(&entry).unwrap();
    }
    setup.stop_at(60, &hub);
    setup.cache.remove(&setup.cache.entries_of_with(ID, HubSettings::new("")).unwrap()[0]).unwrap();
    assert_eq!(files_in(setup.cache.folder()), [""; 0]);
}

#[test]
fn a_download_that_the_network_ends_goes_on_next_time() {
    let setup = Setup::new("tiny-llama.gguf");
    let hub = setup.hub(|request| match request.range {
        Some((first, _)) if first > 0 && first < 500_000 => Reply::Properly,
        Some((0, _)) | None => Reply::Cut(500_000),
        _ => Reply::Status(503),
    });
    assert_says(setup.download(&hub, Conversion::default()), "503");
    assert!(setup.finish().0 > 250_000);
}

/// A process that is killed leaves its file as it is at that moment. Windows lets nobody read a
/// locked file, so there the moments cannot be seen.
#[cfg(unix)]
#[test]
fn a_download_resumes_from_any_moment() {
    let (setup, mut moments) = (Setup::new("tiny-llama.gguf"), Vec::new());
    let mut progress = |_| {
        let path = setup.cache.entries().unwrap().remove(0).path;
        moments.push((path.clone(), fs::read(path).unwrap()));
    };
    let conversion = Conversion { progress: Some(&mut progress), ..Conversion::default() };
    setup.download(&setup.hub(|_| Reply::Properly), conversion).unwrap();
    let mut starts = Vec::new();
    for (path, bytes) in moments.iter().step_by(4) {
        setup.cache.remove(&setup.cache.entries().unwrap()[0]).unwrap();
        fs::write(path, bytes).unwrap();
        starts.push(setup.finish().0);
    }
    starts.dedup();
    assert!(starts.len() > 3, "{starts:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_download_that_fills_the_disk_at_any_write_is_finished_by_the_next() {
    use ganglion_faults::{ENOSPC, Effect, WRITES, strike, with_faults};

    let (setup, mut resumed) = (Setup::new("tiny-llama.gguf"), 0);
    fs::write(&setup.model, Gguf::llama(256, 8, 16).encode(32)).unwrap();
    let (hub, expected) = (setup.hub(|_| Reply::Properly), Converted::new(&setup.model, None));
    with_faults(setup.cache.folder(), |faults| {
        for nth in 0.. {
            let full = strike(WRITES, nth.., Effect::Fail(ENOSPC));
            let download = || setup.download(&hub, Conversion::default());
            let (outcome, struck) = faults.inject(full, download);
            if struck.is_empty() {
                break;
            }
            assert_says(outcome, "No space left");
            resumed += setup.cache.entries().unwrap().len();
            assert!(fs::read(download().unwrap().path().unwrap()).unwrap() == expected.bytes);
            setup.cache.remove(&setup.cache.entries().unwrap()[0]).unwrap();
            assert_eq!(files_in(setup.cache.folder()), [""; 0]);
        }
        assert!(resumed > 0, "none of it was kept");
    });
}

#[test]
fn a_file_that_changed_on_the_hub_is_begun_again() {
    let setup = Setup::new("tiny-llama.gguf");
    setup.stop_at(60, &setup.hub(|_| Reply::Properly));
    flip(&setup.model, 50_000);
    assert_eq!(setup.finish().0, 0);
}

#[test]
fn a_wrong_byte_in_any_file_makes_no_pack() {
    for (name, file, at) in [
        ("tiny-llama.gguf", "tiny-llama.gguf", 700_000),
        ("tiny-llama", "model.safetensors", 300_000),
        ("tiny-llama", "tokenizer.json", 5000),
        ("tiny-llama", "config.json", 10),
    ] {
        let setup = Setup::new(name);
        let hub = setup.hub(move |request| match request.path.ends_with(file) {
            true => Reply::Flip(at),
            false => Reply::Properly,
        });
        let words = format!("{file} is damaged: what arrived does not match the hub's hash");
        assert_says(setup.download(&hub, Conversion::default()), &words);
        assert_eq!(files_in(setup.cache.folder()), [""; 0]);
        setup.finish();
    }
}

#[test]
fn a_wrong_byte_from_before_a_stop_is_found_after_it() {
    let setup = Setup::new("tiny-llama.gguf");
    setup.stop_at(60, &setup.hub(|_| Reply::Flip(100_000)));
    let outcome = setup.download(&setup.hub(|_| Reply::Properly), Conversion::default());
    assert_says(outcome, "the hub's hash");
    assert_eq!(setup.finish().0, 0);
}

#[test]
fn a_header_that_was_wrong_only_when_it_was_parsed_is_found() {
    let setup = Setup::new("tiny-llama.gguf");
    let bytes = fs::read(&setup.model).unwrap();
    let key = b"rope.freq_base";
    let value = bytes.windows(key.len()).position(|it| it == key).unwrap() + key.len() + 4;
    let hub = setup.hub(move |request| match request.range {
        Some((_, last)) if last < 100_000 => Reply::Flip(value),
        _ => Reply::Properly,
    });
    assert_says(setup.download(&hub, Conversion::default()), "the hub's hash");
}

#[test]
fn a_mirror_may_give_hashes_with_its_files_or_not_at_all() {
    let setup = Setup::new("tiny-llama.gguf");
    let linked = setup.hub(|request| match request.range {
        None => Reply::WithoutHashes,
        Some(_) => Reply::Flip(700_000),
    });
    assert_says(setup.download(&linked, Conversion::default()), "the hub's hash");

    let bare = setup.hub(|_| Reply::WithoutHashes);
    setup.stop_at(60, &bare);
    let pack = setup.download(&bare, Conversion::default()).unwrap();
    assert!(pack.manifest() == Converted::new(&setup.model, None).pack.manifest());
}

#[test]
fn a_partial_file_that_was_spoiled_on_disk_makes_no_pack() {
    let setup = Setup::new("tiny-llama.gguf");
    let hub = setup.hub(|_| Reply::Properly);
    setup.stop_at(90, &hub);
    let path = setup.partial().0;
    let written = fs::read(&path).unwrap().iter().skip(4096).position(|&byte| byte != 0).unwrap();
    flip(&path, 4096 + written);
    assert_says(setup.download(&hub, Conversion::default()), "is damaged");
    assert_eq!(setup.finish().0, 0);
}

#[test]
fn another_conversion_spares_a_stopped_download_for_a_week() {
    let setup = Setup::new("tiny-llama.gguf");
    setup.stop_at(60, &setup.hub(|_| Reply::Properly));
    let path = setup.partial().0;
    for (days, other, stays) in [(6, "tiny-llama.gguf", true), (8, "tiny-granite.gguf", false)] {
        let then = SystemTime::now() - Duration::from_secs(days * 24 * 60 * 60);
        File::options().write(true).open(&path).unwrap().set_modified(then).unwrap();
        setup.cache.convert(&open(asset(other)).unwrap(), Conversion::default()).unwrap();
        assert_eq!(path.exists(), stays);
    }
}
