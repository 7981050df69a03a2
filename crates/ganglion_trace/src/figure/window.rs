//! Which stretch of a run a timeline shows.

use std::ops::Range;
use std::time::Duration;

use crate::log::Log;
use crate::record::Event;
use crate::sites::Kind;
use crate::summary::Phase;

/// The part of a run that a timeline shows. Decode steps are counted from 0, and only those that were
/// recorded completely count.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Window {
    /// A range of decode steps. Without speculative decoding, a step generates one token per reply.
    Decode(Range<usize>),
    /// A range of layers in one decode step, found by the `layer` argument of its threads' spans.
    Layers {
        /// The decode step.
        step: usize,
        /// The layers.
        layers: Range<usize>,
    },
    /// A time range, measured from the recorder's creation.
    Time(Range<Duration>),
}

impl Window {
    /// In nanoseconds, or `None` if the run has no such part.
    pub(crate) fn bounds(&self, log: &Log) -> Option<Range<u64>> {
        let nanos = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        let bounds = match self {
            Self::Decode(steps) => {
                hull(whole_steps(log, Phase::Decode).into_iter().take(steps.end).skip(steps.start))?
            }
            Self::Layers { step, layers } => {
                layer_bounds(log, whole_steps(log, Phase::Decode).get(*step)?, layers)?
            }
            Self::Time(time) => nanos(time.start)..nanos(time.end),
        };
        Some(bounds).filter(|bounds| !bounds.is_empty())
    }
}

/// The time ranges of the completely recorded steps of `phase`, in order.
pub(crate) fn whole_steps(log: &Log, phase: Phase) -> Vec<Range<u64>> {
    let steps = log.events().filter(|event| event.site.kind == Kind::Step(phase));
    let mut steps: Vec<_> = steps.map(|it| it.record.start..it.record.end).collect();
    steps.sort_unstable_by_key(|step| step.start);
    steps
}

pub(crate) fn layer_bounds(log: &Log, step: &Range<u64>, of: &Range<usize>) -> Option<Range<u64>> {
    let spans = layer_work(log, step).filter(|(layer, _)| of.contains(layer));
    hull(spans.map(|(_, time)| time))
}

/// The threads' spans that start within `bounds` and name a layer.
pub(crate) fn layer_work(
    log: &Log,
    bounds: &Range<u64>,
) -> impl Iterator<Item = (usize, Range<u64>)> {
    let work =
        log.events().filter(|it| it.site.kind == Kind::Work && bounds.contains(&it.record.start));
    work.filter_map(|it| Some((it.arg("layer")? as usize, it.record.start..it.record.end)))
}

/// The spans that show within `bounds`.
pub(crate) fn spans<'a>(log: &'a Log, bounds: &Range<u64>) -> impl Iterator<Item = Event<'a>> {
    log.events().filter(|Event { site, record }| {
        site.kind != Kind::Counter && record.start < bounds.end && record.end > bounds.start
    })
}

pub(crate) fn hull(ranges: impl Iterator<Item = Range<u64>>) -> Option<Range<u64>> {
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}
