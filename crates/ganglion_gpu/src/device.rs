//! Opens a device and queries its limits.

use std::{env, sync::Arc, time::Duration};

use async_lock::Mutex;
use futures_lite::future::block_on;
use ganglion_trace::Recorder;
use wgpu::{
    Device, DeviceDescriptor, DeviceType, Features, Instance, InstanceDescriptor, InstanceFlags,
    MemoryBudgetThresholds, MemoryHints, PowerPreference, Queue, RequestAdapterOptions,
};

use crate::Error;

/// Features that the shaders use if the device has them.
pub(crate) const OPTIONAL_FEATURES: Features = Features::SHADER_F16.union(Features::SUBGROUP);
/// Systems reset a GPU that spends two seconds on one submission.
const LONGEST_SUBMISSION: Duration = Duration::from_millis(500);
/// How much VRAM to use if the driver does not report a discrete GPU's size.
const MODEST_MEMORY: usize = 1 << 30;

/// An app's wgpu device and queue, for an engine to share.
///
/// The engine queues one short submission at a time, so that a frame never waits long behind it.
/// The app's error handlers are not changed.
#[derive(Clone, Debug)]
pub struct SharedGpu {
    device: Device,
    queue: Queue,
    longest_submission: Duration,
    submitting: Arc<Mutex<()>>,
}

impl SharedGpu {
    /// Shares a `device` and its `queue`. Submissions default to a quarter of a frame at 60 Hz.
    pub fn new(device: Device, queue: Queue) -> Self {
        let longest_submission = Duration::from_secs(1) / 240;
        Self { device, queue, longest_submission, submitting: Arc::default() }
    }

    /// Blocks the submissions of any engine that has a clone of this value, until the guard is
    /// dropped.
    ///
    /// Hold the guard while calling `Surface::configure`, which fails if another thread submits
    /// during the call. The engine treats a pause of ten seconds as a hang.
    #[must_use]
    pub fn pause(&self) -> impl Send + Sync + use<> {
        self.submitting.lock_arc_blocking()
    }

    /// Limits each submission to this `share` of a `frame`, as estimated from the GPU's measured
    /// rates. The share is clamped to between 0.01 and 1, and the frame to 500 ms.
    #[must_use]
    pub fn frame_share(self, share: f32, frame: Duration) -> Self {
        let share = if share >= 0.01 { share.min(1.0) } else { 0.01 };
        Self { longest_submission: frame.min(LONGEST_SUBMISSION).mul_f32(share), ..self }
    }
}

/// How to [open](crate::Gpu::open) a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The device to use, in place of a new one on the fastest adapter.
    pub shared: Option<SharedGpu>,
    /// For tests: accepts a software device. Defaults to true if `GANGLION_GPU_FORCE` is 1.
    pub forced: bool,
    /// For tests: treats the device as a discrete GPU with this many bytes of VRAM available.
    pub simulated_card: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        let forced = env::var_os("GANGLION_GPU_FORCE").is_some_and(|it| it == "1");
        Self { shared: None, forced, simulated_card: None }
    }
}

/// An open GPU's name and memory limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The names of the adapter and of its graphics API.
    pub name: String,
    /// How many bytes of VRAM are safe to use, or `None` if the GPU shares the CPU's memory.
    pub own_memory: Option<usize>,
    /// How many bytes of the CPU's memory an integrated GPU can use.
    pub shared_memory: usize,
    /// The size of the largest buffer that a shader can bind, in bytes.
    pub largest_buffer: usize,
}

/// A device, and how it is to be used.
pub(crate) struct Connection {
    pub device: Device,
    pub queue: Queue,
    pub info: Info,
    pub is_shared: bool,
    pub longest_submission: Duration,
    pub submitting: Arc<Mutex<()>>,
    pub recorder: Recorder,
}

impl Connection {
    pub fn open(options: Options, recorder: Recorder) -> Result<Self, Error> {
        let is_shared = options.shared.is_some();
        let SharedGpu { device, queue, longest_submission, submitting } =
            options.shared.map_or_else(request_device, Ok)?;
        let (adapter, limits) = (device.adapter_info(), device.limits());
        if adapter.device_type == DeviceType::Cpu && !options.forced {
            let name = adapter.name;
            return Err(Error::Missing(format!(
                "{name} is software rendering, which is slower than the CPU's own kernels"
            )));
        }
        // Leave the rest for the desktop, other programs, and any app that shares the device.
        let spare = || {
            card_memory(&device).map_or(MODEST_MEMORY, |all| all / if is_shared { 4 } else { 2 })
        };
        let own_memory = (adapter.device_type == DeviceType::DiscreteGpu).then(spare);
        // Shaders count bytes in 32 bits.
        let largest =
            limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(1 << 31);
        let info = Info {
            name: format!("{} through {}", adapter.name, adapter.backend),
            own_memory: options.simulated_card.or(own_memory),
            // wgpu does not look beyond the local heap, which may be a small part set aside at boot.
            shared_memory: card_memory(&device).map_or(usize::MAX, |heap| heap / 4 * 3),
            largest_buffer: largest as usize,
        };
        Ok(Self { device, queue, info, is_shared, longest_submission, submitting, recorder })
    }
}

fn request_device() -> Result<SharedGpu, Error> {
    let settings = InstanceDescriptor {
        flags: InstanceFlags::empty(),
        // Past its budget, a driver would move buffers to the CPU's memory unasked.
        memory_budget_thresholds: MemoryBudgetThresholds {
            for_resource_creation: Some(95),
            for_device_loss: None,
        },
        ..InstanceDescriptor::new_without_display_handle()
    };
    let fastest = RequestAdapterOptions {
        power_preference: PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = block_on(Instance::new(settings.with_env()).request_adapter(&fastest))
        .map_err(|_| Error::Missing("no driver has an adapter".into()))?;
    let (device, queue) = block_on(adapter.request_device(&DeviceDescriptor {
        required_features: adapter.features() & OPTIONAL_FEATURES,
        required_limits: adapter.limits(),
        memory_hints: MemoryHints::MemoryUsage,
        ..Default::default()
    }))
    .map_err(|cause| Error::Missing(cause.to_string()))?;
    Ok(SharedGpu { longest_submission: LONGEST_SUBMISSION, ..SharedGpu::new(device, queue) })
}

/// The size of a device's largest local heap. wgpu does not report it, so it is known only on
/// Vulkan.
#[cfg(not(target_vendor = "apple"))]
#[expect(unsafe_code, reason = "Vulkan is asked directly")]
fn card_memory(device: &Device) -> Option<usize> {
    /// `VK_MEMORY_HEAP_DEVICE_LOCAL_BIT`
    const DEVICE_LOCAL: u32 = 1;

    // SAFETY: Nothing is destroyed or changed, and the guard keeps both handles alive.
    let properties = unsafe {
        let vulkan = device.as_hal::<wgpu::hal::api::Vulkan>()?;
        vulkan
            .shared_instance()
            .raw_instance()
            .get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let local = properties
        .memory_heaps_as_slice()
        .iter()
        .filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    local.map(|heap| heap.size).max()?.try_into().ok()
}

#[cfg(target_vendor = "apple")]
fn card_memory(_: &Device) -> Option<usize> {
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn vulkan_tells_how_much_memory_a_gpu_has() {
        match request_device() {
            Err(cause) if env::var_os("CI").is_none() => eprintln!("skipped: {cause}"),
            // The specification gives every device a local heap, and no real one has less than this.
            gpu => assert!(card_memory(&gpu.unwrap().device) >= Some(256 << 20)),
        }
    }
}
