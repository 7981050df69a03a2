//! Suspends the models while the app is in the background.

use bevy_ecs::prelude::*;
use bevy_window::AppLifecycle;

use super::Ganglion;

/// An app gets one frame after it has been told that it is leaving the screen, which is enough: a
/// suspension is carried out on the model's own thread.
pub(super) fn follow_lifecycle(
    mut changes: MessageReader<AppLifecycle>,
    mut ganglion: If<ResMut<Ganglion>>,
) {
    if let Some(latest) = changes.read().last() {
        ganglion
            .set_background(matches!(latest, AppLifecycle::WillSuspend | AppLifecycle::Suspended));
    }
}
