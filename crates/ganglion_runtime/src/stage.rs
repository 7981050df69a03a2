//! Replacing the systems of a stage.

use std::any::type_name;

use bevy_app::App;
use bevy_ecs::{
    prelude::*,
    schedule::{InternedSystemSet, ScheduleConfigs},
    system::ScheduleSystem,
};

use crate::{
    schedule::{Layer, LayerSet, Stage, Token},
    step::{Batch, Tracer},
};

/// Lets a plugin take over a [`Stage`] of the engine.
pub trait PolicyApp {
    /// Replaces the systems of `stage` with `systems`. Pass `|| {}` to disable the stage.
    fn replace<M, S>(&mut self, stage: Stage, systems: S) -> &mut Self
    where
        S: IntoScheduleConfigs<ScheduleSystem, M>;
}

impl PolicyApp for App {
    fn replace<M, S>(&mut self, stage: Stage, systems: S) -> &mut Self
    where
        S: IntoScheduleConfigs<ScheduleSystem, M>,
    {
        let systems = with_span(self.world(), stage, systems);
        // Even an empty set orders what comes before and after it, so only the systems are ordered.
        let systems = match stage {
            Stage::Barrier => systems.after(LayerSet::Prefetch).before(LayerSet::SparseCompute),
            _ => systems,
        };
        replace_systems(self, stage, systems);
        if stage == Stage::Predict {
            self.world_mut().non_send_mut::<Replacements>().predictor = Some(type_name::<S>());
        }
        self
    }
}

/// While this resource exists, the systems that replace a stage get a trace span.
#[derive(Resource)]
pub(crate) struct TracedStages;

/// Brackets `systems` with two timing systems, which works under any executor. They may run on several
/// threads, so the span has its own trace track.
fn with_span<M, S: IntoScheduleConfigs<ScheduleSystem, M>>(
    world: &World,
    stage: Stage,
    systems: S,
) -> ScheduleConfigs<ScheduleSystem> {
    // A barrier's time is already traced, as stalls.
    if !world.contains_resource::<TracedStages>() || stage == Stage::Barrier {
        return systems.into_configs();
    }
    let name = span_name(type_name::<S>(), stage);
    let (opened, started) = async_channel::bounded(1);
    let open = move |tracer: Res<Tracer>| _ = opened.force_send(tracer.0.now());
    let close = move |tracer: Res<Tracer>, batch: Res<Batch>| {
        if let Ok(start) = started.try_recv() {
            tracer.0.queue_span_since(start, "policy", name, [("layer", batch.layer)]);
        }
    };
    (open, systems, close).chain()
}

/// A function's own name, or else the stage's.
fn span_name(type_name: &'static str, stage: Stage) -> &'static str {
    let is_function = type_name.chars().all(|it| it.is_alphanumeric() || "_:".contains(it));
    type_name.rsplit(':').next().filter(|_| is_function).unwrap_or(match stage {
        Stage::Predict => "Predict",
        Stage::Retention => "Retention",
        Stage::ReadOrder => "ReadOrder",
        Stage::Placement => "Placement",
        Stage::Prefetch => "Prefetch",
        Stage::Reading => "Reading",
        Stage::Segments => "Segments",
        Stage::NeuronRetention => "NeuronRetention",
        Stage::Barrier => "Barrier",
    })
}

/// The systems that bring a layer's missing neurons to the kernels. Users cannot replace these, since
/// another source of bytes could bypass the budget.
#[derive(Clone, Debug, Hash, PartialEq, Eq, SystemSet)]
pub(crate) struct NeuronSource;

/// The systems that are added to the schedules once every policy has been applied.
#[derive(Default)]
pub(crate) struct Replacements {
    systems: Vec<(InternedSystemSet, ScheduleConfigs<ScheduleSystem>)>,
    /// The name of the system that replaces the router, if any.
    pub predictor: Option<&'static str>,
}

pub(crate) fn replace_systems<M>(
    app: &mut App,
    set: impl SystemSet,
    systems: impl IntoScheduleConfigs<ScheduleSystem, M>,
) {
    let set = set.intern();
    replace_anywhere(app, set, systems.in_set(set));
}

/// Replaces a stage with `systems` that specify their own ordering.
pub(crate) fn replace_anywhere(
    app: &mut App,
    set: impl SystemSet,
    systems: ScheduleConfigs<ScheduleSystem>,
) {
    let (world, set) = (app.world_mut(), set.intern());
    world.init_non_send::<Replacements>();
    let chosen = &mut world.non_send_mut::<Replacements>().into_inner().systems;
    chosen.retain(|(other, _)| *other != set);
    chosen.push((set, systems));
}

/// Adds the chosen systems to their schedules. Some are only for a model that is read `by_neuron`, and
/// some only for one that is `live`, and not replayed.
pub(crate) fn install_stages(app: &mut App, by_neuron: bool, live: bool) {
    let for_neurons =
        [Stage::Reading, Stage::Segments, Stage::NeuronRetention].map(|it| it.intern());
    let is_wanted = |set| match set == NeuronSource.intern() {
        true => by_neuron && live,
        false => by_neuron || !for_neurons.contains(&set),
    };
    let chosen = app.world_mut().remove_non_send::<Replacements>().unwrap_or_default().systems;
    for (set, systems) in chosen.into_iter().filter(|&(set, _)| is_wanted(set)) {
        match set == Stage::Segments.intern() {
            true => app.add_systems(Token, systems),
            false => app.add_systems(Layer, systems),
        };
    }
}
