//! Model architectures, checkpoint readers and the pack file of the Ganglion engine.

mod architecture;
mod checksum;
mod disk;
mod error;
mod layout;
mod manifest;
mod pack;
mod source;
mod validate;

pub use architecture::*;
pub use checksum::{Checksum, checksum};
pub use error::{Error, Result};
pub use layout::*;
pub use manifest::{Manifest, TextFiles};
pub use pack::{Pack, header::PACK_VERSION};
