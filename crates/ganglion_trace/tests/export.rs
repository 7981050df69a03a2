//! What is recorded comes out as JSON that a trace viewer can draw.

use std::time::Duration;
use std::{io, thread};

use ganglion_trace::{Recorder, Timestamp};
use serde_json::{Value, json};

struct Trace(Value);

impl Trace {
    fn of(recorder: &Recorder) -> Self {
        let mut text = Vec::new();
        recorder.write_chrome(&mut text).unwrap();
        Self(serde_json::from_slice(&text).unwrap())
    }

    fn events(&self, phase: &str) -> Vec<&Value> {
        let events = self.0["traceEvents"].as_array().unwrap();
        events.iter().filter(|event| event["ph"] == phase).collect()
    }

    fn lane_of(&self, span: &Value) -> &str {
        let mut names = self.events("M").into_iter().filter(|event| event["name"] == "thread_name");
        names.find(|name| name["tid"] == span["tid"]).unwrap()["args"]["name"].as_str().unwrap()
    }
}

/// A span's start and end, in nanoseconds.
fn bounds(span: &Value) -> (u128, u128) {
    let nanos = |key| (span[key].as_f64().unwrap() * 1e3).round() as u128;
    (nanos("ts"), nanos("ts") + nanos("dur"))
}

fn ticks<const N: usize>(recorder: &Recorder) -> [Timestamp; N] {
    std::array::from_fn(|_| {
        thread::sleep(Duration::from_micros(10));
        recorder.now()
    })
}

#[test]
fn a_recorder_that_is_off_exports_an_empty_trace() {
    let recorder = Recorder::off();
    drop(recorder.span("work", []));
    recorder.flash_span("read", recorder.now(), recorder.now(), []);
    recorder.counter("hits", 1.0);
    let trace = Trace::of(&recorder);
    assert!(trace.events("X").is_empty() && trace.events("C").is_empty());
    assert_eq!(recorder.dropped(), 0);
}

#[test]
fn spans_nest_and_keep_their_arguments() {
    let recorder = Recorder::new(1 << 16);
    {
        let _outer = recorder.span("layer", []);
        let _inner = recorder.span("cluster", [("layer", 3), ("cluster", 0), ("rows", 512)]);
    }
    let trace = Trace::of(&recorder);
    let [inner, outer] = trace.events("X")[..] else { panic!("expected two spans") };
    assert_eq!((&outer["name"], &outer["args"]), (&json!("layer"), &json!({})));
    assert_eq!(inner["args"], json!({"layer": 3, "cluster": 0, "rows": 512}));
    assert_eq!(inner["tid"], outer["tid"]);
    assert!(bounds(outer).0 <= bounds(inner).0 && bounds(inner).1 <= bounds(outer).1);
}

#[test]
fn each_thread_has_a_lane_with_its_name_and_loses_nothing() {
    let names = ["worker 0", "worker 1", "a \"quoted\" \\ name\n\u{1} é"];
    let recorder = Recorder::new(1 << 20);
    thread::scope(|scope| {
        for name in names {
            let recorder = recorder.clone();
            let work = move || (0..500).for_each(|_| drop(recorder.span(name, [(name, 1)])));
            thread::Builder::new().name(name.into()).spawn_scoped(scope, work).unwrap();
        }
    });
    let trace = Trace::of(&recorder);
    for name in names {
        let spans: Vec<_> = trace.events("X").into_iter().filter(|it| it["name"] == name).collect();
        assert_eq!(spans.len(), 500);
        assert!(spans.iter().all(|span| span["tid"] == spans[0]["tid"] && span["args"][name] == 1));
        assert_eq!(trace.lane_of(spans[0]), name);
    }
}

#[test]
fn overlapping_reads_take_as_few_lanes_as_keep_them_apart() {
    let recorder = Recorder::new(1 << 16);
    let at: [_; 8] = ticks(&recorder);
    let reads = [(0, 2), (1, 4), (5, 6), (3, 7)];
    for (start, end) in reads {
        recorder.flash_span("read", at[start], at[end], []);
    }
    let trace = Trace::of(&recorder);
    let spans = trace.events("X");
    let lanes: Vec<_> = spans.iter().map(|span| trace.lane_of(span)).collect();
    assert_eq!(lanes, ["flash 0", "flash 1", "flash 1", "flash 0"]);
    let nanos = |tick: usize| at[tick].since_start().as_nanos();
    for (span, (start, end)) in spans.into_iter().zip(reads) {
        assert_eq!(bounds(span), (nanos(start), nanos(end)));
    }
}

#[test]
fn counters_keep_the_values_that_json_can_hold() {
    let recorder = Recorder::new(1 << 16);
    for value in [0.25, f64::NAN, f64::INFINITY, -3e9] {
        recorder.counter("level", value);
    }
    let trace = Trace::of(&recorder);
    let values: Vec<_> = trace.events("C").iter().map(|it| it["args"]["value"].as_f64()).collect();
    assert_eq!(values, [Some(0.25), Some(-3e9)]);
}

#[test]
fn a_full_recorder_keeps_the_first_records_and_says_how_many_it_dropped() {
    for (capacity, kept) in [(0, 0..1), (1 << 20, 8500..9500), (usize::MAX, 0..1)] {
        let recorder = Recorder::new(capacity);
        (0..10_000).for_each(|index| drop(recorder.span("work", [("index", index)])));
        let trace = Trace::of(&recorder);
        let spans = trace.events("X");
        assert!(kept.contains(&spans.len()), "{} in {capacity} bytes", spans.len());
        assert!(spans.iter().enumerate().all(|(index, span)| span["args"]["index"] == index));

        let dropped = 10_000 - spans.len();
        assert_eq!(trace.0["otherData"]["dropped_records"], dropped);
        assert!(trace.events("i")[0]["name"].as_str().unwrap().contains(&dropped.to_string()));
    }
}

#[test]
fn a_failed_write_is_reported() {
    let error = Recorder::new(1 << 16).write_chrome(&mut [0; 10][..]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::WriteZero);
}
