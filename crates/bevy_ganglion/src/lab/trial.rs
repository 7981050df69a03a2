//! An engine that the library runs for itself, to see how a model uses its weights.
//!
//! It keeps to the user's budget, reports no progress, and is gone before the user's engine starts.

use ganglion_flash::Options;
use ganglion_model::Manifest;

use crate::{
    Bytes, Engine, EngineBuilder, PreparedEngine, Result, Tokenizer,
    engine::builder::{
        demand::{MemoryRequirements, TokenizerCost},
        source::LocatedModel,
    },
};

/// Such an engine, before it is started.
pub(super) struct Trial {
    /// The caller adds what it wants to observe to its configuration.
    pub builder: EngineBuilder,
    tokenizer: Tokenizer,
    demand: MemoryRequirements,
}

impl Trial {
    /// A builder with the few settings that a trial inherits from `user`. `own_bytes` are reserved for the caller.
    pub fn builder(user: &EngineBuilder, context: usize, own_bytes: usize) -> EngineBuilder {
        let mut builder = Engine::builder(user.model.clone())
            .context(context)
            .no_drafts()
            .host_memory(Bytes(user.host_memory.0.saturating_add(own_bytes as u64)))
            .cancel_on(user.callbacks.cancel.clone());
        (builder.threads, builder.prefill_chunk) = (user.threads, user.prefill_chunk);
        builder.config.kernels = user.config.kernels;
        builder.config.flash = Options { simulate: None, ..user.config.flash.clone() };
        builder
    }

    /// Plans it from metadata.
    pub fn new(
        model: &LocatedModel,
        manifest: &Manifest,
        tokenizer: &Tokenizer,
        builder: EngineBuilder,
    ) -> Result<Self> {
        let cost = TokenizerCost::of(tokenizer, 0);
        let demand = MemoryRequirements::new(model, manifest, None, &builder, cost)?;
        Ok(Self { builder, tokenizer: tokenizer.clone(), demand })
    }

    /// The minimum budget that it starts in.
    pub fn least_memory(&self) -> Bytes {
        self.demand.needs().least
    }

    /// Loads the model from its file, with the default tuning.
    pub fn start(self, model: LocatedModel, budget: Bytes) -> Result<Engine> {
        let Self { builder, tokenizer, demand } = self;
        PreparedEngine::new(builder, model, None, tokenizer, demand, budget)?.start(|_, _, _| {})
    }
}
