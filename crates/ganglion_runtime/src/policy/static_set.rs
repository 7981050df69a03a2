//! A static hot set: the clusters that the first tokens used most are kept permanently.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{Heat, Pass, PolicyApp, Stage};

/// The steps that start within this many tokens are the profile.
const PROFILE_TOKENS: usize = 64;

pub(crate) fn plugin(app: &mut App) {
    app.replace(Stage::Retention, profile);
}

fn profile(pass: Pass, mut heats: Query<&mut Heat>, mut tokens: Local<usize>) -> Result {
    if pass.layer() == 0 {
        *tokens += pass.rows();
    }
    if *tokens - pass.rows() < PROFILE_TOKENS {
        for (expert, _) in (0..pass.rows()).flat_map(|row| pass.choices(row)) {
            for &cluster in pass.clusters(pass.layer(), expert) {
                heats.get_mut(cluster)?.0 += 1.0;
            }
        }
    }
    Ok(())
}
