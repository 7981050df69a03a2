//! Any other system is left to place and rank threads as it sees fit.

use super::{CoreClass, Cores};

pub fn detect() -> Option<Cores> {
    None
}

pub fn seat(_class: Option<&CoreClass>, _has_yielded: bool) {}

pub fn lower_priority() {}
