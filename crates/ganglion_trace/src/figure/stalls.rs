//! Stall time by cause, as a share of its phase's time.

use std::fmt::{self, Write};

use super::svg::{Scale, Setting, Svg, WIDTH};
use super::text::{Percent, Time, fitted};
use crate::log::Log;
use crate::sites::Stalled;
use crate::summary::Phase;

const ROW: f64 = 24.0;

pub(crate) fn draw(out: &mut dyn Write, log: &Log) -> fmt::Result {
    let phases = [Phase::Decode, Phase::Prefill].map(|phase| (phase, log.sites.stalls(phase)));
    let phases = phases.iter().filter(|(_, causes)| !causes.is_empty());
    let rows: usize = phases.clone().map(|(_, causes)| causes.len() + 1).sum();
    let size = (WIDTH, ROW * rows as f64 + 16.0);
    let mut svg = Svg::open(out, Setting::InPage, size, "Stall time by cause")?;

    let mut y = ROW / 2.0;
    for (phase, causes) in phases {
        let whole = log.steps(*phase).nanos;
        let stalled: u64 = causes.iter().map(|(_, it)| it.nanos).sum();
        let scale = Scale { values: 0.0..whole.max(stalled) as f64, places: 140.0..760.0 };
        svg.text("heading end", (132.0, y), phase.name())?;
        let (time, share) = (Time(stalled), Percent(stalled, whole));
        svg.text("soft", (140.0, y), format_args!("{time} stalled in {}: {share}", Time(whole)))?;
        for &(cause, Stalled { times, nanos }) in causes {
            y += ROW;
            svg.text("end", (132.0, y), fitted(cause, 130.0))?;
            svg.rect("lane", scale.places.clone(), y - 9.0..y + 9.0)?;
            svg.bar("stall", 140.0..scale.at(nanos as f64).max(141.0), y - 9.0..y + 9.0, cause)?;
            svg.text("end", (820.0, y), Percent(nanos, whole))?;
            svg.text("end", (890.0, y), Time(nanos))?;
            svg.text("soft", (910.0, y), format_args!("{times} × {}", Time(nanos / times)))?;
        }
        y += ROW + 8.0;
    }
    svg.close()
}
