//! Threads, queues and reads against time, for one run or for several on one scale.

mod layout;

use std::fmt::{self, Write};
use std::ops::Range;

use layout::Row;
pub(crate) use layout::Run;

use super::svg::{Scale, Setting, Svg, WIDTH};
use super::text::{CHARACTER, Time, fitted, time_unit};
use super::window::Window;
use crate::Recorder;
use crate::record::{Event, ReadId};
use crate::sites::Kind;

const LANES: Range<f64> = 140.0..WIDTH - 24.0;
const HEADING: f64 = 30.0;
/// More arrows than this in a run would be unreadable, so none are drawn.
const MAX_ARROWS: usize = 40;

/// Each class of [`class`], with its name in the legend.
const LEGEND: [(&str, &str); 9] = [
    ("attention", "attention"),
    ("hit", "cached cluster"),
    ("arrival", "cluster just read"),
    ("logits", "logits"),
    ("other", "other work"),
    ("stall", "stall"),
    ("queue", "queue at work"),
    ("read", "read"),
    ("prefetch", "prefetch"),
];

/// Draws the same `window` of each titled run, one above the other on one time scale.
///
/// The result is a standalone SVG file, with light and dark themes. A run with no spans in the window is
/// labelled as empty.
pub fn timeline_svg(runs: &[(&str, &Recorder)], window: Window) -> String {
    let logs: Vec<_> = runs.iter().map(|(title, recorder)| (title, recorder.log())).collect();
    let runs =
        logs.iter().map(|(title, log)| Run::new(title, log, window.bounds(log).unwrap_or(0..0)));
    let runs: Vec<_> = runs.collect();
    fmt::from_fn(|f| draw(f, Setting::Standalone, &runs)).to_string()
}

pub(crate) fn draw(out: &mut dyn Write, setting: Setting, runs: &[Run]) -> fmt::Result {
    let heading = |run: &Run| if run.title.is_empty() { 6.0 } else { HEADING };
    let height: f64 = runs.iter().map(|run| heading(run) + run.height() + 10.0).sum();
    let mut svg = Svg::open(out, setting, (WIDTH, height + 52.0), "Timeline")?;
    let longest = runs.iter().map(Run::length).max().unwrap_or(0).max(1) as f64;
    let (per_unit, unit) = time_unit(longest);
    let axis = Scale { values: 0.0..longest / per_unit, places: LANES };

    let mut top = 0.0;
    for run in runs {
        top += heading(run);
        if !run.title.is_empty() {
            svg.text("heading", (12.0, top - 14.0), fitted(run.title, 680.0))?;
            svg.text("soft end", (LANES.end, top - 14.0), stall_summary(run))?;
        }
        let start = run.bounds.start as f64;
        let time = Scale { values: start..start + longest, places: LANES };
        draw_rows(&mut svg, run, top)?;
        for (x, _) in axis.ticks(12) {
            svg.line("rule", (x, top), (x, top + run.height() + 5.0))?;
        }
        draw_spans(&mut svg, run, &time, top)?;
        draw_arrows(&mut svg, run, &time, top)?;
        top += run.height() + 10.0;
    }
    for (x, label) in axis.ticks(12) {
        svg.text("soft middle", (x, top + 5.0), format_args!("{label} {unit}"))?;
    }
    let is_shown = |name| runs.iter().flat_map(|run| &run.spans).any(|span| class(span) == name);
    svg.legend((LANES.start, top + 34.0), LEGEND.into_iter().filter(|&(it, _)| is_shown(it)))?;
    svg.close()
}

fn stall_summary(run: &Run) -> String {
    if run.spans.is_empty() {
        return "nothing was recorded here".into();
    }
    let stalls = run.spans.iter().filter(|span| span.site.kind == Kind::Stall);
    match stalls.map(|stall| clipped(run, stall)).map(|it| it.end - it.start).sum() {
        0 => format!("{}, with no stall", Time(run.length())),
        stalled => format!("{}, of which {} stalled", Time(run.length()), Time(stalled)),
    }
}

fn draw_rows(svg: &mut Svg, run: &Run, top: f64) -> fmt::Result {
    for (&row, place) in &run.rows {
        let middle = top + place.start.midpoint(place.end);
        svg.rect("lane", LANES, top + place.start..top + place.end)?;
        svg.text(
            "soft end",
            (LANES.start - 8.0, middle),
            fitted(&run.label(row), LANES.start - 8.0),
        )?;
    }
    Ok(())
}

fn draw_spans(svg: &mut Svg, run: &Run, time: &Scale, top: f64) -> fmt::Result {
    for (index, span) in run.spans.iter().enumerate() {
        let (Some(y), Range { start, end }) = (run.place(span), clipped(run, span)) else {
            continue;
        };
        let (left, right) = (time.at(start as f64), time.at(end as f64));
        // Leave a thin gap between neighbouring spans, if they are wide enough.
        let sliver = if matches!(span.site.kind, Kind::Step(_)) { 2.0 } else { 0.6 };
        let x = left..if right - left > 5.0 * sliver { right - sliver } else { right };
        let tip = fmt::from_fn(|f| {
            write!(f, "{}: {}", span.site.name, Time(span.record.end - span.record.start))?;
            span.args().try_for_each(|(key, value)| write!(f, ", {key} {value}"))
        });
        svg.bar(class(span), x, top + y.start..top + y.end, tip)?;

        let middle = (left.midpoint(right), top + y.start.midpoint(y.end));
        let inside = || run.spans[index + 1..].iter().take_while(|it| it.record.start < end);
        if let Kind::Step(_) = span.site.kind {
            if right - left > 60.0 {
                svg.text("middle", middle, fitted(&step_label(run, span), right - left))?;
            }
        } else if y.end - y.start >= 10.0
            && right - left >= 0.85 * CHARACTER * span.site.name.len() as f64 + 4.0
            && !inside().any(|other| run.place(other).as_ref() == Some(&y))
        {
            let is_dark = span.site.kind == Kind::Stall;
            svg.text(
                if is_dark { "inside light middle" } else { "inside middle" },
                middle,
                span.site.name,
            )?;
        }
    }
    Ok(())
}

/// The step's phase and duration, and the text that it generated.
fn step_label(run: &Run, step: &Event) -> String {
    let (start, end) = (step.record.start, step.record.end);
    let later = run.log.events().filter(|it| matches!(it.site.kind, Kind::Step(_)));
    let next = later.map(|it| it.record.start).filter(|&next| next > start).min();
    // The start of the step after the last complete one is unknown. Assume that it generates no token
    // within an eighth of this step's duration.
    let until = next.unwrap_or(end + (end - start) / 8);
    let tokens = run.log.tokens().skip_while(|(token, _)| token.at < start);
    let text: String = tokens.take_while(|(token, _)| token.at < until).map(|it| it.1).collect();
    let (phase, length) = (step.site.name, Time(end - start));
    let label = if clipped(run, step) == (start..end) {
        format!("{phase}, {length}")
    } else {
        format!("part of a {phase} step of {length}")
    };
    if text.is_empty() { label } else { format!("{label}: “{text}”") }
}

fn draw_arrows(svg: &mut Svg, run: &Run, time: &Scale, top: f64) -> fmt::Result {
    let arrows = || {
        run.spans.iter().filter(|work| run.bounds.contains(&work.record.start)).filter_map(|work| {
            let read = run.log.read(work.record.follows)?;
            let (from, to) = (run.place(&read)?, run.place(work)?);
            let tail = (time.at(read.record.end as f64), top + from.start.midpoint(from.end));
            let head = (time.at(work.record.start as f64), top + to.end);
            (read.record.end > run.bounds.start).then_some((tail, head))
        })
    };
    if arrows().count() > MAX_ARROWS {
        return Ok(());
    }
    let below_work = top + run.rows[&Row::Flash].start;
    for ((from, low), (to, high)) in arrows() {
        let curve = format_args!(
            "M{from:.1} {low:.1}C{to:.1} {low:.1} {to:.1} {below_work:.1} {to:.1} {high:.1}"
        );
        svg.path("arrow", format_args!("{curve}m-2.5 5l2.5 -5l2.5 5"))?;
    }
    Ok(())
}

fn clipped(run: &Run, span: &Event) -> Range<u64> {
    span.record.start.max(run.bounds.start)..span.record.end.min(run.bounds.end)
}

/// The engine's main stages have colours of their own, by the names of their spans.
fn class(span: &Event) -> &'static str {
    match (span.site.kind, span.site.name) {
        (Kind::Step(_), _) => "step",
        (Kind::Stall, _) => "stall",
        (Kind::Queue(_), _) => "queue",
        (Kind::Flash, "prefetch") => "prefetch",
        (Kind::Flash, _) => "read",
        _ if span.record.follows != ReadId::NONE => "arrival",
        (_, "cluster") => "hit",
        (_, "project" | "attend" | "output") => "attention",
        (_, "logits") => "logits",
        _ => "other",
    }
}
