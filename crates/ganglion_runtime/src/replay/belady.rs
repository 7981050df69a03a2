//! Belady's optimum: evict what is next needed furthest in the future. Only a replay knows that.

use std::cmp::Reverse;

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{
    Heat, NeuronCache, NeuronCluster, Pass, PolicyApp, Stage, policy::Playback, weights::Needs,
};

pub(crate) fn plugin(app: &mut App) {
    // It reads nothing early, since a prefetch could only displace something better.
    app.register_required_components::<NeuronCluster, Uses>()
        .replace(Stage::Retention, score_by_next_use)
        .replace(Stage::NeuronRetention, evict_by_next_use)
        .replace(Stage::Prefetch, || {});
}

/// The passes that will need a cluster, last first.
#[derive(Component, Default)]
struct Uses(Vec<usize>);

fn score_by_next_use(
    pass: Pass,
    playback: Res<Playback>,
    mut clusters: Query<(&mut Uses, &mut Heat)>,
    mut foreseen: Local<bool>,
) -> Result {
    let number = |step: usize, layer: usize| step * pass.layers() + layer;
    let now = number(playback.step, pass.layer());
    let score = |(mut uses, mut heat): (Mut<Uses>, Mut<Heat>)| {
        while uses.0.pop_if(|next| *next <= now).is_some() {}
        heat.0 = uses.0.last().map_or(f64::NEG_INFINITY, |&next| -(next as f64));
    };
    if !std::mem::replace(&mut *foreseen, true) {
        for (step, recorded) in playback.recording.steps.iter().enumerate().rev() {
            for (layer, record) in recorded.layers.iter().enumerate() {
                let chosen = record.choices.iter().map(|choice| choice.expert as usize);
                for &cluster in chosen.flat_map(|expert| pass.clusters(layer, expert)) {
                    clusters.get_mut(cluster)?.0.0.push(number(step, layer));
                }
            }
        }
    }
    // Score every cluster at the start of a step, since policies do not run in steps that need no reads.
    if pass.layer() == 0 {
        clusters.iter_mut().for_each(score);
    }
    pass.needed().try_for_each(|cluster| Ok(clusters.get_mut(cluster).map(score)?))
}

/// When each neuron is needed.
#[derive(Default)]
struct Future {
    /// For each step, a bit for each of the model's neurons.
    needs: Vec<Vec<u64>>,
    /// For each neuron, the step that was last found to be its next.
    next: Vec<usize>,
}

impl Future {
    fn of(playback: &Playback, needs: &Needs) -> Self {
        let neurons = needs.layers().last().map_or(0, |it| it.neuron_id(it.shape.experts, 0));
        let steps = playback.recording.steps.iter().map(|step| {
            let mut bits = vec![0; if step.layers.is_empty() { 0 } else { neurons.div_ceil(64) }];
            for (layer, record) in needs.layers().iter().zip(&step.layers) {
                let mut experts: Vec<_> =
                    record.choices.iter().map(|it| it.expert as usize).collect();
                experts.sort_unstable();
                for (expert, mask) in experts
                    .into_iter()
                    .zip(record.predicted.chunks(layer.neurons.div_ceil(64).max(1)))
                {
                    let needed =
                        (0..layer.neurons).filter(|it| mask[it / 64] >> (it % 64) & 1 == 1);
                    needed
                        .map(|it| layer.neuron_id(expert, it))
                        .for_each(|id| bits[id / 64] |= 1 << (id % 64));
                }
            }
            bits
        });
        Self { needs: steps.collect(), next: vec![0; neurons] }
    }

    /// The first step that needs `neuron`, counting from one that never goes back.
    fn next_use(&mut self, neuron: usize, from: usize) -> usize {
        let lacks =
            |bits: &Vec<u64>| bits.get(neuron / 64).is_none_or(|it| it >> (neuron % 64) & 1 == 0);
        let next = &mut self.next[neuron];
        *next = from.max(*next);
        while self.needs.get(*next).is_some_and(lacks) {
            *next += 1;
        }
        *next
    }
}

/// A miss takes the slot of the neuron that is needed last, if it is needed sooner itself.
fn evict_by_next_use(
    needs: Needs,
    playback: Res<Playback>,
    mut cache: Single<&mut NeuronCache>,
    mut future: Local<Option<Future>>,
) {
    let shortfall @ 1.. = cache.shortfall() else { return };
    let future = future.get_or_insert_with(|| Future::of(&playback, &needs));
    // Neurons are numbered by layer, so those below this have had their turn in this step.
    let passed = needs.layer().neuron_id(needs.layer().shape.experts, 0);
    let mut due = |neuron: usize| {
        (future.next_use(neuron, playback.step + usize::from(neuron < passed)), neuron)
    };
    cache.sort_misses_by_key(&mut due);
    let spare = (0..cache.slots()).filter(|&slot| cache.idle(slot) > 0);
    let mut victims: Vec<_> =
        spare.map(|slot| (Reverse(cache.neuron(slot).map(&mut due)), slot)).collect();
    victims.select_nth_unstable(shortfall - 1);
    victims[..shortfall].sort_unstable();
    for &(Reverse(own), slot) in &victims[..shortfall] {
        if cache.next_miss().map(&mut due) < own {
            cache.evict(slot);
        }
    }
}
