//! An accelerator behind the dense queue: systems that exist only while a plan has one.
//!
//! The hottest clusters of each layer are resident, as constants of its sessions, in a few blocks.
//! Each layer's blocks are divided between it and the CPU so that both finish together, by rates
//! that are measured as the engine runs. In a prefill it can take streamed clusters too.
//!
//! ```text
//!                                                       ┌─► the driver's thread ─┐
//! Placement ─► divide ─► look up ─► dispatch ─► launch ─┼─► the CPU's queues ────┼─► collect ─► merge
//!                                                       └─► flash ───────────────┘
//! ```
//!
//! The work is divided before the lookup, so what the accelerator takes is not read. Its slot in the
//! cache is kept while nothing else wants it, and is the first to go otherwise.
//!
//! A back end that fails is dropped. The step is abandoned, and the CPU takes it again.

mod balance;
mod collect;
mod divide;
mod driver;
mod launch;
mod options;
mod rates;
mod sessions;
mod shipment;

use bevy_app::App;
use bevy_ecs::prelude::*;
use driver::Driver;
use ganglion_model::Manifest;
use ganglion_npu::{Error, Provider};
use ganglion_plan::DenseFootprint;
pub use options::{DenseOptions, DenseStatus, Lane, Timing};
use rates::{Npu, Rates};
use sessions::Sessions;
use shipment::Shipment;

use crate::{
    Config, Layer, LayerSet, Stage, Token, TokenSet, layer,
    token::reserve,
    world::{Dense, XpuQueue},
};

/// Where the accelerator takes its clusters, which the cache then has no need to find.
#[derive(Clone, Debug, Hash, PartialEq, Eq, SystemSet)]
pub(crate) struct Divided;

/// A back end that has been opened.
#[derive(Resource)]
pub(crate) struct Accelerator {
    options: DenseOptions,
    provider: Provider,
    /// `None` once the back end has been dropped.
    driver: Option<Driver>,
    /// `None` while the driver has it.
    shipment: Option<Box<Shipment>>,
}

impl Accelerator {
    /// Opens the plan's back end, if it has one. If that cannot be, the plan gets its memory back.
    ///
    /// The driver's thread keeps to the caller's cores, so this comes before the caller is pinned.
    pub fn open(
        manifest: &Manifest,
        whole: &mut ganglion_plan::Plan,
        config: &Config,
        notices: &mut Vec<String>,
    ) -> Option<Self> {
        let (plan, options) = (whole.dense?, &config.dense);
        let mut parts = manifest.layout.layers.iter().flat_map(|layer| layer.weights.keys());
        let opened = if config.observer.is_some() {
            Err("an accelerator cannot tell an observer which neurons fire".into())
        } else if parts.any(|part| part.is_expert_bias()) {
            Err("an accelerator cannot add the biases of this model's experts".into())
        } else if plan.sessions == 0 {
            Err(sessions::NO_ROOM.into())
        } else {
            Self::start(plan.provider, config, notices)
        };
        let opened = opened.inspect_err(|cause| options.status.fail(cause));
        options.status.release(whole);
        opened.ok()
    }

    /// Tries the `first` provider, and then the library's own kernels.
    fn start(first: Provider, config: &Config, notices: &mut Vec<String>) -> Result<Self, String> {
        let (options, mut provider, mut aside) = (config.dense.clone(), first, String::new());
        let mut opened = options.open(provider)?;
        if let Err(cause @ Error::Provider { .. }) = &opened
            && first != Provider::Cpu
        {
            (provider, aside) = (Provider::Cpu, format!(" ({cause})"));
            opened = options.open(provider)?;
        }
        let backend = opened.map_err(|cause| cause.to_string())?;
        let name = backend.name().to_owned();
        let driver = Driver::spawn(backend, config.recorder.clone())
            .map_err(|cause| format!("cannot start the accelerator's thread: {cause}"))?;
        notices.push(format!("the dense queue runs on {name}{aside}"));
        config.recorder.describe("accelerator", name);
        Ok(Self { options, provider, driver: Some(driver), shipment: Some(Box::default()) })
    }

    /// Adds the accelerator, its queue and its systems, for the model of `manifest`.
    pub fn install(self, app: &mut App, manifest: &Manifest) {
        let world = app.world_mut();
        let mut queues = world.query::<(Entity, &mut XpuQueue, Has<Dense>)>();
        let queues: Vec<_> = (queues.iter_mut(world))
            .map(|(entity, mut queue, is_dense)| {
                queue.busy = is_dense.then(Default::default);
                (entity, Rates::default())
            })
            .collect();
        world.insert_batch(queues);
        world.spawn((XpuQueue::default(), Rates::default(), Npu::default()));
        world.insert_resource(Sessions::new(DenseFootprint::of(manifest)));
        world.insert_resource(self);
        world.init_resource::<balance::Balance>();

        let after_cache = (sessions::load_blocks, sessions::size_shipment).chain();
        let systems = (
            sessions::follow_plan.before(TokenSet::Admit),
            divide::lean.after(reserve::size_step).before(Stage::Segments),
            after_cache.after(reserve::allocate).in_set(TokenSet::Reserve),
        );
        app.add_systems(Token, systems);

        use LayerSet::*;
        let placement = Stage::Placement.after(Stage::Reading);
        let sets = (placement, Divided).chain().before(layer::lookup::look_up).in_set(Lookup);
        let systems = (
            divide::divide.in_set(Divided),
            (launch::take_in, launch::lend_streamed, launch::launch)
                .chain()
                .after(layer::dispatch::dispatch)
                .in_set(Dispatch),
            (collect::collect, collect::learn)
                .chain()
                .after(Prefetch)
                .after(DenseCompute)
                .after(SparseCompute)
                .before(Merge),
        );
        app.configure_sets(Layer, sets).add_systems(Layer, systems);
    }

    /// Loads the first blocks, so that a failure is known before any request.
    pub fn warm_up(world: &mut World) -> Result<(), crate::Error> {
        let mut warm_up = || -> Result {
            world.run_system_cached::<(), _, _>(sessions::follow_plan)?;
            world.run_system_cached::<(), _, _>(sessions::load_blocks)?;
            Ok(world.run_system_cached::<(), _, _>(sessions::follow_plan)?)
        };
        warm_up().map_err(|cause| crate::Error::Schedule(cause.to_string()))
    }

    fn status(&self) -> &DenseStatus {
        &self.options.status
    }

    /// The driver, unless the back end has failed.
    fn driver(&self) -> Option<&Driver> {
        self.driver.as_ref().filter(|_| !self.status().has_failed())
    }
}
