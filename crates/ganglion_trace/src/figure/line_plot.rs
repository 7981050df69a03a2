//! A small plot of named curves.

use std::fmt::{self, Write};

use super::svg::{Scale, Setting, Svg};
use super::text::fitted;

/// How many colours `figure.css` has for curves. Later curves repeat them, dotted.
const COLOURS: usize = 8;

/// What [`line_plot_svg`] draws.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinePlot {
    /// The title, shown above the plot.
    pub title: String,
    /// What the horizontal axis measures, with its unit.
    pub x_title: String,
    /// What the vertical axis measures, with its unit.
    pub y_title: String,
    /// The curves, in the order of the legend.
    pub series: Vec<Series>,
}

/// One curve of a [`LinePlot`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Series {
    /// The curve's name in the legend.
    pub name: String,
    /// `(x, y)`, in any order. A point that is not finite is left out.
    pub points: Vec<(f64, f64)>,
    /// Whether this curve is the optimum that the others are compared with. It is drawn dashed.
    pub is_optimum: bool,
}

impl Series {
    fn finite(&self) -> impl Iterator<Item = (f64, f64)> {
        self.points.iter().copied().filter(|(x, y)| x.is_finite() && y.is_finite())
    }
}

/// Draws `plot` as a standalone SVG file, with light and dark themes. Both axes are linear and include zero.
pub fn line_plot_svg(plot: &LinePlot) -> String {
    fmt::from_fn(|f| draw(f, plot)).to_string()
}

fn draw(out: &mut dyn Write, plot: &LinePlot) -> fmt::Result {
    let height = (90.0 + 22.0 * plot.series.len() as f64).max(460.0);
    let mut svg = Svg::open(out, Setting::Standalone, (840.0, height), &plot.title)?;
    let scale = |coordinate: fn((f64, f64)) -> f64, places| {
        let values = plot.series.iter().flat_map(Series::finite).map(coordinate);
        let (least, most) = values.fold((0.0, 0.0), |(a, b), it| (it.min(a), it.max(b)));
        Scale { values: least..if most > least { most } else { 1.0 }, places }.rounded(10)
    };
    let (x, y) = (scale(|it| it.0, 64.0..620.0), scale(|it| it.1, height - 56.0..68.0));
    let (left, right, floor) = (x.places.start, x.places.end, y.places.start);
    svg.text("heading", (16.0, 20.0), fitted(&plot.title, 680.0))?;
    svg.text("soft", (16.0, 47.0), fitted(&plot.y_title, 600.0))?;
    svg.text("soft middle", (left.midpoint(right), floor + 38.0), fitted(&plot.x_title, 560.0))?;
    for (at, label) in y.ticks(10) {
        svg.line("rule", (left, at), (right, at))?;
        svg.text("soft end", (left - 8.0, at), label)?;
    }
    for (at, label) in x.ticks(10) {
        svg.line("rule", (at, floor), (at, floor + 5.0))?;
        svg.text("soft middle", (at, floor + 16.0), label)?;
    }

    let mut coloured = 0;
    for (index, series) in plot.series.iter().enumerate() {
        let (colour, dashes, name) = if series.is_optimum {
            ("ink".into(), "dashed", format!("{} (optimum)", fitted(&series.name, 105.0)))
        } else {
            coloured += 1;
            let dashes = if coloured > COLOURS { "dotted" } else { "" };
            (format!("series{}", (coloured - 1) % COLOURS), dashes, fitted(&series.name, 165.0))
        };
        let mut points: Vec<_> = series.finite().collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut curve, mut dots) = (String::new(), String::new());
        for (across, up) in points.into_iter().map(|point| (x.at(point.0), y.at(point.1))) {
            write!(curve, "{}{across:.1} {up:.1}", if curve.is_empty() { 'M' } else { 'L' })?;
            write!(dots, "M{across:.1} {up:.1}h0")?;
        }
        let (class, row) = (format!("{colour} curve {dashes}"), 74.0 + 22.0 * index as f64);
        svg.path(&class, curve)?;
        svg.path(format_args!("{colour} dots"), dots)?;
        svg.line(&class, (right + 20.0, row), (right + 46.0, row))?;
        svg.text("", (right + 54.0, row), name)?;
    }
    svg.close()
}
