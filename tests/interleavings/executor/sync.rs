//! The executor's `sync` module, as the checker sees it.

use std::{
    convert::identity,
    sync::atomic::{
        self as real,
        Ordering::{self, Acquire, Relaxed, SeqCst},
    },
    time::Duration,
};

pub use loom::{
    hint::spin_loop,
    sync::{Condvar, Mutex, MutexGuard},
    thread::yield_now,
};

/// Every spin is like the first.
pub const SPINS: u32 = 1;

pub fn sleep(_: Duration) {
    yield_now();
}

/// A clock by which every wait has been long, so that workers go to sleep whenever they can.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        Duration::MAX
    }
}

macro_rules! per_thread {
    (static $name:ident: $type:ty = const $value:block;) => {
        loom::thread_local!(static $name: $type = $value);
    };
}
pub(crate) use per_thread as thread_local;

/// Defines an atomic with sequential consistency, which `loom` takes for acquire and release.
///
/// Once a variable has had such a write, such a load of it sees the latest value. If either side is
/// any weaker, the load may still be stale.
macro_rules! atomic {
    ($name:ident$(<$generic:ident>)?, $value:ty: $($update:ident),*) => {
        pub struct $name$(<$generic>)? {
            value: loom::sync::atomic::$name$(<$generic>)?,
            is_sequential: real::AtomicBool,
        }

        impl$(<$generic>)? Default for $name$(<$generic>)? {
            fn default() -> Self {
                Self::new(Default::default())
            }
        }

        #[allow(dead_code, reason = "not every type is put to every use")]
        impl$(<$generic>)? $name$(<$generic>)? {
            pub fn new(value: $value) -> Self {
                Self { value: value.into(), is_sequential: false.into() }
            }

            pub fn load(&self, order: Ordering) -> $value {
                let must_be_latest = || order == SeqCst && self.is_sequential.load(Relaxed);
                // Another thread can run, and write, between the first look and the load.
                let value = (!must_be_latest()).then(|| self.value.load(order));
                value.filter(|_| !must_be_latest()).unwrap_or_else(|| self.latest())
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.value.store(value, order);
                self.note(order);
            }

            pub fn fetch_update(
                &self,
                order: Ordering,
                failure: Ordering,
                update: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                self.value.fetch_update(order, failure, update).inspect(|_| self.note(order))
            }

            $(pub fn $update(&self, value: $value, order: Ordering) -> $value {
                let old = self.value.$update(value, order);
                self.note(order);
                old
            })*

            /// An exchange sees the latest value, and this one leaves it as it is.
            fn latest(&self) -> $value {
                let any = Default::default();
                self.value.compare_exchange(any, any, Acquire, Acquire).unwrap_or_else(identity)
            }

            fn note(&self, order: Ordering) {
                self.is_sequential.fetch_or(order == SeqCst, Relaxed);
            }
        }
    };
}

atomic!(AtomicBool, bool: swap);
atomic!(AtomicPtr<T>, *mut T:);
atomic!(AtomicU32, u32: fetch_sub);
atomic!(AtomicU64, u64: fetch_or);
atomic!(AtomicUsize, usize: fetch_add, fetch_sub);
