//! How long each decoded token took.

use std::fmt::{self, Write};

use super::svg::{Scale, Setting, Svg, WIDTH};
use super::text::{Time, fitted, time_unit};
use crate::log::Log;
use crate::summary::{Phase, Token};

/// With more tokens than this, neighbours share a bar.
const MAX_BARS: usize = 250;
/// With at most this many tokens, each bar is labelled with its text.
const FEW_TOKENS: usize = 20;

/// The latencies of the decoded tokens, in nanoseconds.
pub(crate) struct Latencies {
    pub count: usize,
    pub median: u64,
    pub p95: u64,
    pub most: u64,
}

impl Latencies {
    pub fn of(log: &Log) -> Option<Self> {
        let mut sorted = Vec::with_capacity(log.summary().tokens.len());
        sorted.extend(decoded(log).map(|(token, _)| token.latency));
        sorted.sort_unstable();
        let (count, most) = (sorted.len(), *sorted.last()?);
        let rank = |percent: usize| sorted[(count * percent).div_ceil(100) - 1];
        Some(Self { count, median: rank(50), p95: rank(95), most })
    }

    pub fn draw(&self, out: &mut dyn Write, log: &Log) -> fmt::Result {
        let mut svg = Svg::open(out, Setting::InPage, (WIDTH, 270.0), "Token latencies")?;
        // One long pause must not flatten the rest.
        let tallest = self.most.min(self.p95.saturating_mul(3)).max(1) as f64;
        let (per_unit, unit) = time_unit(tallest);
        let time = Scale { values: 0.0..tallest / per_unit, places: 214.0..14.0 }.rounded(5);
        let height = |nanos: u64| time.at(nanos as f64 / per_unit);
        let tokens = Scale { values: 0.0..self.count as f64, places: 64.0..WIDTH - 130.0 };
        let (left, right, floor) = (tokens.places.start, tokens.places.end, time.places.start);
        for (y, label) in time.ticks(5) {
            svg.line("rule", (left, y), (right, y))?;
            svg.text("soft end", (left - 8.0, y), format_args!("{label} {unit}"))?;
        }

        let (per_bar, mut rest) = (self.count.div_ceil(MAX_BARS), decoded(log).take(self.count));
        let mut is_clipped = false;
        for first in (0..self.count).step_by(per_bar) {
            let group: Vec<_> = rest.by_ref().take(per_bar).collect();
            let latencies = || group.iter().map(|(token, _)| token.latency);
            let mean = latencies().fold(0, u64::saturating_add) / group.len().max(1) as u64;
            let (most, end) = (latencies().max().unwrap_or(0), first + group.len());
            let text: String = group.iter().map(|(_, text)| &**text).collect();
            let (from, to) = (tokens.at(first as f64), tokens.at(end as f64));
            let half = ((to - from) * 0.42).min(40.0);
            let x = from.midpoint(to) - half..from.midpoint(to) + half;
            let tip = format!("token {}, “{}”: {}", first + 1, fitted(&text, 400.0), Time(most));
            if per_bar > 1 {
                svg.bar("latency level2", x.clone(), height(most)..floor, &tip)?;
            }
            svg.bar("latency", x.clone(), height(mean)..floor, &tip)?;
            if most as f64 / per_unit > time.values.end {
                svg.bar("stall", x, 6.0..14.0, &tip)?;
                is_clipped = true;
            }
            if self.count <= FEW_TOKENS {
                svg.text("middle", (from.midpoint(to), floor + 14.0), fitted(&text, to - from))?;
            }
        }
        for (x, label) in tokens.ticks(10).filter(|_| self.count > FEW_TOKENS) {
            svg.text("soft middle", (x, floor + 14.0), label)?;
        }

        let (median, p95) = (height(self.median), height(self.p95));
        svg.line("ink dashed", (left, median), (right, median))?;
        svg.line("ink dotted", (left, p95), (right, p95))?;
        svg.text("", (right + 8.0, median), format_args!("median {}", Time(self.median)))?;
        svg.text(
            "soft",
            (right + 8.0, p95.min(median - 14.0)),
            format_args!("95% {}", Time(self.p95)),
        )?;
        let (mean, over) = (
            format!("mean of {per_bar} tokens"),
            format!("off the scale, up to {}", Time(self.most)),
        );
        let legend = [
            (per_bar > 1).then_some(("latency", &*mean)),
            (per_bar > 1).then_some(("latency level2", "the slowest of them")),
            is_clipped.then_some(("stall", &*over)),
        ];
        svg.legend((left, floor + 42.0), legend.into_iter().flatten())?;
        svg.close()
    }
}

fn decoded(log: &Log) -> impl Iterator<Item = (Token, String)> {
    log.tokens().filter(|(token, _)| token.phase == Phase::Decode)
}
