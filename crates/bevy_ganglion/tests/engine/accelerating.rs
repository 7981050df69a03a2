//! An engine on real ONNX Runtime, whose library `ORT_DYLIB_PATH` names.

use std::{
    env,
    io::{self, Write},
    sync::mpsc,
};

use bevy_ganglion::{Dense, ErrorKind, prelude::*};

use crate::support::{CRAWL, Cache, Expected};

#[test]
fn a_budget_that_falls_in_mid_reply_keeps_room_for_the_library_and_warns_once() {
    if ["ORT_DYLIB_PATH", "ORT_DISABLE_TELEMETRY"].map(env::var_os).contains(&None) {
        assert!(env::var_os("CI").is_none(), "CI must have ONNX Runtime");
        // Past the harness, which hides what a passing test prints.
        _ = writeln!(io::stderr(), "skipped, for want of ORT_DYLIB_PATH or ORT_DISABLE_TELEMETRY");
        return;
    }
    let least_memory = |engine: &Engine| match engine.set_memory(Bytes(1)).unwrap_err().kind() {
        ErrorKind::BudgetTooSmall { least, .. } => least,
        other => panic!("{other:?}"),
    };
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let (sender, heard) = mpsc::channel();
    let engine = (cache.builder("tiny-granite.gguf").memory(Bytes::mib(1024)).speed_limit(CRAWL))
        .dense(Dense::Onnx)
        .configure(|config| config.dense.share = Some(1.0))
        .on_notice(move |notice| _ = sender.send(notice.to_owned()));
    let engine = engine.build().unwrap();
    let first = engine.notices().to_vec();
    assert!(first.iter().any(|notice| notice.contains("runs on ONNX Runtime")), "{first:?}");
    let mut reply = engine.generate(expected.request()).unwrap();
    reply.next().unwrap().unwrap();
    assert_eq!(engine.accelerated_share(), 1.0);

    let least = least_memory(&engine);
    let plain = least_memory(&cache.builder("tiny-granite.gguf").build().unwrap());
    assert!(least.0 >= plain.0 + Bytes::mib(20).0, "{least} against {plain}");
    engine.set_memory(least).unwrap();
    engine.set_speed_limit(None).unwrap();
    assert_eq!(reply.finish().unwrap().tokens, expected.greedy);
    assert!(engine.accelerated_share() < 1.0);
    let heard: Vec<_> = heard.try_iter().collect();
    assert!(matches!(&heard[..], [only] if only.contains("no room")), "{heard:?}");
    assert_eq!(engine.notices(), [first, heard].concat());
}
