//! The GPU's copy of the KV cache.
//!
//! The CPU's pages stay the true ones, so that sharing, saving and a GPU's failure need nothing more. A
//! slot here is a copy of one version of one page. Those that a step needs and lacks are uploaded.

use std::{collections::HashMap, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_gpu::{
    BufferId, Gpu,
    kernels::{Sequence, Store},
};
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_plan::{PageKind, head_page};

use super::{Offload, Support};
use crate::{
    compute::Compute,
    kv::{KvCache, PageStamp},
    step::{Batch, Run},
    weights::Model,
};

#[derive(Default)]
pub(crate) struct Mirror {
    /// For each layer that has keys and values of its own.
    pub buffers: Vec<Option<BufferId>>,
    /// The step's runs with their slots, by [`PageKind`].
    pub sequences: [Vec<Sequence>; 2],
    slots: [Slots; 2],
    /// The layers for which the slots are up to date.
    current: Vec<bool>,
    step: u64,
}

/// The slots of one kind of page.
#[derive(Default)]
struct Slots {
    /// Each one's page, and the step that last used it.
    all: Vec<(Option<PageStamp>, u64)>,
    by_page: HashMap<u64, usize>,
    /// Where the search for one to reuse goes on.
    hand: usize,
}

impl Slots {
    /// The slot for a page in this `step`, and whether it has that version already.
    fn claim(&mut self, stamp: PageStamp, step: u64) -> (usize, bool) {
        let slot = self.by_page.get(&stamp.page).copied().unwrap_or_else(|| {
            while self.all[self.hand].1 == step {
                self.hand = (self.hand + 1) % self.all.len();
            }
            self.all[self.hand].0.map(|old| self.by_page.remove(&old.page));
            self.by_page.insert(stamp.page, self.hand);
            let slot = self.hand;
            self.hand = (slot + 1) % self.all.len();
            slot
        });
        (slot, std::mem::replace(&mut self.all[slot], (Some(stamp), step)).0 == Some(stamp))
    }

    /// Keeps a page's slot from being reused in this `step`.
    fn keep(&mut self, stamp: PageStamp, step: u64) {
        self.by_page.get(&stamp.page).into_iter().for_each(|&slot| self.all[slot].1 = step);
    }

    fn forget(&mut self) {
        self.all.fill((None, 0));
        self.by_page.clear();
    }
}

/// The pages of one `kind` that a `run` reads or writes.
fn pages_of(model: &Model, kind: PageKind, run: &Run) -> Range<usize> {
    let end = run.positions().end.div_ceil(PAGE_POSITIONS);
    match (kind, model.footprint.window) {
        (PageKind::Window, Some(window)) => window.needed(run.position).start..end,
        (PageKind::Global, _) if model.footprint.global_page > 0 => 0..end,
        _ => 0..0,
    }
}

impl Mirror {
    pub(super) fn new(
        gpu: &mut Gpu,
        (model, support): (&Model, &[Support]),
        pages: [usize; 2],
    ) -> Self {
        let buffers =
            model.layers.iter().zip(support).map(|(layer, support)| {
                Some(gpu.cache_buffer(
                    support.cache(layer)?.slot_bytes() * pages[layer.kv.kind as usize],
                ))
            });
        Self {
            buffers: buffers.collect(),
            slots: pages.map(|count| Slots { all: vec![(None, 0); count], ..Slots::default() }),
            current: vec![true; model.layers.len()],
            ..Self::default()
        }
    }

    /// Whether it has room for all the pages of one `kind` that a `batch` needs.
    pub fn has_room(&self, model: &Model, kind: PageKind, batch: &Batch) -> bool {
        batch.runs.iter().map(|run| pages_of(model, kind, run).len()).sum::<usize>()
            <= self.slots[kind as usize].all.len()
    }

    /// Notes that the step's keys and values are now in the CPU's pages too.
    pub fn settle(&mut self, batch: &Batch, caches: &Query<&KvCache>) -> Result {
        for kind in PageKind::ALL {
            for (run, _) in batch
                .runs
                .iter()
                .zip(&self.sequences[kind as usize])
                .filter(|(_, it)| !it.slots.is_empty())
            {
                let cache = caches.get(run.sequence)?;
                for page in cache.next_pages(run.rows.len()) {
                    self.slots[kind as usize].claim(cache.page_stamp(kind, page), self.step);
                }
            }
        }
        Ok(())
    }
}

impl Offload {
    /// Finds slots for the pages of the layers that attend on the GPU in this step, and fills any that
    /// are out of date.
    pub fn mirror_pages(
        &mut self,
        (model, compute): (&Model, &Compute),
        batch: &Batch,
        caches: &Query<&KvCache>,
    ) -> Result {
        let Mirror { buffers, sequences, slots, current, step } = &mut self.mirror;
        sequences.iter_mut().for_each(Vec::clear);
        let layers: Vec<_> = (0..buffers.len())
            .filter(|&it| buffers[it].is_some() && batch.on_gpu_at(it).mixer)
            .collect();
        if layers.is_empty() {
            return Ok(());
        }
        if layers.iter().any(|&layer| !current[layer]) {
            slots.iter_mut().for_each(Slots::forget);
        }
        current
            .iter_mut()
            .enumerate()
            .for_each(|(layer, is)| *is = layers.binary_search(&layer).is_ok());
        *step += 1;

        let mut stale = [Vec::new(), Vec::new()];
        for kind in PageKind::ALL
            .into_iter()
            .filter(|&kind| layers.iter().any(|&it| model.layers[it].kv.kind == kind))
        {
            let slots = &mut slots[kind as usize];
            for run in &batch.runs {
                let cache = caches.get(run.sequence)?;
                pages_of(model, kind, run)
                    .for_each(|page| slots.keep(cache.page_stamp(kind, page), *step));
            }
            for run in &batch.runs {
                let (cache, pages) = (caches.get(run.sequence)?, pages_of(model, kind, run));
                let own = pages.clone().map(|page| {
                    let (slot, is_current) = slots.claim(cache.page_stamp(kind, page), *step);
                    // A page that the run starts has nothing in it yet.
                    if !is_current && page * PAGE_POSITIONS < run.position {
                        stale[kind as usize].push((cache.page(kind, page), slot as u32));
                    }
                    slot as u32
                });
                let (rows, position) = (run.rows.clone(), run.position);
                sequences[kind as usize].push(Sequence {
                    rows,
                    position,
                    first_page: pages.start,
                    slots: own.collect(),
                });
            }
        }
        layers.into_iter().for_each(|layer| {
            self.upload_pages(
                (model, compute),
                layer,
                &stale[model.layers[layer].kv.kind as usize],
            );
        });
        Ok(())
    }

    /// Decodes a layer's part of some `pages`, and stores each in its slot as if it had just been computed.
    fn upload_pages(
        &mut self,
        (model, compute): (&Model, &Compute),
        index: usize,
        pages: &[(&[u8], u32)],
    ) {
        let layer = &model.layers[index];
        let (Some(attention), Some(buffer)) = (layer.attention(), self.mirror.buffers[index])
        else {
            return;
        };
        let (layout, kv_heads, head_dim) =
            (head_page(attention, model.footprint.kv), attention.kv_heads, attention.head_dim);
        let (width, keys) = (kv_heads * head_dim, self.activations.journal);
        let mut floats = vec![0.0; if pages.is_empty() { 0 } else { 2 * PAGE_POSITIONS * width }];
        for &(page, slot) in pages {
            let (own_keys, own_values) = floats.split_at_mut(PAGE_POSITIONS * width);
            let rows = own_keys.chunks_mut(width).zip(own_values.chunks_mut(width)).enumerate();
            compute.pool.for_each(rows, |(position, (keys, values))| {
                let heads = page[layer.kv.offset..].chunks(layout.bytes());
                for ((head, key), value) in
                    heads.zip(keys.chunks_mut(head_dim)).zip(values.chunks_mut(head_dim))
                {
                    layout.load(head, position, key, value);
                }
            });
            self.gpu.write(keys, &floats);
            let whole =
                Sequence { rows: 0..PAGE_POSITIONS, position: 0, first_page: 0, slots: vec![slot] };
            self.gpu.store(
                buffer,
                &[whole],
                Store { keys, values: keys + PAGE_POSITIONS * width, kv_heads, head_dim },
            );
        }
    }
}
