//! The kernels: each one's settings, and the method of [`Gpu`] that records it.
//!
//! A setting that refers to activations is an offset into the activation buffer, in 32-bit words.
//! For rounded (8-bit) activations it is an offset in runs of 32 values. Rows are contiguous unless
//! a stride is given.

mod attention;
mod elementwise;
mod product;
mod routing;
mod settings;

pub use attention::{Attend, CacheShape, Sequence, Store};
pub use elementwise::{Activate, Add, Function, Normalize, Rotate, Weigh};
pub use product::{Multiply, Piece};
pub(crate) use routing::Tiling;
pub use routing::{Route, Rows, Sort};
pub(crate) use settings::Settings;
use settings::{Word, settings};

use crate::{
    BufferId, Gpu,
    shaders::Shader,
    submission::{Command, Dispatch},
};

/// The number of threads in a workgroup, unless a shader says otherwise.
pub(crate) const THREADS: usize = 256;

/// How much a dispatch does.
struct Work {
    groups: usize,
    bytes: usize,
    macs: usize,
}

impl Work {
    /// The work of a kernel that makes a few passes over this many `floats`.
    fn over(floats: usize, groups: usize) -> Self {
        Self { groups, bytes: 16 * floats, macs: 0 }
    }
}

impl Gpu {
    fn dispatch(
        &mut self,
        (shader, buffer): (Shader, Option<BufferId>),
        (rows, settings): (Rows, impl Settings),
        list: impl IntoIterator<Item = u32>,
        Work { groups, bytes, macs }: Work,
    ) {
        if groups == 0 {
            return;
        }
        let words = &mut self.recording.words;
        let start = words.len();
        words.extend([rows.count.word(), rows.tiles.word(), rows.tiling().rows().word()]);
        settings.write(words);
        let middle = words.len();
        words.extend(list);
        let (settings, list, bytes, macs) =
            (start..middle, middle..words.len(), bytes as f64, macs as f64);
        self.recording.commands.push(Command::Dispatch(Dispatch {
            shader,
            buffer,
            settings,
            list,
            groups,
            bytes,
            macs,
        }));
        self.submit_if_full();
    }
}
