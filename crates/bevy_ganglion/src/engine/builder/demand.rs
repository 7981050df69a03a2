//! The memory that a budget must cover, computed from the model's metadata alone.
//!
//! The runtime's requirements are a [`Workload`]. This module adds the library's: the tokenizer, a
//! trace, prompts and replies, and the page cache used when direct I/O is unavailable. Before the
//! runtime starts, the same budget must also hold a conversion and the loading of the tokenizer. None
//! of this depends on whether the model has been converted yet, so the minimum budget does not either.

use ganglion_flash::page_size;
use ganglion_model::{CONVERSION_BYTES, Manifest, ParseLimit, TOKENIZER_FACTOR};
use ganglion_plan::{Bytes, Footprint, Plan, PlanError, Workload};
use ganglion_runtime::{BUFFERS, Routing};
use ganglion_text::{TextModel, TokenIndex};
use ganglion_trace::recording::RecordingWriter;

use super::{
    drafts::{check_draft, check_target},
    source::LocatedModel,
};
use crate::{EngineBuilder, Error, ErrorKind, MemoryNeeds, Result, Scores, Tokenizer};

/// The page cache that one reader thread can hold, less a page for alignment.
const READER_CACHE_BYTES: usize = 1 << 20;
/// Without `compiler_memory`, grammars are compiled in the grammar memory. A typical one needs this much.
const MIN_COMPILER_MEMORY: Bytes = Bytes::mib(4);

/// The memory requirements of a model with a builder's settings.
#[derive(Clone, Debug)]
pub(crate) struct MemoryRequirements {
    /// Its `reserved` already includes the host's memory, the tokenizer and the trace.
    workload: Workload,
    /// The context that the minimum budget is for.
    least_context: usize,
    /// The bytes of logits in flight while a text is scored.
    logits: usize,
    /// The peak before the runtime starts.
    start: Bytes,
    pub(super) tokenizer: TokenizerCost,
}

/// What a tokenizer takes of a budget, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenizerCost {
    held: usize,
    /// The additional peak while it loads.
    loading: usize,
    /// The index of its vocabulary that grammars need.
    index: usize,
}

impl TokenizerCost {
    /// The cost of a tokenizer that was loaded from files of `file_bytes`.
    pub fn of(tokenizer: &Tokenizer, file_bytes: usize) -> Self {
        Self {
            held: tokenizer.0.heap_bytes(),
            loading: TOKENIZER_FACTOR as usize * file_bytes,
            index: TokenIndex::peak_bytes(&tokenizer.0),
        }
    }

    /// An upper estimate for a tokenizer that the budget was too small to load.
    fn estimate(loading: usize) -> Self {
        let file_bytes = loading / TOKENIZER_FACTOR as usize;
        Self { held: 2 * file_bytes, loading, index: 8 * file_bytes }
    }
}

impl MemoryRequirements {
    /// Reads a model's tokenizer, and a draft model's with its metadata.
    pub fn assess(
        (model, manifest): (&LocatedModel, &Manifest),
        draft: Option<&LocatedModel>,
        settings: &EngineBuilder,
        limit: ParseLimit,
    ) -> Result<(Self, Tokenizer)> {
        check_target(model.name(), &manifest.architecture)?;
        settings.check_plan(manifest, model.file())?;
        let demand = |cost| Self::new(model, manifest, draft, settings, cost);
        let (tokenizer, file_bytes) = match model.text_files(limit) {
            Err(error @ ganglion_model::Error::OverBudget { needed, .. }) => {
                let demand = demand(TokenizerCost::estimate(needed as usize))?;
                let (least, refusal) = (demand.needs().least, demand.refusal(Bytes(limit.budget)));
                let message = format!("{refusal}. That is an estimate, since {error}");
                return Err(Error::new(ErrorKind::BudgetTooSmall { least }, message));
            }
            files => model.load_tokenizer(files.map_err(Error::model)?)?,
        };
        let mut cost = TokenizerCost::of(&tokenizer, file_bytes);
        if let Some(draft) = draft {
            let (theirs, file_bytes) = draft.tokenizer(limit)?;
            let target = (&manifest.architecture, &tokenizer);
            check_draft(draft.name(), (&draft.manifest()?.architecture, &theirs), target)?;
            let theirs = TokenizerCost::of(&theirs, file_bytes);
            cost.loading = cost.loading.max(theirs.loading + theirs.held);
        }
        Ok((demand(cost)?, tokenizer))
    }

    /// Like `assess`, for when the tokenizers' cost is already known.
    pub fn new(
        model: &LocatedModel,
        manifest: &Manifest,
        draft: Option<&LocatedModel>,
        settings: &EngineBuilder,
        tokenizer: TokenizerCost,
    ) -> Result<Self> {
        let TokenizerCost { held, loading, index } = tokenizer;
        let workload_of = |model: &LocatedModel, manifest: &Manifest, keeps_routes| {
            let footprint = match model.file() {
                Some(file) => Footprint::of_file(file, settings.kv_cache),
                None => Footprint::of_manifest(manifest, settings.kv_cache),
            };
            let footprint = footprint.keeping_routes(&manifest.architecture, keeps_routes);
            Workload::new(manifest, footprint, BUFFERS)
        };
        let mut workload = workload_of(model, manifest, settings.config.routing != Routing::Exact);
        if let Some(draft) = draft {
            workload = workload.with_draft_model(workload_of(draft, &draft.manifest()?, false));
        }
        workload.context = settings.context;
        workload.threads = settings.threads;
        workload.dense = settings.dense_request();
        let lent = if settings.compiler_memory.is_some() { Bytes(0) } else { MIN_COMPILER_MEMORY };
        workload.headroom =
            settings.grammar_memory.map_or(Bytes(0), |kept| sum([kept.max(lent), index.into()]));
        workload.reserved = sum([
            settings.host_memory,
            settings
                .prompt_cache
                .as_ref()
                .map_or(0, |_| ganglion_runtime::PromptCacheOptions::MEMORY)
                .into(),
            settings.compiler_memory.unwrap_or_default(),
            held.into(),
            settings.trace_memory.unwrap_or_default(),
            settings.config.record.as_ref().map_or(0, |_| RecordingWriter::MEMORY_BYTES).into(),
        ]);

        let passing = Bytes(CONVERSION_BYTES).max(loading.into());
        let least_context = least_context(&workload).map_err(|it| settings.plan_error(it))?;
        Ok(Self {
            workload,
            least_context,
            // One being written, one being read, and those that wait between.
            logits: (Scores::QUEUE + 2) * manifest.architecture.vocab * size_of::<f32>(),
            start: whole_mib(sum([settings.host_memory, held.into(), passing])),
            tokenizer,
        })
    }

    pub fn set_threads(&mut self, threads: usize) {
        self.workload.threads = threads;
    }

    /// The minimum budget, and where it goes.
    pub fn needs(&self) -> MemoryNeeds {
        let workload = self.workload(1, 0);
        let least = workload.least_memory().max(self.start);
        let parts = workload.breakdown();
        let named = sum([parts.fixed, parts.kv_cache, parts.cache]);
        MemoryNeeds {
            least,
            pinned: workload.pinning_memory().max(least),
            context: self.least_context,
            whole_model: workload.whole_model_memory().max(least),
            fixed_weights: parts.fixed,
            kv_cache: parts.kv_cache,
            streaming: parts.cache,
            other: Bytes(least.0.saturating_sub(named.0)),
        }
    }

    /// Divides `budget`, reserving page cache for as many of the `readers` as it can afford, and returns that
    /// number with the plan. With direct I/O no page cache is needed, and the caller passes 0.
    pub fn plan(&self, budget: Bytes, readers: usize) -> Result<(Plan, usize), PlanError> {
        let MemoryNeeds { least, pinned, .. } = self.needs();
        if budget < least {
            return Err(self.refusal(budget));
        }
        // Never unpin fixed weights to make room for more readers.
        let floor = if budget < pinned { Workload::least_memory } else { Workload::pinning_memory };
        let affordable = |&readers: &usize| floor(&self.workload(readers, 0)) <= budget;
        let readers = (0..=readers).rfind(affordable).unwrap_or(0);
        Ok((self.divide(budget, readers)?, readers))
    }

    fn refusal(&self, budget: Bytes) -> PlanError {
        let MemoryNeeds { least, pinned, context, .. } = self.needs();
        PlanError::BudgetTooSmall { budget, least, pinned, context }
    }

    /// Records, after loading, whether an accelerator's library is in memory. If so, every later budget
    /// must include it. If not, later budgets reserve nothing for an accelerator.
    pub fn settle_dense(&mut self, holds_library: bool) {
        self.workload.dense = self.workload.dense.filter(|_| holds_library);
        self.workload.dense.iter_mut().for_each(|dense| dense.is_open = true);
    }

    /// Divides a new budget for a running engine. An explicitly set context shrinks if it does not fit.
    pub fn replan(&self, budget: Bytes, readers: usize) -> Result<Plan> {
        self.divide(budget, readers).map_err(Error::plan).or_else(|refusal| {
            let mut loose = self.clone();
            loose.workload.context = None;
            loose.least_context = least_context(&loose.workload).map_err(Error::plan)?;
            if loose.least_context >= self.least_context {
                return Err(refusal);
            }
            let mut plan = loose.divide(budget, readers).map_err(Error::plan)?;
            plan.context = plan.context.min(self.least_context);
            Ok(plan)
        })
    }

    fn divide(&self, budget: Bytes, readers: usize) -> Result<Plan, PlanError> {
        let rough = self.workload(readers, 0).plan(budget)?;
        // A context that the budget chose is known only now, and its prompts need room too.
        let exact = self.workload(readers, rough.context).plan(budget).ok();
        let mut plan = exact.filter(|exact| exact.pins_fixed == rough.pins_fixed).unwrap_or(rough);
        // Report the same figure that a newly built engine would.
        plan.pinning_budget = self.needs().pinned;
        Ok(plan)
    }

    fn workload(&self, readers: usize, context: usize) -> Workload {
        let mut workload = self.workload.clone();
        let text = TextModel::prompt_memory(context.max(self.least_context));
        let page_cache = readers * (READER_CACHE_BYTES + page_size());
        workload.reserved =
            sum([workload.reserved, text.max(self.logits).into(), page_cache.into()]);
        workload
    }
}

/// The context that the minimum budget for `workload` holds.
fn least_context(workload: &Workload) -> Result<usize, PlanError> {
    match workload.plan(Bytes(0)) {
        Err(PlanError::BudgetTooSmall { context, .. }) => Ok(context),
        other => Ok(other?.context),
    }
}

/// Rejects a budget that cannot hold a conversion and the tokenizer that is checked before it.
pub(crate) fn check_conversion(budget: Bytes, host: Bytes, text_bytes: usize) -> Result<()> {
    let passing =
        Bytes(CONVERSION_BYTES).max(((TOKENIZER_FACTOR as usize + 1) * text_bytes).into());
    let least = whole_mib(sum([host, passing]));
    if budget < least {
        let message = format!(
            "a memory budget of {budget} is too small: converting this model needs at least {least}"
        );
        return Err(Error::new(ErrorKind::BudgetTooSmall { least }, message));
    }
    Ok(())
}

fn sum<const N: usize>(parts: [Bytes; N]) -> Bytes {
    Bytes(parts.iter().fold(0, |sum, part| sum.saturating_add(part.0)))
}

fn whole_mib(bytes: Bytes) -> Bytes {
    Bytes::mib(bytes.0.div_ceil(1 << 20))
}
