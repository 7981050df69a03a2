//! What passes between a [`Gpu`](crate::Gpu) and its driver's thread.

use std::{ops::Range, time::Duration};

use wgpu::{Buffer, BufferView, BufferViewMut};

use crate::{Error, Info, Rates, shaders::Shader};

/// How many buffers the staging ring has: one being filled, one waiting, and one being copied from.
pub(crate) const RING_LEN: usize = 3;

/// The sizes of the buffers that all the kernels share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    /// The activations, in words.
    pub words: usize,
    /// The rounded activations, in runs.
    pub runs: usize,
    /// Each buffer of the staging ring, in bytes.
    pub staging: usize,
    /// The most words that each [`Channel`] downloads at once.
    pub downloads: [usize; 2],
}

impl Sizes {
    /// The size of `Rounded` in common.wgsl.
    pub const RUN_BYTES: usize = 48;

    /// The sizes of the two buffers that shaders read.
    pub fn device_bytes(&self) -> [usize; 2] {
        [4 * self.words, Self::RUN_BYTES * self.runs]
    }

    /// The size of the buffers that are in the CPU's memory on any device.
    pub fn host_bytes(&self) -> usize {
        RING_LEN * self.staging + 4 * self.downloads.iter().sum::<usize>()
    }
}

/// Names a buffer of weights, or of keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub(crate) usize);

/// A way back from the GPU. Each has one download under way at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// For what the CPU is waiting for.
    Results,
    /// For what it will collect later.
    Background,
}

/// What shaders may do with a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read,
    Write,
}

pub(crate) enum Request {
    /// Frees every buffer, and makes the shared ones anew.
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

/// Places are in bytes. A buffer that is `None` is the activations'.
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
