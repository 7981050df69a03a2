//! A plan, through to a reply; and a profile of a device or of activations, through to the planner.

#![no_main]

use std::sync::LazyLock;

use bevy_ganglion::Plan;
use ganglion_fuzz::*;
use ganglion_kernels::KvFormat;
use ganglion_model::Pack;
use ganglion_plan::{ActivationProfile, DeviceProfile, Footprint, PlanFile, Planner, Workload};

/// The model that the seeded plan is for.
static PACK: LazyLock<Pack> = LazyLock::new(|| convert("tiny-granite.gguf"));

libfuzzer_sys::fuzz_target!(init: sow(seeds(), run), |input: &[u8]| drop(run(input)));

fn run(input: &[u8]) -> Outcome {
    if let Ok(device) = DeviceProfile::from_ron(input) {
        DeviceProfile::from_ron(device.to_ron()).expect("a profile can be read back");
        return solve(device, assumed());
    }
    if let Some(activation) =
        ActivationProfile::from_ron(&String::from_utf8_lossy(input), &assumed())
    {
        return solve(DeviceProfile::load(asset("formats/version-2.device.ron"))?, activation);
    }
    let plan = PlanFile::from_ron(input)?;
    if is_new((plan.tuning(PACK.manifest())?, plan.memory(), plan.context(), plan.dense())) {
        generate(&builder(PACK.path().unwrap()).plan(Plan::from_ron(input)?).build()?)?;
    }
    Ok(())
}

fn assumed() -> ActivationProfile {
    ActivationProfile::assumed(PACK.manifest(), false)
}

/// Plans for the least budget, in which the model streams.
fn solve(device: DeviceProfile, activation: ActivationProfile) -> Outcome {
    let footprint = Footprint::of_file(&*PACK, KvFormat::F16);
    let workload = Workload::new(PACK.manifest(), footprint.clone(), ganglion_runtime::BUFFERS);
    let mut plan = workload.plan(workload.least_memory())?;
    let planner = Planner::new(PACK.manifest(), footprint, activation, device);
    plan.threads = planner.threads(&plan).min(PlanFile::MAX_THREADS);
    planner.solve(&mut plan);
    let speed = planner.forecast(&plan).decode_tokens_per_second;
    assert!(speed.is_finite() && speed > 0.0, "a speed of {speed} is forecast");
    Ok(())
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let files = ["version-1.plan.ron", "version-1.device.ron", "version-2.device.ron"];
    let files = files.map(|name| read(asset("formats").join(name)));
    files.into_iter().chain([read(asset("../plans/oneplus-12.ron")), assumed().to_ron().into()])
}
