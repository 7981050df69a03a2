//! What can draft for a model, and when its own head does.

use ganglion_model::{Architecture, Manifest};
use ganglion_plan::Plan;
use ganglion_runtime::{Draft, Routing};

use super::{demand::Demand, source::Found};
use crate::{EngineBuilder, Error, ErrorKind, Result, Tokenizer};

/// Refuses a `draft` model that cannot draft for the `target`.
pub(super) fn check_draft(
    name: &str,
    (draft, theirs): (&Architecture, &Tokenizer),
    (target, ours): (&Architecture, &Tokenizer),
) -> Result<()> {
    let cause = if theirs.0.vocab_fingerprint() != ours.0.vocab_fingerprint() {
        "its vocabulary is not the model's"
    } else if draft.is_assistant() && draft.layers_read_of(target).is_none() {
        "it is the assistant of another model"
    } else if draft.is_mixture() && draft.routes_early() != target.routes_early() {
        "only one of the two chooses its experts before attention"
    } else {
        return Ok(());
    };
    let message = format!(
        "{cause}, so it cannot draft for it: choose a smaller model of the same family, or draft by lookup"
    );
    Err(Error::new(ErrorKind::Unsupported, message).about(name))
}

/// Refuses an assistant as the model that answers.
pub(super) fn check_target(name: &str, architecture: &Architecture) -> Result<()> {
    if architecture.is_assistant() {
        let message =
            "it is an assistant, which only drafts for another model: give it to `--draft`";
        return Err(Error::new(ErrorKind::Unsupported, message).about(name));
    }
    Ok(())
}

/// How a model is to run with its drafting head.
#[derive(Debug)]
pub(crate) struct WithHead {
    /// It is not there until the model has a file.
    pub model: Option<Found>,
    pub demand: Demand,
    pub plan: Plan,
}

impl EngineBuilder {
    /// What a `model` needs with its head, if it is to draft with that. The `demand` and the `plan`
    /// are for the model without it. The `manifest` is there if it has one.
    pub(crate) fn plan_head(
        &self,
        (model, manifest): (&Found, Option<&Manifest>),
        (demand, plan): (&Demand, &Plan),
    ) -> Result<Option<WithHead>> {
        let is_asked = self.draft == Some(Some(Draft::Head));
        if !is_asked && self.draft.is_some() {
            return Ok(None);
        }
        let do_without = |cause: &str| match is_asked {
            true => {
                Err(Error::new(ErrorKind::Unsupported, format!("cannot draft by a head: {cause}")))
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
                "it does not go with a plan, a recording, sticky routing or an accelerator",
            );
        }
        let demand = Demand::new(model, manifest, None, self, demand.tokenizer)?;
        let own = demand.plan(plan.budget, self.config.flash.readers).ok().map(|(own, _)| own);
        let Some(own) = own.filter(|own| own.pins_fixed) else {
            return do_without(&format!("that needs a budget of {}", demand.needs().pinned));
        };
        let pays = own.holds_model || !plan.holds_model && !manifest.architecture.is_mixture();
        Ok((is_asked || pays).then_some(WithHead { model: None, demand, plan: own }))
    }
}
