//! A step's first error, and the requests that it fails.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use bevy_ecs::prelude::*;

use super::{Routes, Run};
use crate::{Error, executor::spin_lock};

/// The first error of this step, which ends it. Any thread may raise one, through a shared reference.
#[derive(Default, Resource)]
pub(crate) struct Fault {
    raised: AtomicBool,
    error: Mutex<Option<(Error, FailedRows)>>,
}

/// The rows that cannot be computed. Sequences with none of these rows repeat the step.
#[derive(Clone, Copy)]
pub(crate) enum FailedRows {
    All,
    Row(usize),
    /// Those that are routed to this expert of the layer where the step ended.
    Expert(usize),
}

impl Fault {
    /// Fails every sequence in the batch.
    pub fn raise(&self, error: Error) {
        self.raise_for(FailedRows::All, error);
    }

    pub fn raise_for(&self, victims: FailedRows, error: Error) {
        spin_lock(&self.error).get_or_insert((error, victims));
        self.raised.store(true, Ordering::Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed)
    }

    pub fn take(&mut self) -> Option<(Error, FailedRows)> {
        *self.raised.get_mut() = false;
        spin_lock(&self.error).take()
    }
}

impl FailedRows {
    pub fn include(self, run: &Run, routes: &Routes) -> bool {
        match self {
            Self::All => true,
            Self::Row(row) => run.rows.contains(&row),
            Self::Expert(expert) => {
                routes.rows[routes.of(expert)].iter().any(|&row| run.rows.contains(&(row as usize)))
            }
        }
    }
}
