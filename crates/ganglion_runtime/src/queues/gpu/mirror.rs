//! The GPU's copy of the KV cache.
//!
//! The CPU's pages stay authoritative, so sharing, saving and recovering from a GPU failure need no extra
//! work. A slot here is a copy of one version of one page. Pages that a step needs are uploaded if they are
//! missing.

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
    /// What each layer's buffer has in each slot.
    versions: Vec<Vec<Option<PageStamp>>>,
    /// Those that attend on the GPU in this step.
    layers: Vec<usize>,
    step: u64,
}

/// The slots of one kind of page.
#[derive(Default)]
struct Slots {
    /// Each one's page, and the step that last used it.
    all: Vec<(Option<u64>, u64)>,
    by_page: HashMap<u64, usize>,
    /// Where the search for one to reuse goes on.
    hand: usize,
}

impl Slots {
    /// The slot for a page in this `step`.
    fn claim(&mut self, stamp: PageStamp, step: u64) -> usize {
        let slot = self.by_page.get(&stamp.page).copied().unwrap_or_else(|| {
            while self.all[self.hand].1 == step {
                self.hand = (self.hand + 1) % self.all.len();
            }
            self.all[self.hand].0.map(|old| self.by_page.remove(&old));
            self.by_page.insert(stamp.page, self.hand);
            let slot = self.hand;
            self.hand = (slot + 1) % self.all.len();
            slot
        });
        self.all[slot] = (Some(stamp.page), step);
        slot
    }

    /// Keeps a page's slot from being reused in this `step`.
    fn keep(&mut self, stamp: PageStamp, step: u64) {
        self.by_page.get(&stamp.page).into_iter().for_each(|&slot| self.all[slot].1 = step);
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
            versions: model
                .layers
                .iter()
                .map(|it| vec![None; pages[it.kv.kind as usize]])
                .collect(),
            ..Self::default()
        }
    }

    /// Whether it has room for all the pages of one `kind` that a `batch` needs.
    pub fn has_room(&self, model: &Model, kind: PageKind, batch: &Batch) -> bool {
        batch.runs.iter().map(|run| pages_of(model, kind, run).len()).sum::<usize>()
            <= self.slots[kind as usize].all.len()
    }

    /// Notes that the step's keys and values are now in the CPU's pages too.
    pub fn settle(&mut self, model: &Model, batch: &Batch, caches: &Query<&KvCache>) -> Result {
        for kind in PageKind::ALL {
            for (run, _) in batch
                .runs
                .iter()
                .zip(&self.sequences[kind as usize])
                .filter(|(_, it)| !it.slots.is_empty())
            {
                let cache = caches.get(run.sequence)?;
                for page in cache.next_pages(run.rows.len()) {
                    let stamp = cache.page_stamp(kind, page);
                    let slot = self.slots[kind as usize].claim(stamp, self.step);
                    for &layer in self.layers.iter().filter(|&&it| model.layers[it].kv.kind == kind)
                    {
                        self.versions[layer][slot] = Some(stamp);
                    }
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
        let Mirror { buffers, sequences, slots, layers, step, .. } = &mut self.mirror;
        sequences.iter_mut().for_each(Vec::clear);
        *layers = (0..buffers.len())
            .filter(|&it| buffers[it].is_some() && batch.on_gpu_at(it).mixer)
            .collect();
        if layers.is_empty() {
            return Ok(());
        }
        *step += 1;

        let mut needed = [Vec::new(), Vec::new()];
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
                    let stamp = cache.page_stamp(kind, page);
                    let slot = slots.claim(stamp, *step);
                    // A page that the run starts has nothing in it yet.
                    let bytes =
                        (page * PAGE_POSITIONS < run.position).then(|| cache.page(kind, page));
                    needed[kind as usize].push((bytes, stamp, slot));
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
        for layer in layers.clone() {
            let versions = &mut self.mirror.versions[layer];
            let stale: Vec<_> = needed[model.layers[layer].kv.kind as usize]
                .iter()
                .filter(|&&(_, stamp, slot)| versions[slot].replace(stamp) != Some(stamp))
                .filter_map(|&(bytes, _, slot)| Some((bytes?, slot as u32)))
                .collect();
            self.upload_pages((model, compute), layer, &stale);
        }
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
