//! The places in a layer where a policy's systems go.

use std::any::type_name;

use bevy_app::App;
use bevy_ecs::{prelude::*, schedule::ScheduleConfigs, system::ScheduleSystem};

use crate::{Layer, Token};

/// A decision that [`PolicyApp::replace`] hands to systems of your own.
///
/// All but `Segments` can read the [`Pass`](crate::Pass). While the whole model is in memory there
/// is nothing to read or evict, and of those only `Predict` runs.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum Stage {
    /// Which experts each row goes through: write the [`Prediction`](crate::Prediction). The pass
    /// has the router's own choices. This one is part of the model, and can change the answer.
    Predict,
    /// What stays in memory: write any cluster's [`Heat`](crate::Heat).
    Retention,
    /// Which miss is read first: rearrange the [`Misses`](crate::Misses).
    ReadOrder,
    /// Which queue computes a hit: write its [`Placement`](crate::Placement). With an accelerator
    /// this comes before the lookup, and runs even while the whole model is in memory.
    Placement,
    /// What to read early: add to the [`Guesses`](crate::Guesses).
    Prefetch,
    /// With a predictor, how each cluster's missing neurons are read: see its
    /// [`Firing`](crate::Firing), and write its [`Reading`](crate::Reading). It follows `Predict`.
    Reading,
    /// With a predictor, how much of the cache is for single neurons: write the
    /// [`Split`](crate::Split). It runs once in a step, before the layers.
    Segments,
}

impl Stage {
    /// Whether only a model with a predictor has it.
    pub(crate) fn is_for_neurons(self) -> bool {
        matches!(self, Self::Reading | Self::Segments)
    }
}

/// Lets a plugin take over a [`Stage`] of the engine.
pub trait PolicyApp {
    /// Runs `systems` for `stage`, in place of whatever would have. `|| {}` switches it off.
    fn replace<M, S>(&mut self, stage: Stage, systems: S) -> &mut Self
    where
        S: IntoScheduleConfigs<ScheduleSystem, M>;
}

impl PolicyApp for App {
    fn replace<M, S>(&mut self, stage: Stage, systems: S) -> &mut Self
    where
        S: IntoScheduleConfigs<ScheduleSystem, M>,
    {
        let world = self.world_mut();
        world.init_non_send::<Chosen>();
        let mut chosen = world.non_send_mut::<Chosen>();
        chosen.0.retain(|(other, _)| *other != stage);
        chosen.0.push((stage, systems.in_set(stage)));
        let mut stages = world.get_resource_or_init::<Stages>();
        if stage == Stage::Predict {
            stages.predictor = Some(type_name::<S>());
        }
        self
    }
}

/// Each stage's systems, which go into the schedule once every policy has had its say.
#[derive(Default)]
struct Chosen(Vec<(Stage, ScheduleConfigs<ScheduleSystem>)>);

/// The choices that change the graph around the stages.
#[derive(Default, Resource)]
pub(crate) struct Stages {
    /// The name of what has replaced the router.
    pub predictor: Option<&'static str>,
    pub overlap: Overlap,
    /// Whether missing neurons are left to the kernel's paging.
    pub mapped: bool,
}

/// How much of a layer's compute goes on while its reads are in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Overlap {
    /// None.
    Blocking,
    /// The hits, but the misses wait for each other.
    Matrix,
    /// All: each miss is computed as it lands.
    #[default]
    Cluster,
}

impl Stages {
    /// Adds the chosen systems for the stages that are `wanted` to their schedules.
    pub fn install(app: &mut App, wanted: impl Fn(Stage) -> bool) {
        let chosen = app.world_mut().remove_non_send::<Chosen>().unwrap_or_default().0;
        for (stage, systems) in chosen.into_iter().filter(|&(stage, _)| wanted(stage)) {
            match stage {
                Stage::Segments => app.add_systems(Token, systems),
                _ => app.add_systems(Layer, systems),
            };
        }
    }
}
