//! Showing a conversion or a long prefill: a bar on a terminal, and a few plain lines in a log.

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::{Duration, Instant},
};

use bevy_ganglion::{ConversionStage, Engine, Progress};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::{mebibytes, note};

const BAR: &str = "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
const PERCENT_BAR: &str = "{wide_bar} {percent}%, {eta} left";
/// Without a terminal, progress is printed in this many steps.
const PARTS: u64 = 4;
/// A prefill that is over sooner is not shown.
const PATIENCE: Duration = Duration::from_secs(2);
const REFRESH: Duration = Duration::from_millis(100);

/// A callback for [`on_progress`](bevy_ganglion::EngineBuilder::on_progress).
pub fn reporter() -> impl FnMut(Progress<'_>) + Send {
    let mut shown: Option<Meter> = None;
    move |progress| {
        let (done, total) = (progress.done.0, progress.total.0);
        let meter = shown.get_or_insert_with(|| {
            let verb = match progress.stage {
                ConversionStage::Profiling => {
                    note(format_args!("Profiling the neurons of {}", progress.model));
                    return Meter::new(done, total, PERCENT_BAR);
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

/// Shows the prefill progress of a prompt of this many `tokens` until `wait` returns.
pub fn during_prefill<T>(engine: &Engine, tokens: usize, wait: impl FnOnce() -> T) -> T {
    let (waiting, is_over) = channel::<()>();
    let show = move || {
        let (start, total, mut shown) = (Instant::now(), tokens as u64, None);
        while is_over.recv_timeout(REFRESH) == Err(RecvTimeoutError::Timeout) {
            match engine.stats().unread_tokens {
                0 => shown = None,
                _ if start.elapsed() < PATIENCE => {}
                unread => {
                    let done = total.saturating_sub(unread);
                    let meter = shown.get_or_insert_with(|| {
                        note(format_args!("Reading the prompt ({total} tokens)"));
                        Meter::new(done, total, PERCENT_BAR)
                    });
                    meter.show(done, total);
                }
            }
        }
    };
    thread::scope(|scope| {
        let _waiting = waiting;
        // Without a thread to spare, nothing is shown.
        _ = thread::Builder::new().spawn_scoped(scope, show);
        wait()
    })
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
                // Work from before a resumed download must not count towards the speed.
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
