//! Measuring a complete profile of this machine: its cores, its memory and its flash.

use std::{io, time::Duration};

use ganglion_flash::{Flash, FlashModel, Options, measure};
use ganglion_kernels::Kernels;
use ganglion_model::ModelFile;
use ganglion_npu::{Provider, Rates};

use super::{
    BatchRate, ComputeRates, CoreRates, DenseRates, DepthRate, DeviceProfile, Origin, ReadCost,
    kernels::{KernelBench, Task, Traffic},
    measure::flash_model,
    rates::rounded,
};
use crate::{Cores, STAGING_SLOTS};

const READ_KIB: [usize; 5] = [4, 16, 64, 256, 1024];
const DEPTHS: [usize; 3] = [1, 4, 16];
/// Background read loads, as `(KiB per read, reads in flight)`: about a layer's misses of bundles, and
/// of clusters.
const TRAFFIC: [(usize, usize); 2] = [(16, 64), (1024, 8)];
/// The background load is flash's bandwidth divided by this, so that flash is never the bottleneck.
const LOAD_DIVISOR: u32 = 2;
const TURNS: usize = 3;
/// The size of the test weights, which exceeds the last-level cache of any target CPU.
const MAX_WEIGHTS: usize = 256 << 20;
const MAX_IN_FLIGHT: usize = 32 << 20;

/// The settings for measuring this machine's [`DeviceProfile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// How long each measurement runs in one round. A round has fewer than fifty.
    pub each: Duration,
    /// How many rounds there are. Each figure is the median of its rounds.
    pub rounds: usize,
    /// The maximum memory that the survey uses, in bytes.
    pub memory: usize,
    /// The instruction set.
    pub kernels: Kernels,
    /// How flash is read.
    pub flash: Options,
}

impl Survey {
    /// The minimum size of a pack that shows a drive's speed, and not that of the drive's cache.
    pub const MIN_PACK_BYTES: u64 = 64 << 20;

    /// A survey of about half a second, within `memory`.
    pub fn quick(memory: usize) -> Self {
        let (kernels, flash) = (Kernels::detect(), Options::default());
        Self { each: Duration::from_millis(6), rounds: 1, memory, kernels, flash }
    }

    /// A survey of about four seconds, within `memory`.
    pub fn thorough(memory: usize) -> Self {
        Self { each: Duration::from_millis(16), rounds: 5, ..Self::quick(memory) }
    }

    /// Measures the `cores`, and the storage under `file`. `command` is recorded as what was run.
    ///
    /// # Errors
    ///
    /// If a read fails, or the system refuses memory or a thread.
    pub fn run(
        &self,
        file: &dyn ModelFile,
        cores: &Cores,
        command: &str,
    ) -> io::Result<DeviceProfile> {
        let options = Options { depth: STAGING_SLOTS, simulate: None, ..self.flash.clone() };
        let mut flash = Flash::open_windows(file.windows(), options)?;
        let in_flight = MAX_IN_FLIGHT.min(self.memory / 4);
        let rig = KernelBench::new(self.kernels, MAX_WEIGHTS.min(self.memory / 8 * 5))?;
        let round = |_| self.round(&rig, &mut flash, in_flight, cores);
        let rounds = (0..self.rounds.max(1)).map(round).collect::<io::Result<Vec<_>>>()?;
        let origin = Origin::Measured { command: command.into() };
        Ok(DeviceProfile { origin, ..medians(&rounds)? })
    }

    fn round(
        &self,
        rig: &KernelBench,
        flash: &mut Flash,
        in_flight: usize,
        cores: &Cores,
    ) -> io::Result<DeviceProfile> {
        let longest = in_flight.min(usize::try_from(flash.window_len()).unwrap_or(usize::MAX));
        let sizes: Vec<_> = READ_KIB.into_iter().filter(|kib| kib << 10 <= longest).collect();
        let model = flash_model(flash, &sizes, in_flight, self.each)?;
        let mut by_depth = Vec::new();
        for (kib, _) in TRAFFIC.into_iter().filter(|(kib, _)| sizes.contains(kib)) {
            for depth in DEPTHS.into_iter().filter(|depth| depth * (kib << 10) <= in_flight) {
                let mb_per_s = (measure(flash, kib << 10, depth, self.each)? / 1e6).max(0.1);
                by_depth.push(DepthRate { read_kib: kib as f64, depth, mb_per_s });
            }
        }

        let (everywhere, mut classes) = (cores.place(cores.count()), Vec::<CoreRates>::new());
        for class in cores.classes() {
            let first: usize = classes.iter().map(|class| class.count).sum();
            let count @ 1.. = class.count.min(cores.count() - first) else { break };
            let giga = |task, count| -> io::Result<f64> {
                let seats = (&everywhere, first..first + count);
                Ok(rig.rate(task, seats, self.each, None)? / 1e9 / count as f64)
            };
            classes.push(CoreRates {
                count,
                matrix_gb_per_s: giga(Task::Matrix, 1)?,
                bundle_gb_per_s: giga(Task::Bundles, count)?,
                giga_macs_per_s: giga(Task::Batch, count)?,
            });
        }

        let (placement, threads) = (cores.place(cores.default_threads()), cores.default_threads());
        let rate = |time, traffic: Option<&mut Traffic>| {
            rig.rate(Task::Matrix, (&placement, 0..threads), time, traffic)
        };
        let (mut quiet, mut read_costs) = (Vec::new(), Vec::new());
        for (kib, depth) in TRAFFIC.into_iter().filter(|(kib, _)| sizes.contains(kib)) {
            let (bytes, period) =
                (kib << 10, LOAD_DIVISOR * model.service_time((kib << 10) as u64));
            let mut traffic = Traffic::new(flash, (bytes, depth.min(in_flight / bytes)), period)?;
            let mut lost = 0.0;
            // Alternate the two, so that a change in the machine's speed affects both.
            for _ in 0..TURNS {
                let alone = rate(self.each, None)?;
                traffic.rest()?;
                lost += 1.0 - rate(self.each, Some(&mut traffic))? / alone;
                traffic.rest()?;
                quiet.push(alone);
            }
            let core_time = lost.max(0.0) * threads as f64 * self.each.as_secs_f64();
            let core_us = 1e6 * core_time / traffic.reads.max(1) as f64;
            read_costs.push(ReadCost { read_kib: kib as f64, core_us });
        }
        quiet.push(rate(self.each, None)?);
        let memory = quiet.iter().sum::<f64>() / quiet.len() as f64;
        let (kernels, formats) = (self.kernels.name().into(), rig.format_costs());
        let compute = Some(ComputeRates { kernels, cores: classes, read_costs, formats });
        let plain = DeviceProfile::new("this machine", Origin::Assumed, model, memory);
        Ok(DeviceProfile { by_depth, compute, ..plain })
    }
}

/// A profile with the median of each figure of the `rounds`, which are at least one and alike.
fn medians(rounds: &[DeviceProfile]) -> io::Result<DeviceProfile> {
    let median = |figure: &dyn Fn(&DeviceProfile) -> Option<f64>| {
        let mut figures: Vec<f64> = rounds.iter().filter_map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures.get(figures.len() / 2).copied().unwrap_or_default()
    };
    let mut profile = rounds[0].clone();
    let table = profile.flash.table().iter().enumerate().map(|(row, &(bytes, _))| {
        // If a full queue was far slower than a shorter one, the machine paused during that measurement.
        let best = |round: &DeviceProfile| {
            let shorter = round.by_depth.iter().filter(|it| 1024.0 * it.read_kib == bytes as f64);
            let best = shorter.map(|it| it.mb_per_s * 1e6).fold(0.0, f64::max);
            (round.flash.table()[row].1 as f64).max(0.85 * best)
        };
        (bytes, (rounded(median(&|round| Some(best(round) / 1e6))).max(0.1) * 1e6) as u64)
    });
    let latency = median(&|round| Some(round.flash.latency().as_micros() as f64));
    profile.flash =
        FlashModel::new(Duration::from_micros(latency as u64), table).map_err(io::Error::other)?;
    let memory = rounded(median(&|round| Some(round.memory_bandwidth / 1e9))).max(0.01);
    profile.memory_bandwidth = (memory * 1e9).round();
    for (row, rate) in profile.by_depth.iter_mut().enumerate() {
        rate.mb_per_s = rounded(median(&|round| Some(round.by_depth[row].mb_per_s)));
    }
    let Some(compute) = &mut profile.compute else { return Ok(profile) };
    let median = |figure: &dyn Fn(&ComputeRates) -> f64| {
        rounded(median(&|round| round.compute.as_ref().map(figure)))
    };
    for (class, rates) in compute.cores.iter_mut().enumerate() {
        rates.matrix_gb_per_s = median(&|round| round.cores[class].matrix_gb_per_s);
        rates.bundle_gb_per_s = median(&|round| round.cores[class].bundle_gb_per_s);
        rates.giga_macs_per_s = median(&|round| round.cores[class].giga_macs_per_s);
    }
    for (row, cost) in compute.read_costs.iter_mut().enumerate() {
        cost.core_us = median(&|round| round.read_costs[row].core_us);
    }
    for (row, cost) in compute.formats.iter_mut().enumerate() {
        cost.first_row = median(&|round| round.formats[row].first_row);
        cost.next_row = median(&|round| round.formats[row].next_row);
    }
    Ok(profile)
}

impl DenseRates {
    /// Converts the result of [`ganglion_npu::measure`] for `provider` to a profile's units.
    pub fn new(provider: Provider, Rates { launch, batches }: &Rates) -> Self {
        let batches = batches.iter().map(|rate| BatchRate {
            rows: rate.rows,
            resident: rounded(rate.resident / 1e9),
            streamed: rounded(rate.streamed / 1e9),
        });
        Self { provider, launch_us: rounded(launch * 1e6), batches: batches.collect() }
    }
}
