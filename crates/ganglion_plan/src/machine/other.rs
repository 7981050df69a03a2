//! Any other system that `sysinfo` knows.

use super::{Bytes, MachineMemory};

pub fn memory() -> Option<MachineMemory> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory();
    let (total, free) = (Bytes(system.total_memory()), Bytes(system.available_memory()));
    (total > Bytes(0)).then_some(MachineMemory { total, free, limit: None })
}
