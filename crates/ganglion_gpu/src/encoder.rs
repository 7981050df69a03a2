//! Encodes recorded commands for wgpu, split into pieces that each take a bounded time.

use std::mem;

use bytemuck::cast_slice;
use wgpu::{
    BindGroup, BindingResource, Buffer, BufferBinding, BufferDescriptor, BufferSize, BufferUsages,
    CommandEncoder, ComputePass, Device, Queue,
};

use crate::{
    Channel, Rates, Sizes,
    pipelines::{Pipelines, bind},
    submission::{Access, Command, Dispatch},
};

/// The size of a dispatch's settings: the strictest alignment that a device may ask of a uniform.
const SETTINGS_WORDS: usize = 64;
/// The maximum number of workgroups per dispatch that every device supports.
const MAX_GROUPS: usize = 65_535;

pub(crate) fn create_buffer(device: &Device, bytes: usize, usage: BufferUsages) -> Buffer {
    let size = bytes.max(Sizes::RUN_BYTES).next_multiple_of(4) as u64;
    device.create_buffer(&BufferDescriptor {
        label: Some("ganglion"),
        size,
        usage,
        mapped_at_creation: false,
    })
}

/// All the buffers but the staging ring's.
pub(crate) struct Buffers {
    words: Buffer,
    rounded: Buffer,
    /// A piece's settings and lists, with the bind group of all three. It grows as needed.
    settings: Option<(Buffer, BindGroup)>,
    /// By [`Channel`], each with whether it has been mapped.
    downloads: [(Buffer, bool); 2],
    /// By [`BufferId`](crate::BufferId).
    others: Vec<(Buffer, BindGroup)>,
}

impl Buffers {
    const STORAGE: BufferUsages =
        BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

    pub fn new(device: &Device, sizes: Sizes) -> Self {
        let [words, rounded] =
            sizes.device_bytes().map(|bytes| create_buffer(device, bytes, Self::STORAGE));
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let downloads =
            sizes.downloads.map(|words| (create_buffer(device, 4 * words, usage), false));
        Self { words, rounded, settings: None, downloads, others: Vec::new() }
    }

    pub fn create(&mut self, device: &Device, pipelines: &Pipelines, access: Access, bytes: usize) {
        let buffer = create_buffer(device, bytes, Self::STORAGE);
        let group =
            bind(device, &pipelines.own_layouts[access as usize], [buffer.as_entire_binding()]);
        self.others.push((buffer, group));
    }

    /// A `channel`'s buffer, ready to be copied to. Its last download must have been dropped.
    pub fn reuse_download(&mut self, channel: Channel) -> Buffer {
        let (buffer, is_mapped) = &mut self.downloads[channel as usize];
        if mem::replace(is_mapped, true) {
            buffer.unmap();
        }
        buffer.clone()
    }

    /// Uploads a piece's `settings` ahead of it.
    fn write_settings(
        &mut self,
        (device, queue): (&Device, &Queue),
        pipelines: &Pipelines,
        settings: &[u32],
    ) {
        let bytes = size_of_val(settings).max(4 * SETTINGS_WORDS);
        self.settings.take_if(|(buffer, _)| buffer.size() < bytes as u64);
        let (buffer, _) = self.settings.get_or_insert_with(|| {
            let buffer = create_buffer(
                device,
                bytes.next_power_of_two(),
                Self::STORAGE | BufferUsages::UNIFORM,
            );
            let size = BufferSize::new(4 * SETTINGS_WORDS as u64);
            let one = BindingResource::Buffer(BufferBinding { buffer: &buffer, offset: 0, size });
            let [lists, words, rounded] =
                [&buffer, &self.words, &self.rounded].map(Buffer::as_entire_binding);
            let group = bind(device, &pipelines.shared_layout, [one, lists, words, rounded]);
            (buffer, group)
        });
        queue.write_buffer(buffer, 0, cast_slice(settings));
    }
}

/// Works through a submission's commands.
pub(crate) struct Encoder<'a> {
    commands: &'a [Command],
    words: &'a [u32],
    staging: Option<&'a Buffer>,
    /// The GPU's measured rates, and the time limit for a piece in seconds.
    pace: Option<(Rates, f64)>,
    /// How many of the first command's workgroups have been encoded in earlier pieces.
    done_groups: usize,
}

/// The part of a command that is in one piece. For a dispatch: a workgroup count and a settings
/// offset.
struct Portion<'a> {
    command: &'a Command,
    groups: usize,
    settings_at: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(
        commands: &'a [Command],
        words: &'a [u32],
        staging: Option<&'a Buffer>,
        pace: Option<(Rates, f64)>,
    ) -> Self {
        Self { commands, words, staging, pace, done_groups: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.commands.is_empty()
    }

    /// Encodes as much as fits in a piece, which must be submitted before the next is made.
    pub fn next_piece(
        &mut self,
        (device, queue): (&Device, &Queue),
        pipelines: &Pipelines,
        buffers: &mut Buffers,
    ) -> CommandEncoder {
        let (portions, settings) = self.cut();
        buffers.write_settings((device, queue), pipelines, &settings);
        let mut encoder = device.create_command_encoder(&Default::default());
        let is_dispatch = |portion: &Portion| matches!(portion.command, Command::Dispatch(_));
        for run in portions.chunk_by(|a, b| is_dispatch(a) && is_dispatch(b)) {
            let (source, from, target, at) = match *run[0].command {
                Command::Dispatch(_) => {
                    dispatch(
                        &mut encoder.begin_compute_pass(&Default::default()),
                        run,
                        pipelines,
                        buffers,
                    );
                    continue;
                }
                Command::Upload { ref from, to, at } => {
                    let target = to.map_or(&buffers.words, |id| &buffers.others[id.0].0);
                    (self.staging.expect("an upload has been staged"), from.clone(), target, at)
                }
                Command::Download { ref from, to, at } => {
                    (&buffers.words, from.clone(), &buffers.downloads[to as usize].0, at)
                }
                Command::Copy { from, to, len } => {
                    (&buffers.others[from.0].0, 0..len, &buffers.others[to.0].0, 0)
                }
            };
            encoder.copy_buffer_to_buffer(
                source,
                from.start as u64,
                target,
                at as u64,
                from.len() as u64,
            );
        }
        encoder
    }

    /// Takes the next piece's commands, and lays out their settings and lists. A piece has at least
    /// one copy or one workgroup.
    fn cut(&mut self) -> (Vec<Portion<'a>>, Vec<u32>) {
        let (mut portions, mut settings) = (Vec::new(), Vec::new());
        let mut left = self.pace.map_or(f64::INFINITY, |(_, seconds)| seconds);
        while let Some(command) = self.commands.first() {
            let all = if let Command::Dispatch(dispatch) = command { dispatch.groups } else { 1 };
            let each = self.pace.map_or(0.0, |(rates, _)| seconds(&rates, command)) / all as f64;
            let fitting = ((left / each) as usize).max(usize::from(portions.is_empty()));
            let groups @ 1.. = fitting.min(all - self.done_groups).min(MAX_GROUPS) else { break };
            let settings_at = settings.len();
            if let Command::Dispatch(Dispatch { settings: own, list, .. }) = command {
                settings.extend(
                    [self.done_groups, settings_at + SETTINGS_WORDS].map(|word| word as u32),
                );
                settings.extend(&self.words[own.clone()]);
                settings.resize(settings_at + SETTINGS_WORDS, 0);
                settings.extend(&self.words[list.clone()]);
                settings.resize(settings.len().next_multiple_of(SETTINGS_WORDS), 0);
            }
            portions.push(Portion { command, groups, settings_at });
            left -= each * groups as f64;
            self.done_groups = (self.done_groups + groups) % all;
            self.commands = &self.commands[usize::from(self.done_groups == 0)..];
        }
        (portions, settings)
    }
}

fn seconds(rates: &Rates, command: &Command) -> f64 {
    match command {
        Command::Dispatch(dispatch) => {
            rates.dispatch + rates.compute_seconds(dispatch.bytes, dispatch.macs)
        }
        Command::Upload { from, .. } | Command::Download { from, .. } => {
            from.len() as f64 / rates.upload
        }
        Command::Copy { len, .. } => 2.0 * *len as f64 / rates.memory,
    }
}

fn dispatch(
    pass: &mut ComputePass,
    portions: &[Portion],
    pipelines: &Pipelines,
    buffers: &Buffers,
) {
    let shared = buffers.settings.as_ref().map(|(_, group)| group);
    for &Portion { command, groups, settings_at } in portions {
        let Command::Dispatch(Dispatch { shader, buffer, .. }) = command else { continue };
        pass.set_pipeline(pipelines.get(*shader));
        pass.set_bind_group(0, shared, &[4 * settings_at as u32]);
        if let Some(id) = buffer {
            pass.set_bind_group(1, &buffers.others[id.0].1, &[]);
        }
        pass.dispatch_workgroups(groups as u32, 1, 1);
    }
}
