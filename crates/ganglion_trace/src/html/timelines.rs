//! Picks the tokens and layers that the report's two timelines show.

use std::fmt::{self, Formatter};
use std::ops::Range;

use super::{figure, section};
use crate::figure::svg::Setting;
use crate::figure::timeline::{self, Run};
use crate::figure::window::{hull, layer_bounds, layer_work, spans, whole_steps};
use crate::log::Log;
use crate::record::{Event, ReadId};
use crate::summary::Phase;

const STEPS: usize = 3;
/// The first decode steps are skipped, because the cache still reflects the prompt.
const SETTLING_STEPS: usize = 4;
const LAYERS: usize = 3;
/// A timeline is truncated at this many spans, or sooner if the recorder lacks the memory to sort them.
const MAX_SPANS: usize = 6000;

pub(super) fn write(f: &mut Formatter, log: &Log) -> fmt::Result {
    let mut phases =
        [Phase::Decode, Phase::Prefill].into_iter().map(|it| (it, whole_steps(log, it)));
    let Some((phase, steps)) = phases.find(|(_, steps)| !steps.is_empty()) else {
        return section(f, "timeline", "Timeline", |f| {
            writeln!(f, "<p>No step was recorded completely.</p>")
        });
    };
    let first = steps.len().saturating_sub(STEPS).min(SETTLING_STEPS);
    // A pause between two replies would dwarf the steps on either side.
    let is_close = |[a, b]: &[Range<u64>; 2]| b.start.saturating_sub(a.end) < a.end - a.start;
    let len =
        1 + steps[first..].array_windows().take(STEPS - 1).take_while(|it| is_close(it)).count();
    let (phase, shown) = (phase.name(), steps[first..first + len].to_vec());
    drop(steps);

    section(f, "timeline", "Timeline", |f| {
        let which = match len {
            1 => format!("Step {}", first + 1),
            _ => format!("Steps {} to {}", first + 1, first + len),
        };
        let caption = format!(
            "{which} of {phase}. If there are few reads, an arrow links each to the work that \
             needed it. Hover over a span for its details."
        );
        draw(f, log, caption, hull(shown.iter().cloned()).unwrap_or_default())
    })?;

    let step = &shown[len / 2];
    let Some(last) = layer_work(log, step).map(|(layer, _)| layer).max() else { return Ok(()) };
    // The layer nearest the middle that needed a read has the most to show.
    let arrivals = spans(log, step).filter(|span| span.record.follows != ReadId::NONE);
    let with_reads = arrivals.filter_map(|span| span.arg("layer")).map(|layer| layer as usize);
    let middle = with_reads.min_by_key(|layer| layer.abs_diff(last / 2)).unwrap_or(last / 2);
    let start = middle.saturating_sub(LAYERS / 2).min((last + 1).saturating_sub(LAYERS));
    let layers = start..(start + LAYERS).min(last + 1);
    let Some(bounds) = layer_bounds(log, step, &layers) else { return Ok(()) };
    let (end, step) = (layers.end - 1, first + len / 2 + 1);
    let caption = format!("Layers {start} to {end}, in step {step} of {phase}.");
    section(f, "layers", "A few layers", |f| draw(f, log, caption, bounds))
}

fn draw(f: &mut Formatter, log: &Log, mut caption: String, whole: Range<u64>) -> fmt::Result {
    let mut bounds = whole.clone();
    let most = MAX_SPANS.min(log.export_bytes / 2 / size_of::<Event>());
    while !bounds.is_empty() && spans(log, &bounds).nth(most).is_some() {
        bounds.end = bounds.start + (bounds.end - bounds.start) * 2 / 3;
    }
    if bounds != whole {
        caption += " There are too many spans to draw, so this is only the start.";
    }
    figure(f, caption, |f| timeline::draw(f, Setting::InPage, &[Run::new("", log, bounds)]))
}
