//! An NPU's queue: systems that exist only while a plan has one.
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
//! The work is divided before the cache lookup, so clusters that the accelerator takes are not read. They
//! keep their cache slots until something else needs one, and are then evicted first.
//!
//! A back end that fails is dropped. The step is abandoned, and the CPU repeats it.

mod balance;
mod collect;
mod divide;
mod driver;
mod launch;
mod sessions;
mod submission;

use bevy_app::App;
use bevy_ecs::prelude::*;
use driver::{Driver, Pending};
use ganglion_model::Manifest;
use ganglion_npu::{Error, Options, Provider};
use ganglion_plan::{DenseFootprint, Plan};
use ganglion_trace::Recorder;
use sessions::Sessions;
pub(crate) use submission::Payload;
use submission::{Submission, Tasks};

use super::{DenseOptions, DenseStatus, Timing, WorkKind, XpuQueue, dispatch};
use crate::{
    notices::Notices,
    schedule::{Layer, LayerSet, ReserveSet, Stage, Token, TokenSet},
    weights::{cache::look_up, neurons::look_up_neurons},
};

/// A back end that has been opened.
#[derive(Component)]
pub(crate) struct Accelerator {
    options: DenseOptions,
    provider: Provider,
    /// `None` once the back end has been dropped.
    driver: Option<Driver>,
    /// `None` while the driver has it.
    submission: Option<Box<Submission>>,
    /// The call that has it, its tasks that have yet to start, and how many time-outs it may take.
    pending: Option<(Pending<(Box<Submission>, Result<(), Error>)>, Tasks, u32)>,
    recorder: Recorder,
}

impl Accelerator {
    /// Opens the plan's back end, with this `provider` if possible. On failure, its memory is returned to the
    /// plan's pool.
    ///
    /// The driver's thread inherits the caller's core affinity, so call this before the caller is pinned.
    pub fn open(
        manifest: &Manifest,
        (plan, provider): (&mut Plan, Provider),
        options: &DenseOptions,
        is_observed: bool,
        (recorder, notices): (&Recorder, &Notices),
    ) -> Option<Self> {
        let dense = plan.dense?;
        let mut parts = manifest.layout.layers.iter().flat_map(|layer| layer.weights.keys());
        let opened = if is_observed {
            Err("an accelerator cannot tell an observer which neurons fire".into())
        } else if parts.any(|part| part.is_expert_bias()) {
            Err("an accelerator cannot add the biases of this model's experts".into())
        } else if !manifest.architecture.suits_accelerators() {
            Err("an accelerator cannot take experts that have no gate, or are chosen before attention".into())
        } else if dense.sessions == 0 {
            Err(sessions::NO_ROOM.into())
        } else {
            Self::start(provider, options.clone(), recorder, notices)
        };
        let opened = opened.inspect_err(|cause| options.status.fail(cause));
        options.status.release(plan);
        opened.ok()
    }

    /// Tries the `first` provider, and then the library's own kernels.
    fn start(
        first: Provider,
        options: DenseOptions,
        recorder: &Recorder,
        notices: &Notices,
    ) -> Result<Self, String> {
        let (mut provider, mut remark) = (first, String::new());
        let driver = Driver::spawn(options.timeout, options.status.clone())?;
        let open = |provider| {
            let own = options.backend.clone();
            let opened = driver.open(move || {
                own.map_or_else(
                    || ganglion_npu::open(&Options::new(provider)),
                    |open| open(provider),
                )
            });
            if !matches!(opened, Ok(Err(Error::NotBuilt | Error::Library(_) | Error::Telemetry))) {
                options.status.hold_library();
            }
            opened
        };
        let mut opened = open(provider)?;
        if let Err(cause @ Error::Provider { .. }) = &opened
            && first != Provider::Cpu
        {
            (provider, remark) = (Provider::Cpu, format!(" ({cause})"));
            opened = open(provider)?;
        }
        let name = opened.map_err(|cause| cause.to_string())?;
        notices.say(format!("the dense queue runs on {name}{remark}"));
        recorder.describe("accelerator", name);
        let (driver, submission, recorder) = (Some(driver), Some(Box::default()), recorder.clone());
        Ok(Self { options, provider, driver, submission, pending: None, recorder })
    }

    /// Adds the accelerator's queue and its systems, for the model of `manifest`.
    pub fn install(self, app: &mut App, manifest: &Manifest) {
        let world = app.world_mut();
        world.spawn((XpuQueue::new("NPU"), self, balance::Balance::default()));
        world.spawn(Sessions::new(DenseFootprint::of(manifest)));

        let systems = (
            sessions::follow_plan.before(TokenSet::Admit),
            divide::report_lead.after(ReserveSet::Size).before(Stage::Segments),
            (sessions::load_blocks, sessions::size_submission)
                .chain()
                .after(ReserveSet::Refill)
                .in_set(TokenSet::Reserve),
        );
        app.add_systems(Token, systems);

        use LayerSet::*;
        let divide = divide::divide.after(Stage::Placement).before(look_up_neurons).before(look_up);
        let launch = (launch::offer_streamed, launch::launch).chain().after(dispatch::dispatch);
        let collect = (collect::collect, collect::learn).chain().after(Learn).after(DenseCompute);
        let systems = (
            divide.in_set(Lookup),
            launch.in_set(Dispatch),
            collect.after(SparseCompute).before(Merge),
        );
        app.configure_sets(Layer, Stage::Placement.after(Stage::Reading).in_set(Lookup))
            .add_systems(Layer, systems);
    }

    /// Loads the first blocks, so that a failure is known before any request.
    pub fn warm_up(world: &mut World) -> Result {
        world.run_system_cached::<(), _, _>(sessions::follow_plan)?;
        world.run_system_cached::<(), _, _>(sessions::load_blocks)?;
        Ok(world.run_system_cached::<(), _, _>(sessions::follow_plan)?)
    }

    fn status(&self) -> &DenseStatus {
        &self.options.status
    }

    /// The driver, unless the back end has failed.
    fn driver(&self) -> Option<&Driver> {
        self.driver.as_ref().filter(|_| !self.status().has_failed())
    }
}
