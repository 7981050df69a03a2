//! Notices that tell the user when the engine is slower than they may expect, or behaves differently.

use std::{
    fmt, iter,
    sync::{Arc, OnceLock},
};

use bevy_ecs::prelude::*;

/// The notices so far. Clones share them.
#[derive(Clone, Default, Resource)]
pub struct Notices {
    first: Arc<Version>,
    listener: Arc<OnceLock<Box<dyn Fn(&str) + Send + Sync>>>,
}

/// An immutable list that readers may still be borrowing, and a link to the longer list that replaced it.
#[derive(Default)]
struct Version {
    lines: Vec<String>,
    next: OnceLock<Box<Version>>,
}

impl Notices {
    /// All notices so far, oldest first.
    pub fn all(&self) -> &[String] {
        &self.latest().lines
    }

    /// Adds a notice, unless it is a duplicate.
    pub fn say(&self, line: impl Into<String>) {
        let line = line.into();
        while let latest = self.latest()
            && !latest.lines.contains(&line)
        {
            let lines = latest.lines.iter().chain([&line]).cloned().collect();
            if latest.next.set(Box::new(Version { lines, next: OnceLock::new() })).is_ok() {
                self.listener.get().into_iter().for_each(|listener| listener(&line));
            }
        }
    }

    /// Calls `listener` with each later notice, on the thread that adds it. Only the first listener is kept.
    pub fn listen(&self, listener: impl Fn(&str) + Send + Sync + 'static) {
        _ = self.listener.set(Box::new(listener));
    }

    fn latest(&self) -> &Version {
        let versions = iter::successors(Some(&*self.first), |it| it.next.get().map(Box::as_ref));
        versions.last().unwrap_or(&self.first)
    }
}

impl fmt::Debug for Notices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.all()).finish()
    }
}
