//! The report: one page of figures, with no scripts and nothing to fetch.

mod timelines;

use std::fmt::{self, Display, Formatter};
use std::io::{self, BufWriter, Write};

use crate::Recorder;
use crate::figure::latencies::Latencies;
use crate::figure::text::{Escaped, Percent, Time};
use crate::figure::{heat_map, stalls, svg};
use crate::log::Log;
use crate::summary::{Phase, Reads};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>Ganglion trace</title>"#;

/// The report shows the text of at most this many replies.
const MAX_REPLIES: usize = 16;

impl Recorder {
    /// Streams a report on everything recorded so far: one HTML page of SVG figures, which has no
    /// scripts and fetches nothing.
    ///
    /// The output is buffered here, so `out` can be a bare file.
    pub fn write_html(&self, out: impl io::Write) -> io::Result<()> {
        write(&self.log(), out)
    }
}

fn write(log: &Log, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    write!(out, "{}", fmt::from_fn(|f| page(f, log)))?;
    out.flush()
}

fn page(f: &mut Formatter, log: &Log) -> fmt::Result {
    writeln!(f, "{HEAD}\n<style>\n{}{}</style>", svg::STYLE, include_str!("page.css"))?;
    writeln!(f, "<h1>Ganglion trace</h1>")?;
    let notes = log.summary().notes.clone();
    let latencies = Latencies::of(log);
    facts(f, "run", notes)?;
    facts(f, "totals", totals(log, latencies.as_ref()))?;
    losses(f, log)?;
    timelines::write(f, log)?;

    let has_stalls =
        [Phase::Prefill, Phase::Decode].iter().any(|&it| !log.sites.stalls(it).is_empty());
    section(f, "stalls", "Stalls", |f| {
        if !has_stalls {
            return writeln!(f, "<p>The engine never waited.</p>");
        }
        let caption = "Time in which the engine waited, by cause, over the whole run.";
        figure(f, caption, |f| stalls::draw(f, log))
    })?;
    section(f, "cache", "Cache", |f| {
        let is_used = |&phase: &Phase| log.cluster_uses(phase) != [0; 3];
        let phase = [Phase::Decode, Phase::Prefill].into_iter().find(is_used);
        let Some((grid, phase)) = log.grid().zip(phase) else {
            return writeln!(f, "<p>No cache lookups were recorded.</p>");
        };
        let caption = format!(
            "How often each cluster was needed in {}, over the whole run. A prefetched cluster \
             counts as read.",
            phase.name()
        );
        figure(f, caption, |f| heat_map::draw(f, grid, phase))
    })?;
    section(f, "latencies", "Token latencies", |f| match &latencies {
        Some(latencies) => {
            let count = latencies.count;
            let caption =
                format!("Time since the previous token, for each decoded token ({count} total).");
            figure(f, caption, |f| latencies.draw(f, log))
        }
        None => writeln!(f, "<p>No token was decoded.</p>"),
    })?;
    section(f, "text", "Text", |f| replies(f, log))
}

fn totals(log: &Log, latencies: Option<&Latencies>) -> Vec<(&'static str, String)> {
    let [prefill, decode] = [Phase::Prefill, Phase::Decode].map(|phase| log.steps(phase));
    let first = log.tokens().next().map(|it| it.0).filter(|it| it.phase == Phase::Prefill);
    let stalled = log.sites.stalls(Phase::Decode).iter().map(|(_, it)| it.nanos).sum();
    let uses = log.cluster_uses(Phase::Decode);
    let summary = log.summary();
    let tokens = summary.tokens.len() as u64 + summary.dropped_tokens;
    let or_dash = |nanos: Option<u64>| nanos.map_or_else(|| "–".into(), |it| Time(it).to_string());
    let Reads { bytes, prefetches, wasted } = summary.reads;
    vec![
        ("tokens prefilled", prefill.rows.to_string()),
        ("tokens generated", tokens.to_string()),
        ("time to first token", or_dash(first.map(|token| token.latency))),
        ("median token", or_dash(latencies.map(|it| it.median))),
        ("cache hits in decode", Percent(uses[0], uses.iter().sum()).to_string()),
        ("stalled in decode", Percent(stalled, decode.nanos).to_string()),
        ("read from flash", format!("{:.0} MiB", bytes as f64 / f64::from(1 << 20))),
        ("wasted prefetches", format!("{wasted} of {prefetches}")),
    ]
}

fn losses(f: &mut Formatter, log: &Log) -> fmt::Result {
    let losses: Vec<_> = log.losses().into_iter().map(|(_, loss)| loss).collect();
    if losses.is_empty() {
        return Ok(());
    }
    writeln!(
        f,
        "<p id=\"dropped\">The trace ran out of memory ({}). Timelines show only complete steps. \
         Stalls and the cache heat map still cover the whole run. To record more, raise the \
         trace's memory (--trace-memory).</p>",
        losses.join("; ")
    )
}

fn replies(f: &mut Formatter, log: &Log) -> fmt::Result {
    let mut sequences = Vec::new();
    for (token, _) in log.tokens() {
        if sequences.len() <= MAX_REPLIES && !sequences.contains(&token.sequence) {
            sequences.push(token.sequence);
        }
    }
    match sequences.len() {
        0 => writeln!(f, "<p>Nothing was generated.</p>")?,
        1..=MAX_REPLIES => {}
        _ => writeln!(f, "<p>The first {MAX_REPLIES} replies.</p>")?,
    }
    for &sequence in sequences.iter().take(MAX_REPLIES) {
        // A parser drops one newline here, which must not be the text's own.
        writeln!(f, "<pre dir=\"auto\" tabindex=\"0\">")?;
        for (_, text) in log.tokens().filter(|(token, _)| token.sequence == sequence) {
            write!(f, "{}", Escaped(text))?;
        }
        writeln!(f, "</pre>")?;
    }
    Ok(())
}

fn facts(f: &mut Formatter, id: &str, facts: Vec<(impl Display, impl Display)>) -> fmt::Result {
    writeln!(f, "<dl id=\"{id}\">")?;
    for (key, value) in facts {
        writeln!(f, "<div><dt>{}</dt><dd>{}</dd></div>", Escaped(key), Escaped(value))?;
    }
    writeln!(f, "</dl>")
}

fn section(
    f: &mut Formatter,
    id: &str,
    title: &str,
    body: impl FnOnce(&mut Formatter) -> fmt::Result,
) -> fmt::Result {
    writeln!(f, "<section id=\"{id}\"><h2>{title}</h2>")?;
    body(f)?;
    writeln!(f, "</section>")
}

fn figure(
    f: &mut Formatter,
    caption: impl Display,
    draw: impl FnOnce(&mut Formatter) -> fmt::Result,
) -> fmt::Result {
    writeln!(f, "<p>{}</p><figure>", Escaped(caption))?;
    draw(f)?;
    writeln!(f, "</figure>")
}
