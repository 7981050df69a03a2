//! A host's own `tracing` subscriber sees the spans, with or without a recorder.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use ganglion_trace::{Recorder, queue_span, span, stall};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

#[derive(Default)]
struct Transcript(Mutex<String>);

impl Subscriber for Transcript {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == "ganglion"
    }

    fn new_span(&self, span: &Attributes) -> Id {
        let mut text = self.0.lock().unwrap();
        text.push_str(span.metadata().name());
        span.record(&mut |field: &Field, value: &dyn Debug| {
            write!(text, " {field}={value:?}").unwrap();
        });
        Id::from_u64(1)
    }

    fn enter(&self, _: &Id) {
        self.0.lock().unwrap().push('(');
    }

    fn exit(&self, _: &Id) {
        self.0.lock().unwrap().push(')');
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event) {}
}

#[test]
fn spans_reach_a_subscriber_with_their_names_and_fields() {
    for recorder in [&Recorder::off(), &Recorder::new(1 << 18)] {
        let transcript = Arc::new(Transcript::default());
        tracing::subscriber::with_default(transcript.clone(), || {
            let (layer, rows) = (3, 2);
            let _queue = queue_span!(recorder, "dense", "dense compute");
            drop(span!(recorder, "attend", layer = rows, rows = layer));
            drop(stall!(recorder, "free slot", layer = layer));
        });
        assert_eq!(
            *transcript.0.lock().unwrap(),
            r#"dense compute queue="dense"(attend layer=2 rows=3()stall cause="free slot" layer=3())"#
        );
    }
}
