//! The messages between a [`Gpu`](crate::Gpu) and its driver thread.

use std::{ops::Range, time::Duration};

use wgpu::{Buffer, BufferView, BufferViewMut};

use crate::{Error, Info, Rates, shaders::Shader};

/// How many buffers the staging ring has: one being filled, one waiting, and one being copied from.
pub(crate) const RING_LEN: usize = 3;

/// The sizes of the buffers that all the kernels share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    /// The size of the activation buffer, in 32-bit words.
    pub words: usize,
    /// The size of the 8-bit activation buffer, in runs of 32 values.
    pub runs: usize,
    /// Each buffer of the staging ring, in bytes.
    pub staging: usize,
    /// The maximum size of one download on each [`Channel`], in words.
    pub downloads: [usize; 2],
}

impl Sizes {
    /// The size of `Rounded` in common.wgsl.
    pub const RUN_BYTES: usize = 48;

    /// The sizes of the two activation buffers, in bytes.
    pub fn device_bytes(&self) -> [usize; 2] {
        [4 * self.words, Self::RUN_BYTES * self.runs]
    }

    /// The total bytes of the staging and download buffers, which are always in the CPU's memory.
    pub fn host_bytes(&self) -> usize {
        RING_LEN * self.staging + 4 * self.downloads.iter().sum::<usize>()
    }
}

/// A handle to a buffer of weights, or of keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub(crate) usize);

/// A channel for downloads from the GPU. Each can have one download in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// For results that the CPU is waiting for.
    Results,
    /// For data that the CPU will collect later.
    Background,
}

/// What shaders may do with a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read,
    Write,
}

pub(crate) enum Request {
    /// Frees every buffer, and recreates the shared ones.
    Allocate(Sizes),
    /// Makes the buffer that has the next [`BufferId`].
    Create(Access, usize),
    /// From now on, cuts submissions that would take too long at these rates.
    Pace(Rates),
    Submit(Submission),
    /// Replies once all that came before is done.
    Finish,
}

pub(crate) enum Reply {
    Opened(Info),
    /// A buffer of the ring is free.
    Staging(Staging),
    Downloaded(Channel, BufferView),
    Finished,
    /// The device has been busy for this long. Like any reply, it shows that the driver is not stuck.
    Worked(Duration),
    /// The last reply.
    Failed(Error),
}

/// A buffer of the ring, while it is mapped.
pub(crate) struct Staging {
    pub view: BufferViewMut,
    pub buffer: Buffer,
    pub used: usize,
}

#[derive(Default)]
pub(crate) struct Submission {
    pub commands: Vec<Command>,
    /// The dispatches' settings and lists.
    pub words: Vec<u32>,
    pub staging: Option<Staging>,
}

/// Offsets are in bytes. A buffer of `None` means the activation buffer.
pub(crate) enum Command {
    Dispatch(Dispatch),
    Upload { from: Range<usize>, to: Option<BufferId>, at: usize },
    Download { from: Range<usize>, to: Channel, at: usize },
    Copy { from: BufferId, to: BufferId, len: usize },
}

pub(crate) struct Dispatch {
    pub shader: Shader,
    /// What it binds besides the shared buffers.
    pub buffer: Option<BufferId>,
    /// Its parts of [`Submission::words`].
    pub settings: Range<usize>,
    pub list: Range<usize>,
    pub groups: usize,
    /// About how much it reads, and how many multiply-adds it takes.
    pub bytes: f64,
    pub macs: f64,
}
