//! A [`Workload`]: its minimum budget, and its [`Plan`] for any larger one.

use ganglion_flash::Arena;
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_model::Manifest;
use thiserror::Error;

use crate::{
    Bytes, DenseDevice, DenseFootprint, DensePlan, DenseRequest, Footprint, MAX_DRAFT, Plan, Shape,
    Tuning, Widths, plan::MIN_CONTEXT,
};

/// The ECS world and the I/O queues.
const ENGINE_BYTES: usize = 3 << 19;
/// What a thread touches of its stack and its allocator's arena.
const THREAD_BYTES: usize = 192 << 10;
/// The budget divided by this is left for page tables, which a cgroup counts.
const KERNEL_SHARE: usize = 400;

/// Functions that give the bytes which the runtime allocates besides weights and KV caches. The runtime
/// derives them from the same declarations that it allocates from.
#[derive(Clone, Copy, Debug)]
pub struct BufferSizes {
    /// The activations of one step.
    pub step: fn(&Widths, Shape) -> usize,
    /// The buffers that live as long as the engine, given its number of threads.
    pub engine: fn(&Widths, usize) -> usize,
    /// The records that live as long as a model is loaded.
    pub model: fn(&Manifest, &Footprint) -> usize,
}

/// A model, with the context, threads and other needs that a budget must cover.
#[derive(Clone, Debug)]
pub struct Workload {
    model: Footprint,
    draft: Option<Footprint>,
    accelerated: DenseFootprint,
    widths: Widths,
    buffers: BufferSizes,
    /// [`BufferSizes::model`], for the models together.
    records: usize,
    longest_context: usize,
    /// The context in tokens. `None` is as long as the model and the budget allow.
    pub context: Option<usize>,
    /// The number of threads that compute.
    pub threads: usize,
    /// What the budget must cover besides the runtime: the tokenizer, a trace, the process itself.
    pub reserved: Bytes,
    /// Extra room in the pool, beyond what any context needs, for the grammars of constrained decoding.
    pub headroom: Bytes,
    /// The accelerator for the dense queue, if one is wanted. It takes only memory above the minimum budget.
    pub dense: Option<DenseRequest>,
}

/// Why a workload cannot be planned.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlanError {
    /// The budget is below [`Workload::least_memory`].
    #[error(
        "a memory budget of {budget} is too small: with a context of {context} tokens this model needs at least {least}{}",
        if pinned > least { format!(", and {pinned} to keep in memory the weights that every token needs") } else { String::new() }
    )]
    BudgetTooSmall {
        /// The budget that was given.
        budget: Bytes,
        /// The minimum budget.
        least: Bytes,
        /// The minimum budget that keeps the fixed weights in memory.
        pinned: Bytes,
        /// The context that was planned for.
        context: usize,
    },
    /// The context is empty, or longer than the model's.
    #[error("a context of {asked} tokens is out of range: this model takes from 1 to {longest}")]
    Context {
        /// The context that was asked for.
        asked: usize,
        /// The model's maximum context.
        longest: usize,
    },
}

/// The parts of the minimum budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Breakdown {
    /// The room that attention, routers and the output matrix stream through, and any draft model.
    pub fixed: Bytes,
    /// The KV cache when the context is full, with any recurrent state.
    pub kv_cache: Bytes,
    /// The minimum cache that clusters can stream through.
    pub cache: Bytes,
    /// Activations, threads, the engine's own state and [`Workload::reserved`].
    pub other: Bytes,
}

impl Workload {
    /// A workload for the model of `manifest`, whose footprint is `model`, on one thread.
    pub fn new(manifest: &Manifest, model: Footprint, buffers: BufferSizes) -> Self {
        let widths = Widths::of(manifest);
        let longest_context = manifest.architecture.context;
        Self {
            records: (buffers.model)(manifest, &model),
            model,
            draft: None,
            accelerated: DenseFootprint::of(manifest),
            widths,
            buffers,
            longest_context,
            context: None,
            threads: 1,
            reserved: Bytes(0),
            headroom: Bytes(0),
            dense: None,
        }
    }

    /// Adds the model of another workload as a draft model, which is held in memory whole.
    #[must_use]
    pub fn with_draft_model(self, draft: Self) -> Self {
        Self {
            draft: Some(draft.model),
            widths: self.widths.max(draft.widths),
            records: self.records + draft.records,
            ..self
        }
    }

    /// Splits the minimum budget into its parts.
    pub fn breakdown(&self) -> Breakdown {
        Breakdown {
            fixed: self.fixed().into(),
            kv_cache: self.kv_cache(self.least_context()).into(),
            cache: self.model.least_cache().into(),
            other: self.overhead().saturating_add(self.step_bytes(&self.widths)).into(),
        }
    }

    /// The minimum budget that [`plan`](Self::plan) accepts, in whole mebibytes.
    pub fn least_memory(&self) -> Bytes {
        budget_for(self.least_usable())
    }

    /// The minimum budget that keeps the fixed weights in memory, in whole mebibytes.
    pub fn pinning_memory(&self) -> Bytes {
        budget_for(self.least_usable().saturating_add(self.model.unpinned()))
    }

    /// The minimum budget with which no weight is read after loading, in whole mebibytes.
    pub fn whole_model_memory(&self) -> Bytes {
        let snapshots = self.models().map(|model| model.snapshot(self.least_context()));
        let snapshots = snapshots.fold(0, usize::saturating_add);
        budget_for(
            self.least_usable()
                .saturating_add(self.model.unpinned() + self.left_on_flash())
                .saturating_add(snapshots),
        )
    }

    /// Divides `budget` into a [`Plan`] with the default tuning.
    ///
    /// # Errors
    ///
    /// If the budget is too small, or the context is out of the model's range.
    pub fn plan(&self, budget: Bytes) -> Result<Plan, PlanError> {
        let (least, longest, least_context) =
            (self.least_memory(), self.longest_context, self.least_context());
        if !(1..=longest).contains(&least_context) {
            return Err(PlanError::Context { asked: least_context, longest });
        }
        let pinned = self.pinning_memory();
        if budget < least {
            return Err(PlanError::BudgetTooSmall {
                budget,
                least,
                pinned,
                context: least_context,
            });
        }
        let usable = budget.to_usize() - budget.to_usize() / KERNEL_SHARE;
        let mut pool = usable - self.fixed() - self.overhead() + self.headroom.to_usize();
        // Everything else stays at its minimum until the fixed weights are pinned.
        let spare = (usable - self.least_usable()).checked_sub(self.model.unpinned());
        let pins_fixed = spare.is_some();
        pool -= if pins_fixed { self.model.unpinned() } else { 0 };
        let spare = spare.unwrap_or(0);
        let (dense, widths) = self.plan_dense(spare);
        let taken = dense.map_or(0, |it| it.library + it.sessions) - self.library_bytes();
        pool -= taken;
        let spare = spare - taken - self.extra_step_bytes(widths);
        let holds_table = pins_fixed && spare >= self.left_on_flash();
        // Memory that a larger budget would give to the table is not promised to the context, so
        // that raising a budget never shortens it.
        let spare = if holds_table {
            pool -= self.model.table;
            spare - self.model.table
        } else {
            spare.min(self.left_on_flash() - self.model.table)
        };
        let decode = self.decode();
        Ok(Plan {
            budget,
            pool,
            context: self.context.unwrap_or_else(|| self.context_within(spare)),
            threads: self.threads.max(1),
            kv: self.model.kv,
            widths,
            decode,
            holds_table,
            pins_fixed,
            pinning_budget: pinned,
            holds_model: pins_fixed && pool - self.step_bytes(&widths) >= self.model.whole_cache(),
            step_bytes: self.buffers.step,
            dense,
            tuning: Tuning::usual(&self.widths),
        })
    }

    /// The longest context whose KV cache takes at most `spare` bytes more than that of the minimum context.
    fn context_within(&self, spare: usize) -> usize {
        let room = self.kv_cache(self.least_context()).saturating_add(spare);
        let pages = |positions: usize| positions.div_ceil(PAGE_POSITIONS);
        let (mut good, mut bad) = (pages(self.least_context()), pages(self.longest_context) + 1);
        while good + 1 < bad {
            let middle = good.midpoint(bad);
            let fits = self.kv_cache(middle * PAGE_POSITIONS) <= room;
            *(if fits { &mut good } else { &mut bad }) = middle;
        }
        self.longest_context.min(good * PAGE_POSITIONS)
    }

    /// An accelerator's part of the `spare` bytes, and the widths of the activations with it.
    fn plan_dense(&self, spare: usize) -> (Option<DensePlan>, Widths) {
        let accelerated = self.dense.is_some_and(|it| it.device != DenseDevice::Gpu);
        let widths = Widths { accelerated, ..self.widths };
        let caches =
            self.model.kv_pages(self.context.unwrap_or(self.longest_context)).saturating_mul(2);
        let whole = self.model.whole().saturating_add(caches);
        let spare = spare.saturating_sub(self.extra_step_bytes(widths));
        let dense = self.dense.map(|dense| dense.plan((&self.accelerated, whole), spare));
        (dense, if dense.is_some_and(|dense| dense.sessions > 0) { widths } else { self.widths })
    }

    /// How much more decoding takes with these `widths` than with the model's own.
    fn extra_step_bytes(&self, widths: Widths) -> usize {
        self.step_bytes(&widths) - self.step_bytes(&self.widths)
    }

    fn step_bytes(&self, widths: &Widths) -> usize {
        (self.buffers.step)(widths, self.decode())
    }

    fn library_bytes(&self) -> usize {
        self.dense.map_or(0, DenseRequest::least_bytes)
    }

    fn least_context(&self) -> usize {
        self.context.unwrap_or(MIN_CONTEXT.min(self.longest_context))
    }

    fn least_usable(&self) -> usize {
        let Breakdown { fixed, kv_cache, cache, other } = self.breakdown();
        [fixed, kv_cache, cache, other]
            .into_iter()
            .map(Bytes::to_usize)
            .fold(0, usize::saturating_add)
    }

    /// The size of the table and the clusters that do not fit in the minimum budget.
    fn left_on_flash(&self) -> usize {
        self.model.table + self.model.whole_cache() - self.model.least_cache()
    }

    /// The shape that is always allocated. Prompt lookup borrows memory for its extra logits, so it
    /// adds nothing to the minimum budget.
    fn decode(&self) -> Shape {
        Shape { rows: MAX_DRAFT + 1, outputs: if self.draft.is_some() { MAX_DRAFT + 1 } else { 1 } }
    }

    fn fixed(&self) -> usize {
        self.model.least_fixed + self.draft.as_ref().map_or(0, Footprint::whole)
    }

    fn kv_cache(&self, positions: usize) -> usize {
        self.models().map(|model| model.kv_cache(positions)).fold(0, usize::saturating_add)
    }

    fn models(&self) -> impl Iterator<Item = &Footprint> {
        [&self.model].into_iter().chain(&self.draft)
    }

    fn overhead(&self) -> usize {
        let threads = self.threads.max(1);
        (ENGINE_BYTES + Arena::SLACK_BYTES + self.records + self.library_bytes())
            .saturating_add((self.buffers.engine)(&self.widths, threads))
            .saturating_add(THREAD_BYTES.saturating_mul(threads))
            .saturating_add(self.reserved.to_usize())
            .saturating_add(self.headroom.to_usize())
    }
}

/// The minimum budget, in whole mebibytes, that leaves `usable` bytes after the kernel's share.
fn budget_for(usable: usize) -> Bytes {
    Bytes::mib(usable.saturating_add(usable.div_ceil(KERNEL_SHARE - 1)).div_ceil(1 << 20) as u64)
}
