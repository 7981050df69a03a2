//! An engine that the library runs for itself, to see how a model uses its weights.
//!
//! It keeps to the user's budget, reports no progress, and is gone before the user's engine starts.

use ganglion_model::{Manifest, Pack};

use crate::{
    Bytes, Cancel, Engine, Error, PreparedEngine, Result, Tokenizer,
    builder::Settings,
    demand::{Demand, TokenizerCost},
    progress::Watcher,
    source::Found,
};

/// Such an engine, before it is started.
pub(crate) struct Trial {
    /// Its experiment is for the caller to fill in.
    pub settings: Settings,
    tokenizer: Tokenizer,
    demand: Demand,
}

impl Trial {
    /// The little that a trial takes over from the `user`, with `own_bytes` left for the caller.
    pub fn settings(user: &Settings, context: usize, own_bytes: usize) -> Settings {
        Settings {
            context: Some(context),
            threads: user.threads,
            host: Bytes(user.host.0.saturating_add(own_bytes as u64)),
            tuning: user.tuning.clone(),
            ..Settings::default()
        }
    }

    /// Plans it from metadata.
    pub fn new(
        model: &Found,
        manifest: &Manifest,
        tokenizer: &Tokenizer,
        settings: Settings,
    ) -> Result<Self> {
        let demand =
            Demand::new(model, manifest, None, &settings, TokenizerCost::of(tokenizer, 0))?;
        Ok(Self { settings, tokenizer: tokenizer.clone(), demand })
    }

    /// The least budget that it starts in.
    pub fn least_memory(&self) -> Bytes {
        self.demand.needs().least
    }

    /// Loads the model from its `pack`.
    pub fn start(self, pack: &Pack, budget: Bytes, cancel: &Cancel) -> Result<Engine> {
        let Self { settings, tokenizer, demand } = self;
        let model = Found::Pack(pack.try_clone().map_err(Error::model)?);
        let quiet = Watcher { cancel: cancel.clone(), ..Watcher::default() };
        PreparedEngine::assessed(model, None, tokenizer, demand, budget, settings, quiet)?.load()
    }
}
