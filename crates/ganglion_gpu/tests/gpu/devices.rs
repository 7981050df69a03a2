//! A device as an app would have one.

use std::io::{self, Write};

use futures_lite::future::block_on;
use ganglion_gpu::wgpu::{
    Device, DeviceDescriptor, Features, Instance, InstanceDescriptor, InstanceFlags, Queue,
};

/// One with as many of the `features` as the adapter has. Without an adapter the test is skipped,
/// or under CI fails.
pub fn request(features: Features) -> Option<(Device, Queue)> {
    let settings = InstanceDescriptor {
        flags: InstanceFlags::empty(),
        ..InstanceDescriptor::new_without_display_handle()
    };
    let adapter = block_on(Instance::new(settings).request_adapter(&Default::default()))
        .inspect_err(|cause| {
            assert!(std::env::var_os("CI").is_none(), "{cause}");
            // Past the harness, which hides what a passing test prints.
            _ = writeln!(io::stderr(), "skipped, for want of a GPU");
        });
    let adapter = adapter.ok()?;
    let wanted =
        DeviceDescriptor { required_features: features & adapter.features(), ..Default::default() };
    Some(block_on(adapter.request_device(&wanted)).unwrap())
}
