//! Asynchronous reads from flash, straight into memory that a budget can account for.
//!
//! An [`Arena`] allocates [`Slot`]s, which are page-aligned buffers. A [`Flash`] takes a slot, fills it
//! by direct I/O, with no copy and no page cache, and hands it back as a [`Landed`] (completed) read.
//! Any number of threads then share its bytes through [`Lease`]s. Since a slot has one owner at a time
//! and a leased slot is never written, safe code cannot race with the device. [`Pages`] is memory for
//! everything that is not read from flash.
//!
//! A `Flash` reads from a *window*: a byte range of a file. Read offsets are relative to the window.
//!
//! ```
//! use ganglion_flash::{Arena, Flash, Options, Read};
//! # use std::io::Write;
//! # let mut file = tempfile::tempfile()?;
//! # file.write_all(b"header, then the pack")?;
//!
//! // The file holds "header, then the pack"; the window is its last 13 bytes.
//! let mut flash = Flash::open(&file, 8, 13, Options::default())?;
//! let arena = Arena::default();
//! let slot = arena.slot(flash.slot_bytes_at(9, 4)).expect("there is address space");
//!
//! flash.submit(Read { id: 7, offset: 9, len: 4, slot })?;
//! flash.flush();
//!
//! let landed = flash.wait().expect("a read is in flight");
//! landed.result?;
//! assert_eq!((landed.id, landed.slot.bytes()), (7, &b"pack"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod destination;
mod device;
mod direct_reader;
mod flash;
mod gather;
mod mapped;
mod measure;
mod memory;
mod model;
mod options;
mod random;
mod read;
mod retry;
mod source;
mod stamp;
mod uncached;
mod window;
#[cfg(windows)]
pub mod windows;

pub use destination::{Destination, Partial, replace};
pub use direct_reader::DirectReader;
pub use flash::{Flash, slot_bytes};
pub use gather::Part;
pub use mapped::{Mapped, Paging};
pub use measure::measure;
pub use memory::{Arena, Buffer, Lease, Pages, Slot, page_size};
pub use model::{FlashModel, InvalidModel};
pub use options::{Backend, Fallback, Options};
pub use read::{Landed, Read, Refusal, Refused};
pub use source::CACHE_SERIALIZES_DIRECT_READS;
pub use stamp::FileStamp;
pub use uncached::Uncached;

/// Direct reads begin and end at multiples of this many bytes, in the file and in memory.
pub const ALIGN: usize = 4096;
