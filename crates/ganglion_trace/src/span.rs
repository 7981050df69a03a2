//! The guard that times a piece of work.

use tracing::span::EnteredSpan;

use crate::log::Log;
use crate::record::{ReadId, Record};
use crate::sites::Site;

/// A span in progress. Dropping it ends the span, on the thread where it began.
#[must_use = "the span ends when this is dropped"]
pub struct Span<'a> {
    open: Option<OpenSpan<'a>>,
    /// The same span for a host's subscriber. It also keeps this type from being `Send`.
    traced: Option<EnteredSpan>,
}

struct OpenSpan<'a> {
    log: &'a Log,
    site: Site,
    record: Record,
}

impl<'a> Span<'a> {
    #[inline]
    pub(crate) fn begin(log: Option<&'a Log>, site: impl FnOnce() -> (Site, [u32; 3])) -> Self {
        let open = log.map(|log| {
            let (site, values) = site();
            OpenSpan { log, site, record: Record { start: log.now(), values, ..Record::default() } }
        });
        Self { open, traced: None }
    }

    /// Says that this work needed `read`, which draws an arrow from the one to the other.
    #[inline]
    pub fn follows(mut self, read: ReadId) -> Self {
        if let Some(open) = &mut self.open {
            open.record.follows = read;
        }
        self
    }

    #[doc(hidden)]
    #[inline]
    pub fn __traced(mut self, span: tracing::Span) -> Self {
        if !span.is_disabled() {
            self.traced = Some(span.entered());
        }
        self
    }
}

impl Drop for Span<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(OpenSpan { log, site, record }) = &self.open {
            log.push(site, Record { end: log.now().max(record.start), ..*record });
        }
    }
}
