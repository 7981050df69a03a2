//! Decayed frequency: keep what has been used most, with every count halved every 32 tokens.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{Heat, Pass, PolicyApp, Stage};

const HALF_LIFE: usize = 32;

pub(crate) fn plugin(app: &mut App) {
    app.replace(Stage::Retention, count_uses);
}

fn count_uses(pass: Pass, mut heats: Query<&mut Heat>, mut tokens: Local<usize>) -> Result {
    if pass.layer() == 0 {
        *tokens += pass.rows();
    }
    // What a use is worth by the end of this step, if it came `age` tokens before that.
    let worth =
        |age: usize| 0.5_f64.powi((*tokens / HALF_LIFE - (*tokens - age) / HALF_LIFE) as i32);
    let kept = worth(pass.rows());
    if pass.layer() == 0 && kept < 1.0 {
        heats.iter_mut().for_each(|mut heat| heat.0 *= kept);
    }
    for row in 0..pass.rows() {
        for (expert, _) in pass.choices(row) {
            for &cluster in pass.clusters(pass.layer(), expert) {
                heats.get_mut(cluster)?.0 += worth(pass.rows() - 1 - row);
            }
        }
    }
    Ok(())
}
