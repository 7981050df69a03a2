//! A wgpu device whose failures are errors: it may be missing, be lost, run out of memory or hang.

use std::{
    mem,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_lite::future::block_on;
use wgpu::{
    Buffer, BufferDescriptor, BufferUsages, CommandEncoder, DeviceDescriptor, DeviceType, Instance,
    InstanceDescriptor, InstanceFlags, MapMode, MemoryHints, PollError, PollType, PowerPreference,
    Queue, RequestAdapterOptions,
};

use crate::Error;

/// How long a submission may take. Systems reset a GPU that is busy for about this long.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Device {
    pub name: String,
    pub handle: wgpu::Device,
    pub queue: Queue,
    /// The first thing that went wrong, after which nothing is trusted.
    failure: Arc<OnceLock<String>>,
}

impl Device {
    /// Opens the fastest adapter. One that only emulates a GPU is refused, unless it is `forced`.
    pub fn open(forced: bool) -> Result<Self, Error> {
        let unavailable = |cause: &dyn ToString| Error::NoGpu(cause.to_string());
        let settings = InstanceDescriptor {
            flags: InstanceFlags::empty(),
            ..InstanceDescriptor::new_without_display_handle()
        };
        let wanted = RequestAdapterOptions {
            power_preference: PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = block_on(Instance::new(settings.with_env()).request_adapter(&wanted));
        let adapter = adapter.map_err(|_| unavailable(&"no driver offers one"))?;
        let info = adapter.get_info();
        if info.device_type == DeviceType::Cpu && !forced {
            return Err(unavailable(&format_args!(
                "{} is software, and slower than the CPU's own kernels",
                info.name
            )));
        }
        let (handle, queue) = block_on(adapter.request_device(&DeviceDescriptor {
            required_limits: adapter.limits(),
            memory_hints: MemoryHints::MemoryUsage,
            ..Default::default()
        }))
        .map_err(|cause| unavailable(&cause))?;

        // Without a handler, wgpu panics.
        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&failure), Arc::clone(&failure));
        handle.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            _ = on_error.set(error.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
        }));
        handle.set_device_lost_callback(move |_, cause| {
            _ = on_loss.set(format!("the GPU was lost. {cause}"));
        });
        Ok(Self { name: format!("{} through {}", info.name, info.backend), handle, queue, failure })
    }

    /// A buffer that can be copied to and bound whole.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer, Error> {
        let (size, limits) = (bytes as u64, self.handle.limits());
        let most =
            limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(u32::MAX.into());
        if size > most {
            return Err(Error::Failed(format!(
                "the GPU binds at most {most} bytes, and not {size}"
            )));
        }
        let usage = usage | BufferUsages::COPY_DST;
        let buffer = self.handle.create_buffer(&BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        });
        self.check().map(|()| buffer)
    }

    /// Runs some `commands`, and then fills `out` from the start of a buffer that they wrote.
    pub fn read(
        &self,
        commands: CommandEncoder,
        buffer: &Buffer,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let range = ..size_of_val(out) as u64;
        commands.map_buffer_on_submit(buffer, MapMode::Read, range, drop);
        self.queue.submit([commands.finish()]);
        self.wait()?;
        let view =
            buffer.get_mapped_range(range).map_err(|cause| Error::Failed(cause.to_string()))?;
        bytemuck::cast_slice_mut(out).copy_from_slice(&view);
        drop(view);
        buffer.unmap();
        Ok(())
    }

    /// Carries out the writes that are queued, which frees their staging memory and what was dropped.
    pub fn flush(&self) -> Result<(), Error> {
        self.check()?;
        self.queue.submit([]);
        self.wait()
    }

    fn wait(&self) -> Result<(), Error> {
        if let Err(cause) =
            self.handle.poll(PollType::Wait { submission_index: None, timeout: Some(TIMEOUT) })
        {
            if matches!(cause, PollError::Timeout) {
                // Dropping the last handle would wait for it again.
                mem::forget((self.handle.clone(), self.queue.clone()));
            }
            _ = self.failure.set(format!("the GPU did not answer: {cause}"));
        }
        self.check()
    }

    pub fn check(&self) -> Result<(), Error> {
        self.failure.get().map_or(Ok(()), |cause| Err(Error::Failed(cause.trim().to_owned())))
    }
}
