//! The one place where a model's sizes are checked, so that all other code can index with them.
//!
//! The architecture comes first. Once its sizes are within the limits no product of them overflows,
//! and a layout only has to agree with it.

mod architecture;
mod layout;

pub(crate) use architecture::architecture;
pub(crate) use layout::manifest;

use crate::{
    TextFiles,
    manifest::{MAX_TEXT_BYTES, MAX_TEXT_FILES, text_too_long},
};

pub(crate) const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_HEAD_DIM: usize = ganglion_kernels::MAX_HEAD_DIM;
pub(crate) const MAX_CLUSTERS: usize = 1 << 18;

/// What is wrong, as a clause.
pub(crate) type Check = Result<(), String>;

macro_rules! ensure {
    ($holds:expr, $($problem:tt)+) => {
        if $holds { Ok(()) } else { Err(format!($($problem)+)) }
    };
}
use ensure;

pub(crate) fn count(what: &str, value: usize, limit: usize) -> Check {
    ensure!((1..=limit).contains(&value), "{what} is {value}, and must be from 1 to {limit}")
}

pub(crate) fn text(files: &TextFiles) -> Check {
    ensure!(files.len() <= MAX_TEXT_FILES, "it has more than {MAX_TEXT_FILES} text files")?;
    files.iter().try_for_each(|(name, bytes)| {
        ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "{}", text_too_long(name))
    })
}
