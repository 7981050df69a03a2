//! Causal attention over a copy of the KV cache's pages. cache.wgsl has their layout.

use std::ops::Range;

use ganglion_kernels::{MAX_HEAD_DIM, PAGE_POSITIONS};

use super::{Rows, Work, settings};
use crate::{BufferId, Gpu, shaders::Shader};

/// How many queries of one KV head a workgroup takes, and how many keys it stores.
const QUERIES: usize = 4;
const STORED: usize = 64;

/// The shape of a layer's KV cache.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    /// The number of KV heads.
    pub kv_heads: usize,
    /// The length of a key, and of a value.
    pub head_dim: usize,
}

impl CacheShape {
    /// Whether the shaders support this shape.
    pub fn has_shader(self) -> bool {
        self.head_dim.is_multiple_of(2) && self.head_dim <= MAX_HEAD_DIM
    }

    /// The size in bytes of a slot, which holds one page of the KV cache.
    pub fn slot_bytes(self) -> usize {
        4 * self.kv_heads * PAGE_POSITIONS * (self.head_dim + 1)
    }
}

/// Consecutive positions of one sequence.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// The rows of the batch that hold these positions.
    pub rows: Range<usize>,
    /// The position of the first row in the sequence.
    pub position: usize,
    /// The first page that has a slot.
    pub first_page: usize,
    /// The slots of that page and those after it.
    pub slots: Vec<u32>,
}

/// The list that cache.wgsl reads.
fn list(sequences: &[Sequence]) -> impl Iterator<Item = u32> {
    let headers = sequences.iter().scan(1 + 4 * sequences.len(), |table, it| {
        let first = table.wrapping_sub(it.first_page);
        *table += it.slots.len();
        Some([it.rows.start, it.rows.len(), it.position, first])
    });
    let headers = [sequences.len()].into_iter().chain(headers.flatten()).map(|word| word as u32);
    headers.chain(sequences.iter().flat_map(|it| it.slots.iter().copied()))
}

settings! {
    /// Stores each row's keys and values at its position.
    Store {
        /// The offset of the keys.
        keys: usize,
        /// The offset of the values.
        values: usize,
        /// The number of KV heads per row.
        kv_heads: usize,
        /// The length of a head.
        head_dim: usize,
    }
}

settings! {
    /// Causal attention: each query attends to the cached positions up to its own.
    Attend {
        /// The offset of the queries.
        queries: usize,
        /// The number of query heads per row.
        heads: usize,
        /// The number of KV heads.
        kv_heads: usize,
        /// The length of a head.
        head_dim: usize,
        /// The factor that attention scores are multiplied by.
        scale: f32,
        /// The sliding window, if any: how many positions a query attends to, including its own.
        window: Option<usize>,
        /// The offset of the attention sinks, if any: one extra softmax logit per head.
        sinks: Option<usize>,
        /// The rate of a [`Temperature`](ganglion_model::Temperature), or zero.
        temperature_rate: f32,
        /// The period of that temperature.
        temperature_period: usize,
        /// The offset of the output.
        output: usize,
    }
}

impl Gpu {
    /// Stores the `sequences`' rows in a layer's `cache`.
    pub fn store(&mut self, cache: BufferId, sequences: &[Sequence], store: Store) {
        let heads = sequences.iter().map(|it| it.rows.len() * store.kv_heads);
        let work = Work::over(
            2 * heads.clone().sum::<usize>() * store.head_dim,
            heads.map(|it| it.div_ceil(STORED)).sum(),
        );
        self.dispatch((Shader::Store, Some(cache)), (Rows::dense(0), store), list(sequences), work);
    }

    /// Computes attention for the rows of `sequences`. Their keys and values must already be
    /// stored.
    pub fn attend(&mut self, cache: BufferId, sequences: &[Sequence], attend: Attend) {
        let Attend { heads, kv_heads, head_dim, window, .. } = attend;
        let groups = sequences
            .iter()
            .map(|it| (it.rows.len() * heads / kv_heads).div_ceil(QUERIES) * kv_heads)
            .sum::<usize>();
        // A workgroup takes at least a whole tile of positions.
        let seen = sequences.iter().map(|it| it.position + it.rows.len()).max().unwrap_or(0);
        let floats = groups * seen.min(window.unwrap_or(seen)).max(super::THREADS) * 2 * head_dim;
        // These are float multiply-adds, which cost four times as much as a quantized product's.
        let work = Work { groups, bytes: 0, macs: floats.saturating_mul(4 * QUERIES) };
        self.dispatch(
            (Shader::Attend, Some(cache)),
            (Rows::dense(0), attend),
            list(sequences),
            work,
        );
    }
}
