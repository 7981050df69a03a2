//! The game's own save file, with the conversations in it.

use std::{collections::BTreeMap, fs, path::PathBuf};

use bevy::{
    prelude::*,
    ui_widgets::{Activate, observe},
};
use bevy_ganglion::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{
    models,
    quest::Journal,
    shop::Purse,
    ui::{Panels, Toast, button, heading},
};

/// The save borrows the conversations, because a clone is a fork and would lose any reply in progress.
#[derive(Serialize, Deserialize)]
struct SaveFile<C> {
    purse: Purse,
    journal: Journal,
    cast: BTreeMap<String, C>,
}

pub fn plugin(app: &mut App) {
    app.add_systems(Startup, add_buttons.after(models::add_menu));
}

fn add_buttons(panels: Res<Panels>, mut commands: Commands) {
    let on_save =
        |_: On<Activate>, mut commands: Commands| commands.run_system_cached(save.pipe(report));
    let on_load =
        |_: On<Activate>, mut commands: Commands| commands.run_system_cached(load.pipe(report));
    let mut menu = commands.entity(panels.menu);
    menu.with_child(heading("Game"));
    menu.with_child((button("Save"), observe(on_save)))
        .with_child((button("Load"), observe(on_load)));
}

fn folder() -> Result<PathBuf> {
    #[cfg(target_os = "android")]
    let base = bevy::android::ANDROID_APP.get().and_then(|app| app.internal_data_path());
    #[cfg(target_os = "ios")]
    let base = std::env::home_dir().map(|home| home.join("Documents"));
    #[cfg(not(any(target_os = "android", target_os = "ios")))]
    let base = bevy::platform::dirs::preferences_dir();
    Ok(base.ok_or("there is no folder for saves")?.join("ganglion-tavern"))
}

fn save(
    purse: Res<Purse>,
    journal: Res<Journal>,
    cast: Query<(&Name, &Conversation)>,
) -> Result<String> {
    let cast = cast.iter().map(|(name, conversation)| (name.to_string(), conversation)).collect();
    let bytes =
        serde_json::to_vec(&SaveFile { purse: purse.clone(), journal: journal.clone(), cast })?;
    let folder = folder()?;
    fs::create_dir_all(&folder)?;
    // Replace the old save only once the new one is complete.
    fs::write(folder.join("save.partial"), &bytes)?;
    fs::rename(folder.join("save.partial"), folder.join("save.json"))?;
    Ok(format!("Saved, in {} bytes.", bytes.len()))
}

fn load(
    cast: Query<(Entity, &Name), With<Conversation>>,
    mut commands: Commands,
) -> Result<String> {
    let mut file: SaveFile<Conversation> =
        serde_json::from_slice(&fs::read(folder()?.join("save.json"))?)?;
    for (entity, name) in &cast {
        if let Some(conversation) = file.cast.remove(name.as_str()) {
            commands.entity(entity).insert(conversation);
        }
    }
    commands.insert_resource(file.purse);
    commands.insert_resource(file.journal);
    Ok("Loaded.".into())
}

fn report(In(outcome): In<Result<String>>, mut toast: Single<&mut Text, With<Toast>>) {
    toast.0 = outcome.unwrap_or_else(|error| format!("That did not work: {error}"));
}
