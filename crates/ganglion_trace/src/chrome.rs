//! Export in the Chrome trace event format, one event to a line.
//!
//! A span is a complete event (`X`), a counter is a `C`, a token is an instant (`i`), and an arrow
//! is a pair of flow events (`s`, `f`). Lanes are the format's threads, named by metadata (`M`).

use std::fmt;
use std::io::{self, BufWriter, Write};

use serde_json::{Map, Value, json};

use crate::log::Log;
use crate::record::{Event, Record};
use crate::sites::Kind;
use crate::summary::Phase;

// A viewer sorts lanes by these. It takes thread 1 of process 1 for the main one.
const STEP_TID: usize = 1;
const TOKEN_TID: usize = 2;
const FIRST_THREAD_TID: usize = 100;
const FIRST_QUEUE_TID: usize = 1000;
const FIRST_FLASH_TID: usize = 2000;

pub(crate) fn write(log: &Log, out: impl Write) -> io::Result<()> {
    let mut events = Events::open(out)?;
    for (id, event) in log.events().enumerate() {
        if event.site.kind == Kind::Counter {
            events.counter(event)?;
        } else {
            events.span(event)?;
        }
        if let Some(read) = log.read(event.record.follows) {
            events.arrow(id, read, event)?;
        }
    }
    for (token, text) in log.tokens() {
        let latency = token.latency as f64 / 1e6;
        let args = json!({ "text": text, "sequence": token.sequence, "latency_ms": latency });
        events.begin('i', "token", "token", TOKEN_TID, token.at)?;
        write!(events.out, r#","s":"t","args":{args}}}"#)?;
    }
    for (at, loss) in log.losses() {
        events.begin('i', "dropped", &loss, STEP_TID, at)?;
        write!(events.out, r#","s":"g"}}"#)?;
    }

    events.lane_name(STEP_TID, "steps")?;
    events.lane_name(TOKEN_TID, "tokens")?;
    for (lane, name) in log.threads.names().enumerate() {
        events.lane_name(FIRST_THREAD_TID + lane, &name)?;
    }
    for (lane, queue) in log.queues.owners().enumerate() {
        events.lane_name(FIRST_QUEUE_TID + lane, &format!("queue: {queue}"))?;
    }
    for (lane, _) in log.flash.owners().enumerate() {
        events.lane_name(FIRST_FLASH_TID + lane, &format!("flash {lane}"))?;
    }
    events.close(&other_data(log))
}

/// The run's totals, which include dropped spans.
fn other_data(log: &Log) -> Value {
    let by_phase = |of: &dyn Fn(Phase) -> Value| json!({ "prefill": of(Phase::Prefill), "decode": of(Phase::Decode) });
    let stalls = by_phase(&|phase| {
        let causes = log.sites.stalls(phase).into_iter();
        causes
            .map(|(cause, it)| (cause, json!({ "times": it.times, "ms": it.nanos as f64 / 1e6 })))
            .collect()
    });
    let uses = by_phase(&|phase| {
        let [hits, prefetched, misses] = log.cluster_uses(phase);
        json!({ "hits": hits, "prefetched": prefetched, "misses": misses })
    });
    let summary = log.summary();
    let run: Map<_, _> =
        summary.notes.iter().map(|(key, it)| (key.to_string(), json!(it))).collect();
    json!({
        "version": 1,
        "run": run,
        "stalls": stalls,
        "cluster_uses": uses,
        "dropped_records": log.dropped(),
        "dropped_tokens": summary.dropped_tokens,
    })
}

/// An event's category and thread.
fn place(Event { site, record }: Event) -> (&'static str, usize) {
    let lane = usize::from(record.lane);
    match site.kind {
        Kind::Work => ("work", FIRST_THREAD_TID + lane),
        Kind::Stall => ("stall", FIRST_THREAD_TID + lane),
        Kind::Queue(_) => ("queue", FIRST_QUEUE_TID + lane),
        Kind::Flash => ("flash", FIRST_FLASH_TID + lane),
        Kind::Step(_) => ("step", STEP_TID),
        Kind::Counter => ("counter", STEP_TID),
    }
}

/// The `traceEvents` array while it is being written.
struct Events<W: Write> {
    out: BufWriter<W>,
}

impl<W: Write> Events<W> {
    fn open(out: W) -> io::Result<Self> {
        let mut out = BufWriter::new(out);
        writeln!(out, r#"{{"traceEvents":["#)?;
        write!(out, r#"{{"ph":"M","pid":1,"name":"process_name","args":{{"name":"Ganglion"}}}}"#)?;
        Ok(Self { out })
    }

    fn span(&mut self, event: Event) -> io::Result<()> {
        let (Record { start, end, .. }, (category, tid)) = (event.record, place(event));
        self.begin('X', category, event.site.name, tid, start)?;
        write!(self.out, r#","dur":{},"args":{{"#, Micros(end - start))?;
        for (index, (key, value)) in event.args().enumerate() {
            write!(self.out, "{}{}:{value}", if index > 0 { "," } else { "" }, json!(key))?;
        }
        write!(self.out, "}}}}")
    }

    fn counter(&mut self, event: Event) -> io::Result<()> {
        let (category, tid) = place(event);
        self.begin('C', category, event.site.name, tid, event.record.start)?;
        write!(self.out, r#","args":{{"value":{}}}}}"#, event.record.counter_value())
    }

    /// Each end binds to the span that encloses it, so the tail is just inside the read. An arrow
    /// cannot point back in time.
    fn arrow(&mut self, id: usize, read: Event, work: Event) -> io::Result<()> {
        let tail = read.record.end.saturating_sub(10).max(read.record.start);
        let head = work.record.start.max(tail);
        if head >= work.record.end || tail == read.record.end {
            return Ok(());
        }
        self.begin('s', "flow", "needed by", place(read).1, tail)?;
        write!(self.out, r#","id":{id}}}"#)?;
        self.begin('f', "flow", "needed by", place(work).1, head)?;
        write!(self.out, r#","id":{id},"bp":"e"}}"#)
    }

    fn lane_name(&mut self, tid: usize, name: &str) -> io::Result<()> {
        self.begin('M', "__metadata", "thread_name", tid, 0)?;
        write!(self.out, r#","args":{}}}"#, json!({ "name": name }))
    }

    fn close(mut self, other_data: &Value) -> io::Result<()> {
        writeln!(self.out, "\n],\"otherData\":{other_data}}}")?;
        self.out.flush()
    }

    fn begin(&mut self, phase: char, cat: &str, name: &str, tid: usize, at: u64) -> io::Result<()> {
        write!(self.out, ",\n{{\"ph\":\"{phase}\",\"cat\":\"{cat}\",\"name\":")?;
        serde_json::to_writer(&mut self.out, name)?;
        write!(self.out, r#","pid":1,"tid":{tid},"ts":{}"#, Micros(at))
    }
}

/// Nanoseconds, written as the microseconds that the format counts in.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
