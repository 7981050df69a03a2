//! Prefetch: acting on a policy's guesses about later layers.

use bevy_ecs::prelude::*;

use crate::world::{Awaited, Compute, Guesses, Reader};

/// Submits guesses behind the demands. Those that find no slot are tried again as slots come free.
pub(crate) fn prefetch(
    awaited: Res<Awaited>,
    compute: Res<Compute>,
    mut guesses: ResMut<Guesses>,
    mut reader: Reader,
) -> Result {
    if guesses.clusters.is_empty() {
        return Ok(());
    }
    let _span = compute.recorder.span("fetch ahead", [("clusters", guesses.clusters.len())]);
    reader.fetch(&awaited.0, &mut guesses).map(drop)
}
