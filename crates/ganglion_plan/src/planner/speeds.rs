//! How long a device takes over one product or one burst of reads. Times are in seconds.

use crate::{CoreRates, DeviceProfile};

/// Two measurements of one drive can differ by this factor, so a smaller slowdown at low depth is ignored.
const NOISE: f64 = 1.2;

/// A device, with some of its cores at work.
pub(super) struct Speeds<'a> {
    device: &'a DeviceProfile,
    /// A simulated device, whose timing applies wherever it is slower.
    simulated: Option<&'a DeviceProfile>,
    pub threads: f64,
    /// Bytes per second, for one row.
    matrices: f64,
    bundles: f64,
    /// Multiply-adds per second, for many rows.
    macs: f64,
}

impl<'a> Speeds<'a> {
    /// The `threads` take the fastest cores. A profile without any is limited by its memory alone.
    pub fn new(
        device: &'a DeviceProfile,
        simulated: Option<&'a DeviceProfile>,
        threads: usize,
    ) -> Self {
        let total = |rate: fn(&CoreRates) -> f64| {
            let Some(compute) = &device.compute else { return f64::INFINITY };
            let cores = compute.cores.iter().flat_map(|it| std::iter::repeat_n(it, it.count));
            1e9 * cores.take(threads).map(rate).sum::<f64>()
        };
        let memory = simulated.into_iter().chain([device]).map(|it| it.memory_bandwidth);
        let memory = memory.fold(f64::INFINITY, f64::min);
        Self {
            device,
            simulated,
            threads: threads as f64,
            matrices: total(|core| core.matrix_gb_per_s).min(memory),
            bundles: total(|core| core.bundle_gb_per_s).min(memory),
            macs: total(|core| core.giga_macs_per_s),
        }
    }

    /// Reading `bytes` of matrices from memory.
    pub fn fetch(&self, bytes: f64) -> f64 {
        bytes / self.matrices
    }

    /// Doing this many multiply-adds.
    pub fn arithmetic(&self, macs: f64) -> f64 {
        macs / self.macs
    }

    /// Both at once. The rate for one row includes that row's arithmetic.
    pub fn product(&self, bytes: f64, macs: f64) -> f64 {
        self.fetch(bytes).max(self.arithmetic(macs))
    }

    /// Taking one row through `bytes` of scattered bundles.
    pub fn gather(&self, bytes: f64) -> f64 {
        bytes / self.bundles
    }

    /// What a read of `bytes` takes from the cores, summed over them.
    pub fn read_cost(&self, bytes: f64) -> f64 {
        let costs = self.device.compute.iter().flat_map(|compute| &compute.read_costs);
        interpolate(costs.map(|cost| (1024.0 * cost.read_kib, cost.core_us / 1e6)), bytes)
    }

    /// The time from one read of `bytes` to the next, while `depth` are in flight.
    pub fn read(&self, bytes: f64, depth: f64) -> f64 {
        let devices = self.simulated.into_iter().chain([self.device]);
        devices.map(|device| read_time(device, bytes, depth.max(1.0))).fold(0.0, f64::max)
    }

    /// The time until the last of `count` reads has completed, with up to `depth` in flight.
    pub fn burst(&self, bytes: f64, count: f64, depth: f64) -> f64 {
        let latency = self.simulated.unwrap_or(self.device).flash.latency().as_secs_f64();
        let queued = latency * count.min(1.0) + count * self.read(bytes, depth);
        queued.max(count * self.read(bytes, count.min(depth)))
    }
}

fn read_time(device: &DeviceProfile, bytes: f64, depth: f64) -> f64 {
    let turn = |bytes: f64| device.flash.service_time(bytes as u64).as_secs_f64();
    let distance = |kib: f64| (1024.0 * kib / bytes).ln().abs();
    let sizes = device.by_depth.iter().map(|rate| rate.read_kib);
    let Some(kib) = sizes.min_by(|&a, &b| distance(a).total_cmp(&distance(b))) else {
        return turn(bytes).max((turn(bytes) + device.flash.latency().as_secs_f64()) / depth);
    };
    // By Little's law a read is in flight for the depth times the time between two. That grows
    // about linearly with the depth, and is scaled here from the nearest size that was measured.
    let rates = device.by_depth.iter().filter(|rate| rate.read_kib == kib);
    let in_flight = rates.map(|it| (it.depth as f64, it.depth as f64 * kib * 1024.0 / it.mb_per_s));
    let deepest = in_flight.clone().map(|(depth, _)| depth).fold(1.0, f64::max);
    let extra = (depth - deepest).max(0.0) * turn(1024.0 * kib);
    let between = (interpolate(in_flight, depth.min(deepest)) / 1e6).max(extra) / depth;
    let slowdown = between / turn(1024.0 * kib);
    turn(bytes) * if slowdown > NOISE { slowdown } else { 1.0 }
}

/// Linear interpolation at `x` between `points`, which may be in any order. Below the first point its
/// value holds, and above the last the value grows in proportion to `x`.
fn interpolate(points: impl Iterator<Item = (f64, f64)> + Clone, x: f64) -> f64 {
    let by_x = |a: &(f64, f64), b: &(f64, f64)| a.0.total_cmp(&b.0);
    let below = points.clone().filter(|point| point.0 <= x).max_by(by_x);
    match (below, points.filter(|point| point.0 > x).min_by(by_x)) {
        (Some(low), Some(high)) => low.1 + (high.1 - low.1) * (x - low.0) / (high.0 - low.0),
        (Some(low), None) => low.1 * x / low.0,
        (None, high) => high.map_or(0.0, |high| high.1),
    }
}
