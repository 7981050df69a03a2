//! Fetch: starting the reads that this layer cannot do without.

use bevy_ecs::prelude::*;

use crate::world::{Awaited, Compute, Guesses, Reader};

/// Submits as many of the awaited clusters as there are slots for, in the order of the pack.
pub(crate) fn fetch(awaited: Res<Awaited>, compute: Res<Compute>, mut reader: Reader) -> Result {
    if awaited.0.is_empty() {
        return Ok(());
    }
    let _span = compute.recorder.span("fetch", [("clusters", awaited.0.len())]);
    reader.fetch(&awaited.0, &mut Guesses::default()).map(drop)
}
