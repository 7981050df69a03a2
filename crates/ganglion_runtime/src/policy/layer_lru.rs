//! Least recently used within each layer, with an equal share of the cache for each.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{Heat, Pass, PolicyApp, Stage};

pub(crate) fn plugin(app: &mut App) {
    app.replace(Stage::Retention, score_by_rank_in_layer);
}

/// Heat falls with a cluster's rank in its layer's LRU list, so the last entry of the longest list is evicted.
fn score_by_rank_in_layer(
    pass: Pass,
    mut heats: Query<&mut Heat>,
    mut lists: Local<Vec<Vec<Entity>>>,
    mut needed: Local<Vec<Entity>>,
) -> Result {
    let mut stale = pass.layer()..pass.layer() + 1;
    if lists.is_empty() {
        let clusters = |layer| {
            (0..pass.experts(layer)).flat_map(|e| pass.clusters(layer, e)).copied().collect()
        };
        *lists = (0..pass.layers()).map(clusters).collect();
        stale = 0..pass.layers();
    }
    needed.clear();
    needed.extend(pass.needed());
    lists[pass.layer()].sort_by_key(|cluster| !needed.contains(cluster));
    for (rank, &cluster) in lists[stale].iter().flat_map(|list| list.iter().enumerate()) {
        heats.get_mut(cluster)?.0 = -(rank as f64);
    }
    Ok(())
}
