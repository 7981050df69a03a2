//! Model architectures, checkpoint readers and the pack file of the Ganglion engine.

mod architecture;
mod checksum;
mod layout;
mod manifest;
mod pack;

pub use architecture::*;
pub use checksum::{Checksum, checksum};
pub use layout::*;
pub use manifest::{Manifest, TextFiles};
