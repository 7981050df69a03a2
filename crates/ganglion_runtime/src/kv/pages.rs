//! Pages of keys and values, shared by reference count and copied on write.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use ganglion_flash::Pages;

/// Allocates the pages of one kind of layer, and counts those that exist.
pub(super) struct PagePool {
    /// Zero if the model has no such layer.
    pub page_bytes: usize,
    /// Cloned by each page, so its reference count gives the number of pages. Its value is the next page's id.
    count: Arc<AtomicU64>,
}

impl PagePool {
    pub fn new(page_bytes: usize) -> Self {
        Self { page_bytes, count: Arc::default() }
    }

    /// The size of all its pages.
    pub fn in_use(&self) -> usize {
        (Arc::strong_count(&self.count) - 1) * self.page_bytes
    }
}

/// The keys and values of one kind of layer, for [`PAGE_POSITIONS`](ganglion_kernels::PAGE_POSITIONS)
/// positions.
pub(super) struct Page {
    pub memory: Pages,
    pub stamp: PageStamp,
    _counted: Arc<AtomicU64>,
}

/// Tells whether a copy of a page is up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PageStamp {
    /// An id that is unique among the pages of one kind.
    pub page: u64,
    /// How many times it has been written to.
    version: u64,
}

/// A sequence's pages of one kind, by index. A window's has gaps, where pages have been freed.
#[derive(Default)]
pub(super) struct PageTable(Vec<Option<Arc<Page>>>);

impl PageTable {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, index: usize) -> bool {
        matches!(self.0.get(index), Some(Some(_)))
    }

    /// Those of these `indices` that it has.
    pub fn pages(&self, indices: Range<usize>) -> impl Iterator<Item = &Arc<Page>> + Clone {
        self.0.iter().take(indices.end).skip(indices.start).flatten()
    }

    /// A table of the first `count` of the same pages.
    pub fn prefix(&self, count: usize) -> Self {
        Self(self.0.iter().take(count).cloned().collect())
    }

    /// Releases each page for which `keep` returns false. The latest page is tested first.
    pub fn retain(&mut self, mut keep: impl FnMut(usize, &Arc<Page>) -> bool) {
        for (index, slot) in self.0.iter_mut().enumerate().rev() {
            slot.take_if(|page| !keep(index, page));
        }
    }

    /// How many pages [`Self::reserve`] would allocate.
    pub fn short(&self, indices: Range<usize>) -> usize {
        indices.filter(|&index| !self.owns(index)).count()
    }

    /// Makes the pages of these `indices` writable.
    pub fn reserve(&mut self, indices: Range<usize>, pool: &PagePool) -> io::Result<()> {
        if pool.page_bytes == 0 {
            return Ok(());
        }
        self.0.resize(self.0.len().max(indices.end), None);
        for index in indices {
            if self.owns(index) {
                continue;
            }
            let mut memory = Pages::new(pool.page_bytes)?;
            if let Some(shared) = &self.0[index] {
                memory.copy_from_slice(&shared.memory);
            }
            let stamp = PageStamp { page: pool.count.fetch_add(1, Relaxed), version: 0 };
            self.0[index] =
                Some(Arc::new(Page { memory, stamp, _counted: Arc::clone(&pool.count) }));
        }
        Ok(())
    }

    pub fn page(&self, index: usize) -> &Page {
        self.0[index].as_ref().expect("a page that is in view is kept")
    }

    /// The pages of these `indices`, which must have been reserved, each with its index.
    pub fn bytes_mut(
        &mut self,
        indices: Range<usize>,
    ) -> impl Iterator<Item = (usize, &mut [u8])> + Send {
        let pages = self.0[indices.clone()]
            .iter_mut()
            .map(|page| page.as_mut().and_then(Arc::get_mut).expect("the page is reserved"));
        indices.zip(pages.map(|page| {
            page.stamp.version += 1;
            &mut *page.memory
        }))
    }

    fn owns(&self, index: usize) -> bool {
        matches!(self.0.get(index), Some(Some(page)) if Arc::strong_count(page) == 1)
    }
}
