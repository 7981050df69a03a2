//! The guard that times a piece of work.

use tracing::span::EnteredSpan;

use crate::log::Log;
use crate::record::{ReadId, Record};
use crate::sites::Site;

/// A span in progress. Dropping it ends the span, on the thread where it began.
#[must_use = "the span ends when this is dropped"]
pub struct Span<'a> {
    open: Option<OpenSpan<'a>>,
    /// The matching `tracing` span, if the app has a subscriber, which allocates for it anyway. Boxing
    /// keeps this guard small otherwise. The field also makes the guard `!Send`.
    traced: Option<Box<EnteredSpan>>,
}

#[derive(Clone, Copy)]
struct OpenSpan<'a> {
    log: &'a Log,
    site: Option<usize>,
    start: u64,
    values: [u32; 3],
    follows: ReadId,
}

impl<'a> Span<'a> {
    #[inline]
    pub(crate) fn begin(log: Option<&'a Log>, site: impl FnOnce() -> (Site, [u32; 3])) -> Self {
        let open = log.map(|log| {
            let (site, values) = site();
            let site = log.sites.intern(&site);
            OpenSpan { log, site, start: log.now(), values, follows: ReadId::NONE }
        });
        Self { open, traced: None }
    }

    /// Records that this work needed `read`. Viewers draw an arrow from the read to this span.
    #[inline]
    pub fn follows(mut self, read: ReadId) -> Self {
        if let Some(open) = &mut self.open {
            open.follows = read;
        }
        self
    }

    pub(crate) fn backdate(&mut self, start: u64) {
        self.open.iter_mut().for_each(|open| open.start = open.start.min(start));
    }

    #[doc(hidden)]
    pub fn __trace(&mut self, span: tracing::Span) {
        self.traced = (!span.is_disabled()).then(|| Box::new(span.entered()));
    }
}

impl Drop for Span<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(OpenSpan { log, site, start, values, follows }) = self.open {
            let end = log.now().max(start);
            log.push_interned(site, Record { start, end, lane: 0, values, follows });
        }
    }
}
