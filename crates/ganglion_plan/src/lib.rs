//! Divides a memory budget and tunes the runtime, from a model's metadata alone.
//!
//! A [`Workload`] describes what is to be run. It computes the minimum budget, and turns any budget at
//! least that large into a [`Plan`], which the runtime follows.
//!
//! A [`DeviceProfile`] says how fast a machine's flash and memory are, and [`Cores`] which of its cores
//! are worth computing on. From those and a model's [`ActivationProfile`], a [`Planner`] chooses the
//! plan's [`Tuning`]. A [`PlanFile`] stores the result.
//!
//! The glossary in `docs/architecture.md` defines cluster, bundle, segment, fixed weights and pool.

mod activation;
mod budget;
mod bytes;
mod cores;
mod dense;
mod device;
mod document;
mod file;
mod footprint;
mod kv;
mod machine;
mod plan;
mod planner;
mod scratch;
mod slices;
mod slots;
mod state;
mod tuning;
mod workload;

pub use activation::{ActivationProfile, ActivationRecorder};
pub use budget::{Budget, ParseSizeError};
pub use bytes::Bytes;
pub use cores::{CoreClass, Cores, Placement, inherit_yield, yield_to_host};
pub use dense::{
    DenseDevice, DenseFootprint, DensePlan, DenseRequest, JOB_ROWS, Residents, job_floats,
};
pub use device::{
    BatchRate, ComputeRates, CoreRates, DenseRates, DepthRate, DeviceProfile, FormatCost, Origin,
    ProfileError, ReadCost, Survey,
};
pub use file::{ModelId, PlanFile, PlanFileError};
pub use footprint::{Footprint, NeuronFootprint, STAGING_SLOTS};
pub use kv::{IndexPage, KvLayout, KvPlace, PageKind, RouteLayout, WindowShape, head_page};
pub use machine::MachineMemory;
pub use plan::{Plan, WeightShares};
pub use planner::{Bottleneck, Forecast, Planner};
pub use scratch::{MAX_DRAFT, Shape, Widths};
pub use slices::{SlicedTensor, Slices, slot_for};
pub use slots::SlotClass;
pub use state::StateShape;
pub use tuning::{
    BatchSplit, DEFAULT_DENSE_PREFETCH, Tuning, USUAL_OPEN_GATES, USUAL_PROMOTIONS, tie_break,
    usual_cold,
};
pub use workload::{Breakdown, BufferSizes, PlanError, Workload};
