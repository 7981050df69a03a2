//! The cells of a route trace. Columns are found by name, since later versions add more.

use csv::{ReaderBuilder, StringRecord};

use crate::recording::error::ensure;

const COLUMNS: [&str; 7] = ["turn", "phase", "step", "layer", "slot", "expert", "weight"];
const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];

pub(super) struct Table {
    /// The `#` lines, without that sign.
    pub comments: Vec<String>,
    pub lines: Vec<Line>,
}

/// One expert that one token chose in one layer.
pub(super) struct Line {
    /// Counted from 1, as an editor does.
    pub number: usize,
    pub turn: u32,
    pub decode: bool,
    pub position: u32,
    pub layer: u32,
    /// The choice's rank, from 0.
    pub slot: u32,
    pub expert: u32,
    pub weight: f32,
}

pub(super) fn is_heading(line: &str) -> bool {
    let cells = || line.split(SEPARATORS).map(|cell| cell.trim().trim_matches('"').trim());
    ["layer", "expert"].iter().all(|name| cells().any(|cell| cell.eq_ignore_ascii_case(name)))
}

impl Table {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let heading = text.lines().find(|line| is_heading(line));
        let heading =
            heading.ok_or_else(|| format!("it lacks the line `{}`", COLUMNS.join(",")))?;
        let separator = heading.chars().find(|c| SEPARATORS.contains(c)).unwrap_or(',');
        let mut reader = ReaderBuilder::new()
            .delimiter(separator as u8)
            .has_headers(false)
            .flexible(true)
            .from_reader(text.as_bytes());

        let mut table = Self { comments: Vec::new(), lines: Vec::new() };
        let (mut cells, mut columns) = (StringRecord::new(), None);
        while reader.read_record(&mut cells).map_err(|error| error.to_string())? {
            // The reader has passed the record's newline, if it has one.
            let end = reader.position();
            let number = end.line() as usize
                - usize::from(text.as_bytes()[..end.byte() as usize].ends_with(b"\n"));
            let filled = || cells.iter().filter(|cell| !cell.trim().is_empty());
            let Some(first) = filled().next() else { continue };
            if first.trim().starts_with('#') {
                let line = filled().collect::<Vec<_>>().join(",");
                table.comments.push(line.trim_start_matches(['#', ' ']).into());
            } else if filled().any(|cell| cell.trim().eq_ignore_ascii_case("expert")) {
                columns = Some(find_columns(&cells)?);
            } else if let Some(columns) = columns {
                let line =
                    Line::parse(number, columns.map(|index| cells.get(index).map(str::trim)));
                table.lines.push(line.map_err(|why| format!("line {number}: {why}"))?);
            }
        }
        Ok(table)
    }
}

fn find_columns(heading: &StringRecord) -> Result<[usize; 7], String> {
    let mut columns = [0; 7];
    for (column, name) in columns.iter_mut().zip(COLUMNS) {
        let found = heading.iter().position(|cell| cell.trim().eq_ignore_ascii_case(name));
        *column = found.ok_or_else(|| format!("its table lacks the column `{name}`"))?;
    }
    Ok(columns)
}

impl Line {
    /// `cells` are in the order of [`COLUMNS`].
    fn parse(number: usize, cells: [Option<&str>; 7]) -> Result<Self, String> {
        let cell =
            |index: usize| cells[index].ok_or_else(|| format!("`{}` is missing", COLUMNS[index]));
        let whole = |index: usize| {
            let (name, cell) = (COLUMNS[index], cell(index)?);
            // Accept a spreadsheet's "3.0" or "3,00", but not "3.000", which may mean three thousand.
            let digits =
                [".0", ",0", ".00", ",00"].iter().find_map(|zeros| cell.strip_suffix(zeros));
            let value = digits.unwrap_or(cell).parse::<u32>();
            value.map_err(|_| format!("`{name}` is {cell:?}, not a non-negative integer"))
        };
        let (turn, phase) = (whole(0)?, whole(1)?);
        ensure!(phase <= 1, "`phase` is {phase}, not 0 or 1");
        let (position, layer, slot, expert) = (whole(2)?, whole(3)?, whole(4)?, whole(5)?);
        // A weight is never in the thousands, so a comma is a decimal separator.
        let weight = match cell(6)? {
            "" => f32::NAN,
            cell => (cell.replace(',', ".").parse())
                .map_err(|_| format!("`weight` is {cell:?}, not a number"))?,
        };
        ensure!(!weight.is_infinite(), "`weight` is infinite");
        Ok(Self { number, turn, decode: phase == 1, position, layer, slot, expert, weight })
    }
}
