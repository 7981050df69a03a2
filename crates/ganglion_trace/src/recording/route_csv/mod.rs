//! Reads the route traces of `BigMoeOnEdge`: a preamble of `#` lines, then a line for each choice.
//!
//! The file may have been through a spreadsheet, which changes its encoding and its separator, pads
//! and quotes the preamble, and can reorder lines and columns.

mod preamble;
mod table;

use std::borrow::Cow;

use super::error::{Problem, ensure};
use super::{Choice, Geometry, LayerRecord, Recording, Row, Step, check};
use table::{Line, Table};

/// Tells from the start of a file whether it is worth reading the rest.
pub(super) fn recognize(start: &[u8]) -> Result<(), Problem> {
    let text = decode(start);
    let version = text
        .split_once("route_trace v")
        .and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
    match version {
        Some(1) => Ok(()),
        Some(found @ 2..) => Err(Problem::Version { found, known: 1 }),
        _ if text.split(['\r', '\n']).any(table::is_heading) => Err(Problem::Route(
            "it lacks the `#` lines above the table, which give the experts' sizes".into(),
        )),
        _ => Err(Problem::Foreign),
    }
}

pub(super) fn read(bytes: &[u8]) -> Result<Recording, Problem> {
    let read = || {
        let Table { comments, lines } = Table::parse(&decode(bytes))?;
        let geometry = preamble::geometry(&comments)?;
        check::geometry(&geometry)?;
        Ok(Recording { steps: steps(&geometry, lines, bytes.len())?, geometry, tuning: None })
    };
    read().map_err(Problem::Route)
}

/// UTF-8, or what a byte order mark says.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

fn steps(
    geometry: &Geometry,
    mut lines: Vec<Line>,
    file_bytes: usize,
) -> Result<Vec<Step>, String> {
    for &Line { number, layer, slot, expert, .. } in &lines {
        let shape = geometry.layers.get(layer as usize).filter(|shape| shape.active > 0);
        let shape = shape.ok_or_else(|| format!("line {number}: layer {layer} has no experts"))?;
        let (experts, active) = (shape.experts, shape.active);
        ensure!(
            (expert as usize) < experts,
            "line {number}: expert {expert} is out of range for {experts} experts"
        );
        ensure!(
            (slot as usize) < active,
            "line {number}: slot {slot} is out of range for {active} active experts"
        );
    }
    let key = |line: &Line| (line.turn, line.decode, line.position, line.layer, line.slot);
    lines.sort_by_key(key);
    for [a, b] in lines.array_windows() {
        ensure!(key(a) != key(b), "line {} repeats line {}", b.number, a.number);
    }

    // A turn's prompt is one batch, though the file numbers a step for each of its positions.
    let batch = |line: &Line| (line.turn, line.decode.then_some(line.position));
    let batches = || lines.chunk_by(|a, b| batch(a) == batch(b));
    let last_routed = lines.iter().map(|line| line.layer).max().ok_or("its table is empty")?;
    ensure!(
        batches().count().saturating_mul(geometry.layers.len()) <= file_bytes,
        "most layers of its steps are missing"
    );
    Ok(batches().map(|lines| step(lines, geometry.layers.len(), last_routed)).collect())
}

fn step(lines: &[Line], layers: usize, last_routed: u32) -> Step {
    let reached = lines.iter().map(|line| line.layer).max().unwrap_or_default();
    let layers = if reached == last_routed { layers } else { reached as usize + 1 };
    let layers = vec![LayerRecord::default(); layers];
    let mut step = Step { decode: lines[0].decode, layers, ..Step::default() };
    for (row, lines) in (0..).zip(lines.chunk_by(|a, b| a.position == b.position)) {
        step.rows.push(Row { sequence: lines[0].turn, position: lines[0].position, token: None });
        for &Line { layer, expert, weight, .. } in lines {
            step.layers[layer as usize].choices.push(Choice { row, expert, weight });
        }
    }
    step
}
