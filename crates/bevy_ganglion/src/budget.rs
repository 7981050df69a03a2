//! From a budget to the memory that it comes to on this machine.

use ganglion_plan::MachineMemory;

use crate::{Budget, Bytes, Error, ErrorKind, Result};

pub(crate) fn resolve(budget: Budget) -> Result<Bytes> {
    budget.resolve().map_err(|cause| {
        Error::new(ErrorKind::System, format_args!("{cause}: give the budget as a size"))
    })
}

/// What an engine with an automatic budget watches while it runs.
pub(crate) fn free_memory() -> Option<Bytes> {
    MachineMemory::now().ok().map(|memory| memory.free)
}
