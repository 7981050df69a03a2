//! S3-FIFO (Yang et al., SOSP 2023): a small queue weeds out what is used once, a main queue gives
//! second chances, and a ghost queue remembers what the small one dropped.
//!
//! The queues are kept here, and whatever has left them is made the coldest.

use std::collections::VecDeque;

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{Heat, NeuronCluster, Pass, PolicyApp, Stage};

/// The small queue has one part in this many of the cache.
const SMALL_SHARE: u64 = 10;
const MAX_USES: u8 = 3;

pub(crate) fn plugin(app: &mut App) {
    app.register_required_components::<NeuronCluster, Entry>().replace(Stage::Retention, enqueue);
}

#[derive(Component, Default)]
enum Entry {
    #[default]
    Unknown,
    Ghost,
    Queued {
        uses: u8,
    },
}

#[derive(Default)]
struct Queue {
    clusters: VecDeque<(Entity, u64)>,
    bytes: u64,
}

impl Queue {
    fn push(&mut self, cluster: Entity, bytes: u64) {
        self.clusters.push_back((cluster, bytes));
        self.bytes += bytes;
    }

    fn pop(&mut self) -> Option<(Entity, u64)> {
        self.clusters.pop_front().inspect(|(_, bytes)| self.bytes -= bytes)
    }
}

fn enqueue(
    pass: Pass,
    mut clusters: Query<(&NeuronCluster, &mut Entry, &mut Heat)>,
    mut queues: Local<[Queue; 3]>,
    mut clock: Local<f64>,
) -> Result {
    let ([small, main, ghost], capacity) = (&mut *queues, pass.cache_bytes());
    for entity in pass.needed() {
        let (cluster, mut entry, mut heat) = clusters.get_mut(entity)?;
        *clock += 1.0;
        heat.0 = *clock;
        match &mut *entry {
            Entry::Queued { uses } => {
                *uses = MAX_USES.min(*uses + 1);
                continue;
            }
            Entry::Ghost => main.push(entity, cluster.bytes()),
            Entry::Unknown => small.push(entity, cluster.bytes()),
        }
        *entry = Entry::Queued { uses: 0 };
    }

    while small.bytes + main.bytes > capacity {
        let from_small = small.bytes > capacity / SMALL_SHARE || main.bytes == 0;
        let Some((entity, bytes)) = (if from_small { small.pop() } else { main.pop() }) else {
            break;
        };
        let (_, mut entry, mut heat) = clusters.get_mut(entity)?;
        match *entry {
            Entry::Queued { uses: uses @ 1.. } => {
                *entry = Entry::Queued { uses: if from_small { 0 } else { uses - 1 } };
                main.push(entity, bytes);
            }
            _ if from_small => {
                (*entry, heat.0) = (Entry::Ghost, -1.0 / *clock);
                ghost.push(entity, bytes);
            }
            _ => (*entry, heat.0) = (Entry::Unknown, -1.0 / *clock),
        }
    }
    while ghost.bytes > capacity - capacity / SMALL_SHARE
        && let Some((entity, _)) = ghost.pop()
    {
        let (_, mut entry, _) = clusters.get_mut(entity)?;
        if matches!(*entry, Entry::Ghost) {
            *entry = Entry::Unknown;
        }
    }
    Ok(())
}
