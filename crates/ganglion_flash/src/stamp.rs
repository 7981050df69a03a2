//! Detecting from a file's metadata whether it has been written to.
//!
//! The modification time is not enough, since `cp -p`, `rsync --inplace` and `touch -r` set it back.
//! The change time (`ctime`, or `ChangeTime` on Windows) is set by the system at every write and at
//! every change of metadata, which includes setting the other times.

use std::fs::File;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, io, thread};

/// File times come from a clock that ticks every 16 ms at the slowest.
const CLOCK_TICK: Duration = Duration::from_millis(50);
/// The same for a file system that stores no fractions of a second. FAT stores only even seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// A file's size, modification time and change time. The stamp differs after the file has been written
/// to or replaced, and also after a metadata change such as new permissions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStamp {
    len: u64,
    /// Both times count from the Unix epoch.
    modified: Duration,
    changed: Duration,
}

impl FileStamp {
    /// The current stamp of `file`.
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let changed = cfg_select! {
            windows => crate::windows::change_time(file)?,
            _ => {{
                use std::os::unix::fs::MetadataExt;
                Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32)
            }}
        };
        Ok(Self { len: metadata.len(), modified: since_epoch(metadata.modified()?), changed })
    }

    /// Returns the stamp of `file` once any further write is sure to change it. If the file has only
    /// just been written, this sleeps for one tick of the file system's clock (50 ms, or 2 s for coarse
    /// timestamps).
    pub fn settled(file: &File) -> io::Result<Self> {
        let (now, stamp) = (SystemTime::now(), Self::of(file)?);
        if !stamp.is_settled(now) {
            thread::sleep(stamp.tick());
        }
        Ok(stamp)
    }

    fn tick(&self) -> Duration {
        if self.changed.subsec_nanos() == 0 { COARSE_TICK } else { CLOCK_TICK }
    }

    /// Whether a write at `now` would change the stamp. A write in the same clock tick as the previous
    /// one would not.
    fn is_settled(&self, now: SystemTime) -> bool {
        since_epoch(now).abs_diff(self.changed) > self.tick()
    }
}

impl fmt::Display for FileStamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.len, self.modified.as_nanos(), self.changed.as_nanos())
    }
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// What a new stamp says about an open file, compared with the earlier stamps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The file is unchanged since the last result other than `Unknown`.
    None,
    /// The file may have changed, but the write is over, and any further write will be noticed.
    Finished,
    /// A write may be in progress, or the system provides no stamp.
    Unknown,
}

/// Detects writes to one open file by comparing its stamps over time.
pub(crate) struct ChangeDetector {
    /// The modification time that the file was opened with.
    modified: Option<Duration>,
    /// The latest stamp that a further write is sure to change.
    settled: Option<FileStamp>,
}

impl ChangeDetector {
    /// `now` must be from before `stamp` was taken, here and in [`observe`](Self::observe).
    pub fn new(now: SystemTime, stamp: Option<FileStamp>) -> Self {
        let settled = stamp.filter(|stamp| stamp.is_settled(now));
        Self { modified: stamp.map(|stamp| stamp.modified), settled }
    }

    pub fn observe(&mut self, now: SystemTime, stamp: Option<FileStamp>) -> Change {
        match stamp {
            Some(_) if stamp == self.settled => Change::None,
            // A long write, or one through a mapping, goes on after it has set the times. So only a
            // modification time that was left alone or set back shows that the writer has finished.
            Some(new) if Some(new.modified) == self.modified && new.is_settled(now) => {
                self.settled = stamp;
                Change::Finished
            }
            _ => Change::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the detector reports for each `[now, modification time, change time]` in `later`, for a
    /// file that was opened at `opening`. All times are in milliseconds.
    fn seen<const N: usize>(opening: [u64; 3], later: [[u64; 3]; N]) -> [Change; N] {
        let moment = |times: [u64; 3]| {
            let [now, modified, changed] = times.map(Duration::from_millis);
            (UNIX_EPOCH + now, Some(FileStamp { len: 1, modified, changed }))
        };
        let (now, stamp) = moment(opening);
        let mut detector = ChangeDetector::new(now, stamp);
        later.map(moment).map(|(now, stamp)| detector.observe(now, stamp))
    }

    #[test]
    fn a_write_whose_time_is_set_back_is_reported_once() {
        let later = [[9100, 1, 1], [9202, 9201, 9201], [9400, 1, 9301], [9500, 1, 9301]];
        let expected = [Change::None, Change::Unknown, Change::Finished, Change::None];
        assert_eq!(seen([9000, 1, 1], later), expected);
    }

    #[test]
    fn a_file_with_a_new_modification_time_is_never_trusted_again() {
        assert_eq!(seen([9000, 1, 1], [[999_000, 9201, 9201]]), [Change::Unknown]);
    }

    #[test]
    fn a_stamp_is_not_trusted_within_its_own_tick() {
        let expected = [Change::Unknown, Change::Finished];
        assert_eq!(seen([9002, 1, 9001], [[9010, 1, 9001], [9100, 1, 9001]]), expected);
        assert_eq!(seen([8500, 0, 8000], [[9900, 0, 8000], [10_100, 0, 8000]]), expected);
    }
}
