//! What is recorded comes out as JSON that a trace viewer can draw.

use std::time::Duration;
use std::{io, thread};

use ganglion_trace::{ClusterUse, Phase, ReadId, Recorder, Timestamp, queue_span, span, stall};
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
fn a_read_takes_the_first_lane_that_is_idle() {
    let recorder = Recorder::new(1 << 16);
    let at: [_; 8] = ticks(&recorder);
    let reads = [(0, 2), (1, 4), (5, 6), (3, 7)];
    for (start, end) in reads {
        recorder.flash_span("read", at[start], at[end], []);
    }
    let trace = Trace::of(&recorder);
    let spans = trace.events("X");
    let lanes: Vec<_> = spans.iter().map(|span| trace.lane_of(span)).collect();
    assert_eq!(lanes, ["flash 0", "flash 1", "flash 0", "flash 2"]);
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
    for (capacity, kept) in [(0, 0..1), (1 << 19, 6000..9000), (usize::MAX, 0..1)] {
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

#[test]
fn each_queue_has_a_lane_whichever_thread_serves_it() {
    let recorder = Recorder::new(1 << 18);
    let dense = queue_span!(recorder, "dense", "a", layer = 1);
    thread::scope(|scope| drop(scope.spawn(|| drop(queue_span!(recorder, "sparse", "b")))));
    drop((dense, queue_span!(recorder, "sparse", "c")));
    let trace = Trace::of(&recorder);
    let mut spans = trace.events("X");
    spans.sort_by_key(|span| span["name"].as_str());
    let lanes: Vec<_> = spans.iter().map(|span| trace.lane_of(span)).collect();
    assert_eq!(lanes, ["queue: dense", "queue: sparse", "queue: sparse"]);
    assert_eq!(spans[1]["tid"], spans[2]["tid"]);
}

#[test]
fn an_arrow_starts_inside_its_read_and_ends_inside_each_span_that_follows_it() {
    let recorder = Recorder::new(1 << 18);
    let [start, end] = ticks(&recorder);
    let read = recorder.flash_span("read", start, end, []);
    for read in [read, ReadId::NONE, read] {
        let _span = span!(recorder, "cluster").follows(read);
        ticks::<1>(&recorder);
    }
    let trace = Trace::of(&recorder);
    let holder = |end: &Value| {
        let at = (end["ts"].as_f64().unwrap() * 1e3).round() as u128;
        let holds =
            |it: &Value| it["tid"] == end["tid"] && (bounds(it).0..bounds(it).1).contains(&at);
        trace.events("X").into_iter().position(holds).unwrap()
    };
    let arrows = trace.events("s").into_iter().zip(trace.events("f"));
    let arrows = arrows.inspect(|(s, f)| assert!(s["id"] == f["id"] && f["bp"] == "e"));
    assert_eq!(arrows.map(|(s, f)| (holder(s), holder(f))).collect::<Vec<_>>(), [(0, 1), (0, 3)]);
    assert_ne!(trace.events("s")[0]["id"], trace.events("s")[1]["id"]);
}

/// A prefill of `prefill` spans, then 1,000 decode steps of 100 spans and a stall.
fn overflowing(prefill: usize) -> Trace {
    let recorder = Recorder::new(1 << 20);
    recorder.set_grid(2, 4);
    recorder.step(Phase::Prefill, 9);
    (0..prefill).for_each(|_| drop(span!(recorder, "prompt")));
    recorder.cluster_use(0, 0, ClusterUse::Miss);
    for step in 0..1000 {
        recorder.step(Phase::Decode, 1);
        (0..100).for_each(|_| drop(span!(recorder, "work", step = step)));
        drop(stall!(recorder, ["even", "odd"][step % 2]));
        recorder.cluster_use(1, 3, ClusterUse::Hit);
        recorder.cluster_use(2, 0, ClusterUse::Hit);
        recorder.token(5, &format!(" {step}"), Duration::from_millis(7));
    }
    Trace::of(&recorder)
}

#[test]
fn totals_and_tokens_outlast_the_spans() {
    let trace = overflowing(10);
    let totals = &trace.0["otherData"];
    assert!(totals["dropped_records"].as_u64().unwrap() > 50_000);
    assert_eq!(totals["stalls"]["decode"]["odd"]["times"], 500);
    assert_eq!(
        totals["cluster_uses"]["decode"],
        json!({"hits": 1000, "prefetched": 0, "misses": 0})
    );
    assert_eq!(totals["cluster_uses"]["prefill"]["misses"], 1);
    let tokens: Vec<_> = trace.events("i").into_iter().filter(|it| it["name"] == "token").collect();
    assert_eq!(tokens[999]["args"], json!({"text": " 999", "sequence": 5, "latency_ms": 7.0}));
}

#[test]
fn every_step_that_is_kept_is_whole_and_no_prompt_crowds_out_decoding() {
    for (prefill, is_whole) in [(5000, true), (50_000, false)] {
        let trace = overflowing(prefill);
        let spans = trace.events("X");
        let named = |name: &'static str| spans.iter().filter(move |span| span["name"] == name);
        assert_eq!(named("prefill").count(), usize::from(is_whole));
        assert_eq!(named("prompt").count() == prefill, is_whole);
        let says_so = |it: &&Value| it["name"].as_str().unwrap().contains("prefill is dropped");
        assert_eq!(trace.events("i").iter().any(says_so), !is_whole);

        let (steps, work) = (named("decode").count(), named("work").count());
        assert!(steps > 20 && (steps * 100..=steps * 100 + 100).contains(&work), "{steps}, {work}");
    }
}

#[test]
fn a_description_keeps_the_last_value_of_each_key() {
    let recorder = Recorder::new(1 << 20);
    recorder.describe("model", "first");
    recorder.describe("threads", 2);
    recorder.describe("model", "é".repeat(500));
    let expected = json!({"model": "é".repeat(200) + "…", "threads": "2"});
    assert_eq!(Trace::of(&recorder).0["otherData"]["run"], expected);
}
