//! The policies that the default is compared with, and the names of all the built-in ones.
//!
//! Each is a plugin that uses only what a user's policy can. The exceptions are `belady`, which sees
//! a recording's future, and `mmap`, which bypasses the budget.

pub(crate) mod mmap;
mod overlap;
mod sparse;

use std::str::FromStr;

use bevy_app::App;

use crate::{
    Policy, PolicyApp, Reading, Stage,
    policy::{forecast, frequency, layer_lru, look_ahead, lru, s3_fifo, static_set},
    replay::belady,
};

const BELADY: &str = "belady";
const BUILT_IN: [(&str, fn(&mut App)); 20] = [
    ("default", |_| {}),
    ("forecast", forecast::plugin),
    ("lru", lru::plugin),
    ("layer-lru", layer_lru::plugin),
    ("frequency", frequency::plugin),
    ("s3-fifo", s3_fifo::plugin),
    ("static", static_set::plugin),
    (BELADY, optimum),
    ("look-ahead", look_ahead::plugin),
    ("no-prefetch", |app| _ = app.replace(Stage::Prefetch, || {})),
    ("blocking", overlap::blocking),
    ("matrix-overlap", overlap::by_matrix),
    ("by-neuron", |app| sparse::read_as(app, Reading::Bundles)),
    ("by-cluster", |app| sparse::read_as(app, Reading::Cluster)),
    ("gate-first", |app| sparse::read_as(app, Reading::GateFirst)),
    ("unbundled", |app| sparse::read_as(app, Reading::Rows)),
    ("no-cache", sparse::no_cache),
    ("sparse-only", sparse::sparse_only),
    ("llm-in-a-flash", sparse::llm_in_a_flash),
    ("mmap", mmap::plugin),
];

/// With a predictor, the optimum has the whole cache for single neurons, and reads only those.
fn optimum(app: &mut App) {
    belady::plugin(app);
    sparse::read_as(app, Reading::Bundles);
    app.replace(Stage::Segments, sparse::only_neurons);
}

impl Policy {
    /// The names of the built-in policies.
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.into_iter().map(|(name, _)| name)
    }
}

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(names: &str) -> Result<Self, UnknownPolicy> {
        let find = |given: &str| {
            let spelling = given.trim().to_lowercase().replace('_', "-");
            let found = BUILT_IN.into_iter().find(|(name, _)| *name == spelling);
            let (name, plugin) = found.ok_or_else(|| UnknownPolicy(given.into()))?;
            let mut policy = Self::new(name, plugin);
            policy.is_offline = name == BELADY;
            Ok(policy)
        };
        let (first, rest) = names.split_once('+').map_or((names, None), |(a, b)| (a, Some(b)));
        let mut others = rest.into_iter().flat_map(|rest| rest.split('+'));
        others.try_fold(find(first)?, |policy, name| Ok(policy.and(find(name)?)))
    }
}

/// The error from parsing a name that is not a built-in [`Policy`].
#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
#[error("there is no policy called {0:?}: choose from {all}", all = Policy::names().collect::<Vec<_>>().join(", "))]
pub struct UnknownPolicy(String);
