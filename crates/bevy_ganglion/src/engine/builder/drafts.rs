//! Speculative decoding: which models can be a draft model, and when the model's own MTP head is used.

use ganglion_model::{Architecture, Manifest};
use ganglion_plan::Plan;
use ganglion_runtime::{Draft, Routing};

use super::{demand::MemoryRequirements, source::LocatedModel};
use crate::{EngineBuilder, Error, ErrorKind, Result, Tokenizer};

/// Rejects a `draft` model that cannot draft for the `target`.
pub(super) fn check_draft(
    name: &str,
    (draft, theirs): (&Architecture, &Tokenizer),
    (target, ours): (&Architecture, &Tokenizer),
) -> Result<()> {
    let cause = if theirs.0.vocab_fingerprint() != ours.0.vocab_fingerprint() {
        "its vocabulary is not the main model's"
    } else if draft.is_assistant() && draft.layers_read_of(target).is_none() {
        "it is the assistant of another model"
    } else if draft.is_mixture() && draft.routes_early() != target.routes_early() {
        "it and the main model differ in whether experts are routed before attention"
    } else {
        return Ok(());
    };
    let message = format!(
        "{cause}, so it cannot be the draft model: choose a smaller model of the same family, or \
         use n-gram lookup"
    );
    Err(Error::new(ErrorKind::Unsupported, message).about(name))
}

/// Rejects an assistant (a draft model that reads another model's KV cache) as the main model.
pub(super) fn check_target(name: &str, architecture: &Architecture) -> Result<()> {
    if architecture.is_assistant() {
        let message = "this is an assistant model, which only drafts for another model: pass it as \
             the draft model (`--draft` or `EngineBuilder::draft_model`)";
        return Err(Error::new(ErrorKind::Unsupported, message).about(name));
    }
    Ok(())
}

/// The memory requirements and plan of a model that uses its MTP head.
#[derive(Debug)]
pub(crate) struct WithHead {
    /// The model with its head. `None` until it has been converted.
    pub model: Option<LocatedModel>,
    pub demand: MemoryRequirements,
    pub plan: Plan,
}

impl EngineBuilder {
    /// Plans `model` with its MTP head, or returns `None` if the head is not to be used. `demand` and `plan` are
    /// for the model without the head. `manifest` includes the head, and is `None` if there is none.
    pub(crate) fn plan_head(
        &self,
        (model, manifest): (&LocatedModel, Option<&Manifest>),
        (demand, plan): (&MemoryRequirements, &Plan),
    ) -> Result<Option<WithHead>> {
        let is_asked = self.draft == Some(Some(Draft::Head));
        if !is_asked && self.draft.is_some() {
            return Ok(None);
        }
        let do_without = |cause: &str| match is_asked {
            true => {
                Err(Error::new(ErrorKind::Unsupported, format!("cannot use an MTP head: {cause}")))
            }
            false => Ok(None),
        };
        let Some(manifest) = manifest else { return do_without("the model's file has none") };
        if self.plan.is_some()
            || self.config.record.is_some()
            || self.config.routing != Routing::Exact
            || self.dense_request().is_some()
        {
            return do_without(
                "it cannot be combined with a plan, a recording, sticky routing or an accelerator",
            );
        }
        let demand = MemoryRequirements::new(model, manifest, None, self, demand.tokenizer)?;
        let own = demand.plan(plan.budget, self.config.flash.readers).ok().map(|(own, _)| own);
        let Some(own) = own.filter(|own| own.pins_fixed) else {
            return do_without(&format!("it needs a memory budget of {}", demand.needs().pinned));
        };
        let pays = own.holds_model || !plan.holds_model && !manifest.architecture.is_mixture();
        Ok((is_asked || pays).then_some(WithHead { model: None, demand, plan: own }))
    }
}
