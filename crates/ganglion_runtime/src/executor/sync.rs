//! Every synchronisation and waiting primitive that the executor uses.
//!
//! `tests/interleavings` compiles the modules that import this over a model checker's versions of
//! these names, so they must get none of them from elsewhere.

pub(super) use std::{
    hint::spin_loop,
    sync::{
        Condvar, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize},
    },
    thread::{sleep, yield_now},
    thread_local,
    time::Instant,
};

/// How often to spin before yielding: about the gap between two jobs of one layer.
pub(super) const SPINS: u32 = 1000;
