//! Downloads, from a hub on the loopback interface.

mod proxies;
mod refusals;
mod revisions;

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use ganglion_model::{Cache, Conversion, HubSettings, Source};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    fixtures::*,
    mock_hub::{COMMIT, ID, MockHub, Reply, Request},
    writers::Safetensors,
};

const MODEL: &str = "tiny-granite";

fn source(settings: HubSettings) -> Source {
    Source::open_with(ID, settings).unwrap()
}

#[track_caller]
fn assert_downloads(settings: HubSettings) {
    assert!(
        Converted::of(&source(settings), None).bytes == Converted::new(asset(MODEL), None).bytes
    );
}

/// Whether the request reaches past the header of the file of weights.
fn wants_weights(request: &Request) -> bool {
    request.path.ends_with(".safetensors") && request.range.is_none_or(|(_, last)| last > 20_000)
}

#[test]
fn a_download_makes_the_same_pack_as_a_folder() {
    let folder = copy_of(MODEL);
    Safetensors::shard(folder.path());
    assert_downloads(MockHub::start(folder.path(), |_, _| Reply::Properly).settings());
    assert_downloads(MockHub::start(folder.path(), |_, _| Reply::IgnoreRange).settings());
}

#[test]
fn the_manifest_the_text_files_and_a_refusal_fetch_no_weights() {
    let hub = MockHub::start(asset(MODEL), |_, _| Reply::Properly);
    assert_eq!(source(hub.settings()).manifest(None).unwrap().architecture.vocab, 323);
    assert!(source(hub.settings()).text_files().unwrap().contains_key("tokenizer.json"));
    assert!(!hub.requests().iter().any(wants_weights));

    let pickled = copy_of(MODEL);
    let file = |name| pickled.path().join(name);
    fs::rename(file("model.safetensors"), file("pytorch_model.bin")).unwrap();
    let quantized = |by| configured(MODEL, json!({"quantization_config": {"quant_method": by}}));
    for (folder, words) in [
        (quantized("awq"), "awq are not supported. Use the model's original weights"),
        (quantized("gptq"), "gptq"),
        (configured(MODEL, json!({"model_type": "mamba"})), "Choose a model of one of these"),
        (pickled, "pytorch_model.bin is not supported. Use the model's original weights"),
    ] {
        let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
        assert_says(source(hub.settings()).manifest(None), words);
        assert!(hub.requests()[1..].iter().all(|request| request.path.ends_with("config.json")));
    }
}

#[test]
fn broken_connections_resume_where_they_stopped() {
    let hub = MockHub::start(asset(MODEL), |_, number| match number % 3 {
        0 => Reply::Status(503),
        _ => Reply::Cut(50_000),
    });
    assert_downloads(hub.settings());
    let requests = hub.requests().into_iter().filter(wants_weights);
    let mut starts: Vec<_> = requests.map(|request| request.range.unwrap().0).collect();
    starts.dedup();
    assert!(
        starts.len() > 10 && starts.windows(2).all(|pair| pair[1] == pair[0] + 50_000),
        "{starts:?}"
    );
}

#[test]
fn no_request_asks_for_more_than_the_limit_unless_ranges_are_ignored() {
    const LIMIT: usize = 30_000;
    let download = |behave: fn(&Request, usize) -> Reply| {
        let hub = MockHub::start(asset(MODEL), behave);
        let mut settings = hub.settings();
        settings.max_range_bytes = LIMIT as u64;
        assert_downloads(settings);
        hub.requests().into_iter().filter(wants_weights).count()
    };
    let strict = download(|request, _| match request.range {
        Some((first, last)) if last - first >= LIMIT => Reply::Status(400),
        _ => Reply::Properly,
    });
    let len = fs::metadata(asset(MODEL).join("model.safetensors")).unwrap().len() as usize;
    assert_eq!(strict, len.div_ceil(LIMIT));
    // Each answer of such a server starts at the file's first byte.
    assert_eq!(download(|_, _| Reply::IgnoreRange), 1);
}

#[test]
fn a_silent_connection_is_given_up_for_another() {
    let stalled = AtomicBool::new(false);
    let hub = MockHub::start(asset(MODEL), move |request, _| {
        let stall = wants_weights(request) && !stalled.swap(true, Ordering::Relaxed);
        if stall { Reply::Stall(1000) } else { Reply::Properly }
    });
    let mut settings = hub.settings();
    settings.timeout = Duration::from_millis(300);
    assert_downloads(settings);
}

#[test]
fn a_hub_that_keeps_failing_is_given_up_and_leaves_nothing() {
    let fail = |request: &Request, _| {
        if wants_weights(request) { Reply::Status(500) } else { Reply::Properly }
    };
    let (hub, parent) = (MockHub::start(asset(MODEL), fail), TempDir::new().unwrap());
    let outcome = Cache::new(parent.path().join("cache"))
        .convert(&source(hub.settings()), Conversion::default());
    assert_says(outcome, "cannot download owner/tiny/model.safetensors: the hub answered 500");
    assert_eq!(hub.requests().iter().filter(|request| wants_weights(request)).count(), 6);
    assert_eq!(files_in(parent.path()), [""; 0]);
}

#[test]
fn an_unknown_model_is_refused_without_retries() {
    let hub = MockHub::start(asset(MODEL), |_, _| Reply::Status(401));
    assert_says(source(hub.settings()).manifest(None), "HF_TOKEN");
    assert_eq!(hub.requests().len(), 1);
}

#[test]
fn the_token_follows_a_redirect_on_the_hub_and_not_off_it() {
    let storage = MockHub::start(asset(MODEL), |_, _| Reply::Properly);
    let elsewhere = storage.url.clone();
    let hub = MockHub::start(asset(MODEL), move |Request { path, .. }, _| match () {
        () if path.ends_with(".safetensors") => Reply::Redirect(format!("{elsewhere}{path}")),
        () if path.starts_with("/owner") => Reply::Redirect(format!("/moved{path}")),
        () => Reply::Properly,
    });
    let mut settings = hub.settings();
    settings.token = Some("made-up".to_owned());
    assert!(!format!("{settings:?}").contains("made-up"));
    assert_downloads(settings);
    assert!(
        hub.requests()
            .iter()
            .all(|request| request.authorization.as_deref() == Some("Bearer made-up"))
    );
    assert!(storage.requests().iter().any(wants_weights));
    assert!(storage.requests().iter().all(|request| request.authorization.is_none()));
}

#[test]
fn a_converted_model_is_found_without_a_request() {
    let (hub, folder) =
        (MockHub::start(asset(MODEL), |_, _| Reply::Properly), TempDir::new().unwrap());
    let cache = Cache::new(folder.path());
    cache.convert(&source(hub.settings()), Conversion::default()).unwrap();
    let requests = hub.requests().len();
    assert!(cache.find(&source(hub.settings()), None).unwrap().is_some());
    cache.convert(&source(hub.settings()), Conversion::default()).unwrap();
    assert_eq!(hub.requests().len(), requests);
}

#[test]
fn a_snapshot_on_disk_is_used_and_only_its_gaps_are_downloaded() {
    let saved = TempDir::new().unwrap();
    let repository = saved.path().join("models--owner--tiny");
    let snapshot = repository.join("snapshots").join(COMMIT);
    let settings = |hub: &MockHub, offline| {
        let mut settings = hub.settings();
        (settings.cache, settings.offline) = (Some(saved.path().to_owned()), offline);
        settings
    };
    let down = MockHub::start(asset(MODEL), |_, _| Reply::Status(503));
    assert_says(source(settings(&down, true)).manifest(None), "HF_HUB_OFFLINE");

    copy_into(MODEL, &snapshot);
    fs::create_dir(repository.join("refs")).unwrap();
    fs::write(repository.join("refs/main"), COMMIT).unwrap();
    assert_downloads(settings(&down, true));
    assert_eq!(down.requests().len(), 0);
    assert_downloads(settings(&down, false));
    assert_eq!(down.requests().len(), 1);

    fs::remove_file(snapshot.join("tokenizer_config.json")).unwrap();
    let up = MockHub::start(asset(MODEL), |_, _| Reply::Properly);
    assert_downloads(settings(&up, false));
    assert!(
        up.requests()[1..].iter().all(|request| request.path.ends_with("tokenizer_config.json"))
    );
}

#[test]
fn a_download_without_a_template_gains_the_one_in_chat_template_json_or_stops_asking() {
    for template in [r#"{"chat_template": "Hi"}"#, "{}"] {
        let (folder, packs) = (copy_of(MODEL), TempDir::new().unwrap());
        fs::write(folder.path().join("tokenizer_config.json"), "{}").unwrap();
        let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
        let cache = Cache::new(packs.path());
        cache.convert(&source(hub.settings()), Conversion::default()).unwrap();
        if template != "{}" {
            fs::write(folder.path().join("chat_template.json"), template).unwrap();
        }
        let before = hub.requests().len();
        let find = || cache.find(&source(hub.settings()), None).unwrap().unwrap();
        assert_eq!(find().text_files().unwrap()["chat_template.json"], template.as_bytes());
        let requests = hub.requests();
        assert!(!requests[before..].iter().any(wants_weights));
        find().verify().unwrap();
        assert_eq!(hub.requests().len(), requests.len());
    }
}
