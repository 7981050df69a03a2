//! The Crooked Lantern: a tavern whose people are a language model.
//!
//! Each module shows one part of the plugin.
//!
//! | Module | Shows |
//! |---|---|
//! | `cast` | Conversations, and streaming speech bubbles |
//! | `lore` | Embeddings, which find what a character should remember |
//! | `quest` | A typed reply |
//! | `shop` | A choice, and a tool that is a system |
//! | `models` | Loading, switching and unloading; a model as an asset; a script; diagnostics |
//! | `saves` | Conversations in the game's own save file |
//! | `engine_panel` | A system that reads the engine's own world |

mod cast;
mod engine_panel;
mod lore;
mod models;
mod quest;
mod saves;
mod shop;
mod ui;

use std::time::Duration;

use bevy::{
    prelude::*,
    window::WindowResolution,
    winit::{UpdateMode, WinitSettings},
};
use bevy_ganglion::{GanglionDiagnosticsPlugin, prelude::*};

/// Runs the game. On Android it is the activity's entry point.
#[bevy_main]
pub fn main() {
    let window = Window {
        title: "The Crooked Lantern".into(),
        resolution: WindowResolution::new(1100, 620),
        ..default()
    };
    // Nothing moves but text, so the cores are better left to the model.
    let frames = UpdateMode::reactive_low_power(Duration::from_secs(1) / 20);
    App::new()
        // On Android it has to come first, to keep Bevy from reading a model into memory.
        .add_plugins((GanglionPlugin::default(), GanglionDiagnosticsPlugin))
        .add_plugins(DefaultPlugins.set(WindowPlugin { primary_window: Some(window), ..default() }))
        .insert_resource(WinitSettings { focused_mode: frames, unfocused_mode: frames })
        .add_plugins((ui::plugin, models::plugin, cast::plugin, lore::plugin))
        .add_plugins((quest::plugin, shop::plugin, saves::plugin, engine_panel::plugin))
        .run();
}
