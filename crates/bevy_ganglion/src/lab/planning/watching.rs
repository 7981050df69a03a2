//! Measuring a model's activation profile while it generates text.
//!
//! What a cache can reuse depends on how alike neighbouring tokens are, so the text is the model's
//! own. A [`Trial`] writes it.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use ganglion_plan::{ActivationProfile, ActivationRecorder};

use crate::{Bytes, ErrorKind, PreparedEngine, Request, Result, Routing, lab::trial::Trial};

const PROMPT: &str = "Explain how a city gets its drinking water, and then tell a story about it.";
/// The reply runs to `MAX_TOKENS`, but stops early once it has `MIN_TOKENS` and `TIME` has passed.
const MAX_TOKENS: usize = 256;
const MIN_TOKENS: usize = 48;
const TIME: Duration = Duration::from_secs(12);
/// Shorter than the minimum default context, which leaves the census room in a tight budget.
const CONTEXT: usize = 384;

/// Returns `None` if the budget has no room for a census, or the context none for a reply.
pub(super) fn watch(
    prepared: &PreparedEngine,
    budget: Bytes,
    routing: Routing,
) -> Result<Option<ActivationProfile>> {
    let PreparedEngine { builder: user, tokenizer, model, .. } = prepared;
    let (manifest, by_neuron) =
        (model.converted().manifest(), user.config.reads_neurons(model.converted()));
    let context = CONTEXT.min(manifest.architecture.context);
    let builder = Trial::builder(user, context, ActivationRecorder::bytes(manifest, by_neuron));
    let builder = builder.kv_cache(user.kv_cache).trained_predictor(user.config.trained_predictor);
    let mut trial = Trial::new(model, manifest, tokenizer, builder.routing(routing))?;
    if budget < trial.least_memory() {
        return Ok(None);
    }
    let census = Arc::new(Mutex::new(ActivationRecorder::new(manifest, by_neuron)));
    trial.builder.config.census = Some(Arc::clone(&census));
    let engine = trial.start(model.reopen()?, budget)?;

    let request =
        if tokenizer.has_template() { Request::user(PROMPT) } else { Request::raw(PROMPT) };
    let reply = match engine.generate(request.max_tokens(MAX_TOKENS).ignore_end(true)) {
        Err(error) if matches!(error.kind(), ErrorKind::PromptTooLong { .. }) => return Ok(None),
        reply => reply?,
    };
    let start = Instant::now();
    for (count, piece) in reply.enumerate() {
        piece?;
        user.callbacks.check_cancelled()?;
        if count >= MIN_TOKENS && start.elapsed() > TIME {
            break;
        }
    }
    drop(engine);
    Ok(census.lock().unwrap_or_else(PoisonError::into_inner).profile())
}
