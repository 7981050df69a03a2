//! A hub that says no, or not yet.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use ganglion_model::{Conversion, Error};
use tempfile::TempDir;

use super::{MODEL, assert_downloads, source, wants_weights};
use crate::{
    fixtures::*,
    mock_hub::{MockHub, Reply},
};

#[test]
fn a_rate_limit_is_announced_and_waited_out() {
    for headers in ["Retry-After: 1\r\n", "RateLimit: \"resolvers\";r=0;t=1\r\n"] {
        let limited_at = Mutex::new(None);
        let hub = MockHub::start(asset(MODEL), move |request, _| {
            let since = || *limited_at.lock().unwrap().get_or_insert_with(Instant::now);
            match wants_weights(request) && since().elapsed() < Duration::from_secs(1) {
                true => Reply::Refusal(429, headers, ""),
                false => Reply::Properly,
            }
        });
        let (mut settings, lines) = (hub.settings(), Arc::new(Mutex::new(Vec::new())));
        let heard = lines.clone();
        settings.on_wait = Some(Arc::new(move |line| heard.lock().unwrap().push(line.to_owned())));
        assert_downloads(settings);
        let expected = "owner/tiny/model.safetensors: the hub answered 429 Too Many Requests. \
                        Waiting 1 s, as it asks";
        assert_eq!(*lines.lock().unwrap(), [expected]);
    }
}

#[test]
fn a_wait_for_the_list_of_files_or_for_weights_can_be_cancelled() {
    for is_for_weights in [false, true] {
        let hub = MockHub::start(asset(MODEL), move |request, _| {
            match !is_for_weights || wants_weights(request) {
                true => Reply::Refusal(429, "Retry-After: 3000\r\n", ""),
                false => Reply::Properly,
            }
        });
        let (mut settings, cancel) = (hub.settings(), Arc::new(AtomicBool::new(false)));
        let raised = cancel.clone();
        settings.on_wait = Some(Arc::new(move |_| raised.store(true, Ordering::Relaxed)));
        settings.cancel = (!is_for_weights).then(|| cancel.clone());
        let conversion = Conversion { cancel: Some(&cancel), ..Conversion::default() };
        let out = TempDir::new().unwrap();
        let outcome = source(settings).convert(out.path().join("model.pack"), conversion);
        assert!(matches!(outcome, Err(Error::Cancelled)), "{outcome:?}");
    }
}

#[test]
fn a_wait_of_a_day_is_left_to_the_user() {
    let hub =
        MockHub::start(asset(MODEL), |_, _| Reply::Refusal(429, "Retry-After: 86400\r\n", ""));
    assert_says(source(hub.settings()).manifest(None), "Try again in 86400 s");
    assert_eq!(hub.requests().len(), 1);
}

#[test]
fn a_gated_repository_s_own_message_is_shown_as_plain_text() {
    for (headers, body) in [
        ("X-Error-Code: GatedRepo\r\nX-Error-Message: Awaiting a review.\u{9b}2J\r\n", ""),
        ("X-Error-Code: GatedRepo\r\n", r#"{"error": "Awaiting a review.\n\u001b]0;title\u0007"}"#),
    ] {
        let hub = MockHub::start(asset(MODEL), move |request, _| match request.range {
            Some(_) => Reply::Refusal(403, headers, body),
            None => Reply::Properly,
        });
        let message = source(hub.settings()).manifest(None).unwrap_err().to_string();
        assert!(message.contains("Awaiting a review.") && message.contains("Ask for access"));
        assert!(!message.contains(char::is_control), "{message:?}");
    }
}
