//! Choices that change the speed and never the answer.
//!
//! A policy is ordinary systems, put in a [`Stage`](crate::Stage). It only proposes: the system after
//! it checks and applies. The built-in ones see nothing that a user's cannot.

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

/// Changes to how the engine schedules: a name, and plugins for the engine's own `App`.
///
/// The built-in ones parse from their [names](Self::names), which `+` joins: `"lru+no-prefetch"`.
/// Whatever a policy leaves alone stays as the default has it.
#[derive(Clone)]
pub struct Policy {
    name: String,
    plugins: Vec<Arc<dyn Fn(&mut App) + Send + Sync>>,
    /// Whether it looks at the future, and so needs a recording.
    pub(crate) is_offline: bool,
}

impl Policy {
    /// A policy that `plugin` sets up, with [`PolicyApp::replace`](crate::PolicyApp::replace). It is called once for each
    /// engine or replay, before any cluster is spawned.
    pub fn new(name: impl Into<String>, plugin: impl Fn(&mut App) + Send + Sync + 'static) -> Self {
        Self { name: name.into(), plugins: vec![Arc::new(plugin)], is_offline: false }
    }

    /// Both policies. Where they replace the same stage, `other` does.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.name = format!("{}+{}", self.name, other.name);
        self.plugins.extend(other.plugins);
        self.is_offline |= other.is_offline;
        self
    }

    /// What it is called in reports.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Refuses a policy that only a replay can run.
    pub(crate) fn check_live(&self) -> Result<(), Error> {
        if self.is_offline { Err(Error::OfflinePolicy(self.name.clone())) } else { Ok(()) }
    }

    /// Makes the default choices for a model that may be read `by_neuron`, and then this policy's.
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
