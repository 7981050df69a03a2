//! The KV cache: pages of positions, shared by reference count.

use std::sync::Arc;

use bevy_ecs::prelude::*;
use ganglion_flash::Pages;
use ganglion_kernels::PAGE_POSITIONS;

use super::Model;
use crate::Error;

/// Every layer's keys and values for [`PAGE_POSITIONS`] positions.
struct KvPage {
    memory: Pages,
    _counted: Arc<()>,
}

/// The keys and values of a sequence's first [`len`](Self::len) tokens.
///
/// A page that is shared is copied when one of its owners writes to it.
#[derive(Component, Default)]
pub(crate) struct KvCache {
    pages: Vec<Arc<KvPage>>,
    len: usize,
}

impl KvCache {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn holds_pages(&self) -> bool {
        !self.pages.is_empty()
    }

    /// Its size, with each page of `page_bytes` divided among those that share it.
    pub fn share_of(&self, page_bytes: usize) -> usize {
        self.pages.iter().map(|page| page_bytes / Arc::strong_count(page)).sum()
    }

    /// Counts `count` more positions as written.
    pub fn advance(&mut self, count: usize) {
        self.len += count;
    }

    /// Forgets the positions from `len` on. Their pages stay, to be written again.
    pub fn rewind(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// A cache of the first `len` positions, on the same pages.
    pub fn prefix(&self, len: usize) -> Self {
        Self { pages: self.pages[..len.div_ceil(PAGE_POSITIONS)].to_vec(), len }
    }

    /// How many pages [`Self::reserve`] would allocate.
    pub fn pages_short(&self, count: usize) -> usize {
        let own =
            |page: usize| self.pages.get(page).is_some_and(|page| Arc::strong_count(page) == 1);
        (self.len / PAGE_POSITIONS..(self.len + count).div_ceil(PAGE_POSITIONS))
            .filter(|&page| !own(page))
            .count()
    }

    /// Makes the next `count` positions writable.
    pub fn reserve(&mut self, count: usize, model: &Model) -> Result<(), Error> {
        for index in self.len / PAGE_POSITIONS..(self.len + count).div_ceil(PAGE_POSITIONS) {
            if self.pages.get(index).is_some_and(|page| Arc::strong_count(page) == 1) {
                continue;
            }
            let mut memory = Pages::new(model.footprint.kv_page).map_err(Error::memory)?;
            memory.populate();
            if let Some(shared) = self.pages.get(index) {
                memory.copy_from_slice(&shared.memory);
            }
            let page = Arc::new(KvPage { memory, _counted: Arc::clone(&model.kv_pages) });
            match self.pages.get_mut(index) {
                Some(shared) => *shared = page,
                None => self.pages.push(page),
            }
        }
        Ok(())
    }

    pub fn page(&self, index: usize) -> &[u8] {
        &self.pages[index].memory
    }

    /// The pages of the next `count` positions, which must have been reserved, with their indices.
    pub fn next_pages(&mut self, count: usize) -> impl Iterator<Item = (usize, &mut [u8])> + Send {
        let pages = self.len / PAGE_POSITIONS..(self.len + count).div_ceil(PAGE_POSITIONS);
        let writable = self.pages[pages.clone()]
            .iter_mut()
            .map(|page| Arc::get_mut(page).expect("the page is reserved"));
        pages.zip(writable.map(|page| &mut *page.memory))
    }
}
