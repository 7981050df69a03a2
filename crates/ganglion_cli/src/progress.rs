//! Showing a conversion: a bar on a terminal, and a few plain lines in a log.

use std::io::{self, IsTerminal};

use bevy_ganglion::{ConversionStage, Progress};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::{mebibytes, note};

const BAR: &str = "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
const PROFILING_BAR: &str = "{wide_bar} {percent}%, {eta} left";
/// A log gets a line for each of this many parts.
const PARTS: u64 = 4;

/// A callback for [`on_progress`](bevy_ganglion::EngineBuilder::on_progress).
pub fn reporter() -> impl FnMut(Progress<'_>) + Send {
    let mut shown: Option<Meter> = None;
    move |progress| {
        let (done, total) = (progress.done.0, progress.total.0);
        let meter = shown.get_or_insert_with(|| {
            let verb = match progress.stage {
                ConversionStage::Profiling => {
                    note(format_args!("Profiling the neurons of {}", progress.model));
                    return Meter::new(done, total, PROFILING_BAR);
                }
                ConversionStage::Reordering => "Sorting the neurons of",
                _ if progress.is_download && done > 0 => "Resuming the download of",
                _ if progress.is_download => "Downloading and converting",
                _ => "Converting",
            };
            note(format_args!("{verb} {} ({:.0} MiB)", progress.model, mebibytes(total).ceil()));
            Meter::new(done, total, BAR)
        });
        meter.show(done, total);
        if done == total {
            shown = None;
        }
    }
}

enum Meter {
    /// It clears itself when it is dropped.
    Bar(ProgressBar),
    Lines {
        parts_done: u64,
    },
}

impl Meter {
    fn new(done: u64, total: u64, template: &str) -> Self {
        match ProgressStyle::with_template(template) {
            Ok(style) if io::stderr().is_terminal() => {
                let bar = ProgressBar::new(total).with_style(style).with_position(done);
                // What was done before says nothing of the speed.
                bar.reset_eta();
                Self::Bar(bar)
            }
            _ => Self::Lines { parts_done: 0 },
        }
    }

    fn show(&mut self, done: u64, total: u64) {
        match self {
            Self::Bar(bar) => bar.set_position(done),
            Self::Lines { parts_done } => {
                let parts = done * PARTS / total.max(1);
                if parts > std::mem::replace(parts_done, parts) {
                    note(format_args!("  {}%", 100 * parts / PARTS));
                }
            }
        }
    }
}
