//! Scheduling policies, which change speed but never the output.
//!
//! A policy is a set of ordinary systems, each put in a [`Stage`](crate::Stage). It only makes proposals,
//! which the engine validates and applies. The built-in policies see nothing that a user's cannot.

pub(crate) mod census;
mod clock;
mod firing;
pub(crate) mod forecast;
pub(crate) mod frequency;
pub(crate) mod layer_lru;
pub(crate) mod look_ahead;
pub(crate) mod lru;
mod pass;
pub(crate) mod s3_fifo;
pub(crate) mod static_set;

use std::{fmt, sync::Arc};

use bevy_app::App;
pub use pass::Pass;
pub(crate) use pass::Playback;

use crate::{error::Error, stage::TracedStages, step::Tracer};

/// A named set of changes to how the engine caches, prefetches and reads weights.
///
/// It consists of plugins for the engine's own `App`. Built-in policies parse from their
/// [names](Self::names), joined by `+`: `"lru+no-prefetch"`. Stages that a policy does not replace keep their
/// defaults.
#[derive(Clone)]
pub struct Policy {
    name: String,
    plugins: Vec<Arc<dyn Fn(&mut App) + Send + Sync>>,
    /// Whether it needs to know future accesses, and so only works in a replay.
    pub(crate) is_offline: bool,
}

impl Policy {
    /// Creates a policy from a `plugin` that calls [`PolicyApp::replace`](crate::PolicyApp::replace). The
    /// plugin runs once per engine or replay, before any cluster is spawned.
    pub fn new(name: impl Into<String>, plugin: impl Fn(&mut App) + Send + Sync + 'static) -> Self {
        Self { name: name.into(), plugins: vec![Arc::new(plugin)], is_offline: false }
    }

    /// Combines two policies. If both replace the same stage, `other` wins.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.name = format!("{}+{}", self.name, other.name);
        self.plugins.extend(other.plugins);
        self.is_offline |= other.is_offline;
        self
    }

    /// The policy's name, as shown in reports.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns an error if the policy only works in a replay.
    pub(crate) fn check_live(&self) -> Result<(), Error> {
        if self.is_offline { Err(Error::OfflinePolicy(self.name.clone())) } else { Ok(()) }
    }

    /// Installs the default stages, which differ for a model that is read `by_neuron`, and then this policy's.
    pub(crate) fn build(&self, app: &mut App, by_neuron: bool) {
        if by_neuron {
            firing::plugin(app);
            clock::plugin(app);
        } else {
            forecast::plugin(app);
            look_ahead::plugin(app);
        }
        if app.world().resource::<Tracer>().0.is_on() {
            app.insert_resource(TracedStages);
        }
        self.plugins.iter().for_each(|plugin| plugin(app));
        app.finish();
        app.cleanup();
        app.world_mut().remove_resource::<TracedStages>();
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::new("default", |_| {})
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy").field(&self.name).finish()
    }
}
