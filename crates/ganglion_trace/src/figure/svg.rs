//! The few shapes that the figures are made of. All text goes through here, and is escaped.

use std::fmt::{self, Display, Write};
use std::ops::Range;

use super::text::{CHARACTER, Escaped};

pub(crate) const STYLE: &str = include_str!("figure.css");
/// The width of a figure in the report.
pub(crate) const WIDTH: f64 = 1100.0;

/// Whether a figure is a file of its own, which must carry its style and background.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Setting {
    Standalone,
    InPage,
}

pub(crate) struct Svg<'a>(&'a mut dyn Write);

impl<'a> Svg<'a> {
    pub fn open(
        out: &'a mut dyn Write,
        setting: Setting,
        (width, height): (f64, f64),
        label: &str,
    ) -> Result<Self, fmt::Error> {
        let height = height.ceil();
        write!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" class="ganglion" role="img" "#)?;
        write!(out, r#"width="{width}" height="{height}" viewBox="0 0 {width} {height}" "#)?;
        writeln!(out, r#"aria-label="{}">"#, Escaped(label))?;
        if setting == Setting::Standalone {
            writeln!(
                out,
                r#"<style>{STYLE}</style><rect class="paper" width="100%" height="100%"/>"#
            )?;
        }
        Ok(Self(out))
    }

    pub fn close(self) -> fmt::Result {
        writeln!(self.0, "</svg>")
    }

    pub fn rect(&mut self, class: impl Display, x: Range<f64>, y: Range<f64>) -> fmt::Result {
        self.open_rect(class, x, y)?;
        writeln!(self.0, "/>")
    }

    /// A rectangle that shows `tip` under the pointer.
    pub fn bar(
        &mut self,
        class: impl Display,
        x: Range<f64>,
        y: Range<f64>,
        tip: impl Display,
    ) -> fmt::Result {
        self.open_rect(class, x, y)?;
        writeln!(self.0, "><title>{}</title></rect>", Escaped(tip))
    }

    fn open_rect(&mut self, class: impl Display, x: Range<f64>, y: Range<f64>) -> fmt::Result {
        let (width, height) = ((x.end - x.start).max(0.0), (y.end - y.start).max(0.0));
        write!(self.0, r#"<rect class="{class}" x="{:.2}" y="{:.1}" "#, x.start, y.start)?;
        write!(self.0, r#"width="{width:.2}" height="{height:.1}""#)
    }

    pub fn path(&mut self, class: impl Display, data: impl Display) -> fmt::Result {
        writeln!(self.0, r#"<path class="{class}" d="{data}"/>"#)
    }

    pub fn line(&mut self, class: impl Display, from: (f64, f64), to: (f64, f64)) -> fmt::Result {
        self.path(class, format_args!("M{:.1} {:.1}L{:.1} {:.1}", from.0, from.1, to.0, to.1))
    }

    /// Text whose middle is at the height `y`.
    pub fn text(&mut self, class: &str, (x, y): (f64, f64), text: impl Display) -> fmt::Result {
        let (y, text) = (y + 4.0, Escaped(text));
        writeln!(self.0, r#"<text class="{class}" x="{x:.1}" y="{y:.1}">{text}</text>"#)
    }

    /// A row of swatches, each with its class and name.
    pub fn legend<'b>(
        &mut self,
        (mut x, y): (f64, f64),
        entries: impl IntoIterator<Item = (&'b str, &'b str)>,
    ) -> fmt::Result {
        for (class, name) in entries {
            self.rect(format_args!("{class} key"), x..x + 11.0, y - 5.5..y + 5.5)?;
            self.text("soft", (x + 16.0, y), name)?;
            x += 30.0 + CHARACTER * name.chars().count() as f64;
        }
        Ok(())
    }
}

/// Maps values to pixel coordinates.
pub(crate) struct Scale {
    pub values: Range<f64>,
    pub places: Range<f64>,
}

impl Scale {
    /// Values outside the range are clamped.
    pub fn at(&self, value: f64) -> f64 {
        let part = (value - self.values.start) / (self.values.end - self.values.start);
        let part = if part.is_finite() { part.clamp(0.0, 1.0) } else { 0.0 };
        self.places.start + part * (self.places.end - self.places.start)
    }

    /// The coordinate and the label of at most `most` + 1 round values.
    pub fn ticks(&self, most: usize) -> impl Iterator<Item = (f64, String)> {
        let step = self.step(most);
        let (first, decimals) =
            ((self.values.start / step).ceil(), (-step.log10()).ceil() as usize);
        (0..=most)
            .map(move |index| (first + index as f64) * step + 0.0)
            .take_while(move |&value| value <= self.values.end + step * 1e-9)
            .map(move |value| (self.at(value), format!("{value:.0$}", decimals.min(9))))
    }

    /// Widens the values to the next ticks.
    pub fn rounded(mut self, most: usize) -> Self {
        let (step, Range { start, end }) = (self.step(most), &self.values);
        self.values = (start / step).floor() * step..(end / step).ceil() * step;
        self
    }

    fn step(&self, most: usize) -> f64 {
        let least = ((self.values.end - self.values.start) / most as f64).max(1e-9);
        let power = 10_f64.powf(least.log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
        steps.find(|&step| step >= least * (1.0 - 1e-9)).unwrap_or(10.0 * power)
    }
}
