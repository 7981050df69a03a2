//! Export in the Chrome trace event format, one event to a line.
//!
//! A span is a complete event (`X`), a counter is a `C`, and lanes are the format's threads, named
//! by metadata events (`M`). The format wants the spans of a thread to nest, which reads do not, so
//! reads are dealt out over as many lanes as it takes for none to overlap.

use std::fmt;
use std::io::{self, BufWriter, Write};

use crate::log::{Log, THREAD_LANES};
use crate::record::{Args, Kind, Record, Timestamp};

/// Thread 0 is the idle task to a viewer, so lanes count from 1.
const FIRST_THREAD_TID: usize = 1;
const FIRST_FLASH_TID: usize = FIRST_THREAD_TID + THREAD_LANES;

pub(crate) fn write(log: &Log, out: impl Write) -> io::Result<()> {
    let mut events = Events::open(out)?;
    let mut flash = FlashLanes::default();
    let mut latest = Timestamp::default();

    for &Record { name, start, ref kind } in log.records() {
        latest = latest.max(start);
        match *kind {
            Kind::Thread { lane, end, args } => {
                events.span(name, FIRST_THREAD_TID + usize::from(lane), start, end, args)?;
            }
            Kind::Flash { end, args } => {
                events.span(name, FIRST_FLASH_TID + flash.place(start, end), start, end, args)?;
            }
            Kind::Counter(value) => events.counter(name, start, value)?,
        }
    }

    for (lane, thread) in log.threads().enumerate() {
        let name = thread.name().map_or_else(|| format!("thread {lane}"), String::from);
        events.lane_name(FIRST_THREAD_TID + lane, &name)?;
    }
    for lane in 0..flash.busy_until.len() {
        events.lane_name(FIRST_FLASH_TID + lane, &format!("flash {lane}"))?;
    }

    let dropped = log.dropped();
    if dropped > 0 {
        events.mark(&format!("trace buffer full: {dropped} records dropped"), latest)?;
    }
    events.close(dropped)
}

#[derive(Default)]
struct FlashLanes {
    busy_until: Vec<Timestamp>,
}

impl FlashLanes {
    /// Picks the lane that fell idle last before `start`. Reads are recorded as they land, and for
    /// spans in order of their ends this rule needs the fewest lanes.
    fn place(&mut self, start: Timestamp, end: Timestamp) -> usize {
        let idle = self.busy_until.iter_mut().enumerate().filter(|(_, until)| **until <= start);
        if let Some((lane, until)) = idle.max_by_key(|(_, until)| **until) {
            *until = end;
            return lane;
        }
        self.busy_until.push(end);
        self.busy_until.len() - 1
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

    fn span(
        &mut self,
        name: &str,
        tid: usize,
        start: Timestamp,
        end: Timestamp,
        args: Args,
    ) -> io::Result<()> {
        self.begin('X', name)?;
        let (ts, dur) = (Micros(start.nanos), Micros(end.nanos.saturating_sub(start.nanos)));
        write!(self.out, r#","tid":{tid},"ts":{ts},"dur":{dur},"args":{{"#)?;
        for (index, (name, value)) in args.iter().enumerate() {
            if index > 0 {
                write!(self.out, ",")?;
            }
            self.string(name)?;
            write!(self.out, ":{value}")?;
        }
        write!(self.out, "}}}}")
    }

    fn counter(&mut self, name: &str, at: Timestamp, value: f64) -> io::Result<()> {
        self.begin('C', name)?;
        write!(self.out, r#","ts":{},"args":{{"value":{value}}}}}"#, Micros(at.nanos))
    }

    /// An instant event of global scope, which is drawn across every lane.
    fn mark(&mut self, name: &str, at: Timestamp) -> io::Result<()> {
        self.begin('i', name)?;
        write!(self.out, r#","ts":{},"s":"g"}}"#, Micros(at.nanos))
    }

    fn lane_name(&mut self, tid: usize, name: &str) -> io::Result<()> {
        self.begin('M', "thread_name")?;
        write!(self.out, r#","tid":{tid},"args":{{"name":"#)?;
        self.string(name)?;
        write!(self.out, "}}}}")
    }

    fn close(mut self, dropped: u64) -> io::Result<()> {
        writeln!(self.out, "\n],\"otherData\":{{\"dropped_records\":{dropped}}}}}")?;
        self.out.flush()
    }

    fn begin(&mut self, phase: char, name: &str) -> io::Result<()> {
        write!(self.out, ",\n{{\"ph\":\"{phase}\",\"pid\":1,\"name\":")?;
        self.string(name)
    }

    fn string(&mut self, text: &str) -> io::Result<()> {
        Ok(serde_json::to_writer(&mut self.out, text)?)
    }
}

/// Nanoseconds, written as the microseconds that the format counts in.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
