//! The same tokens three times, with more and more of their reads hidden behind compute.
//!
//! `cargo run --release --example trace_pipeline [MODEL]` writes `trace_pipeline.svg`, and the last
//! run's report as `trace_pipeline.html`.

use std::{error::Error, fs};

use bevy_ganglion::{Trace, prelude::*};

const PIPELINES: [(&str, &str); 3] = [
    ("Blocking reads", "blocking"),
    ("Matrix-level overlap", "matrix-overlap"),
    ("Cluster-level pipelining", "default"),
];

fn main() -> Result<(), Box<dyn Error>> {
    let model = std::env::args().nth(1);
    let model = model.as_deref().unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct");
    eprintln!("Loading {model}. A hub model is downloaded the first time.");

    let mut traces = Vec::new();
    for (title, policy) in PIPELINES {
        let builder = Engine::builder(model).memory(Bytes::mib(256)).trace(Bytes::mib(4));
        let engine = builder.no_drafts().policy(policy.parse()?).build()?;
        let request = Request::user("How does a sailing boat go upwind?").max_tokens(48);
        let usage = engine.generate(request.ignore_end(true))?.finish()?.usage;
        println!("{title:25} {:.1} tokens/s", usage.decode_tokens_per_second());
        traces.extend(engine.trace().map(|trace| (title, trace)));
    }

    let traces: Vec<_> = traces.iter().map(|(title, trace)| (*title, trace)).collect();
    fs::write("trace_pipeline.svg", Trace::compare(&traces, 32, 8..12))?;
    traces[2].1.write_html(fs::File::create("trace_pipeline.html")?)?;
    println!("Wrote trace_pipeline.svg and trace_pipeline.html");
    Ok(())
}
