//! A quest that a character makes up, as a value that the game can use.

use bevy::{
    prelude::*,
    ui_widgets::{Activate, observe},
};
use bevy_ganglion::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    cast::Listening,
    ui::{Panels, Toast, button, heading, paragraph},
};

/// The bounds keep a small model from rambling.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Quest {
    #[schemars(length(max = 40))]
    title: String,
    place: Place,
    #[schemars(length(max = 160))]
    task: String,
    #[schemars(range(min = 5, max = 50))]
    reward: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
enum Place {
    Mine,
    Mill,
    Marsh,
    Road,
}

#[derive(Resource, Clone, Default, Serialize, Deserialize)]
pub struct Journal(Option<Quest>);

#[derive(Component)]
struct QuestText;

pub fn plugin(app: &mut App) {
    app.init_resource::<Journal>()
        .add_systems(PostStartup, add_panel)
        .add_systems(Update, show_quest.run_if(resource_changed::<Journal>));
}

fn add_panel(panels: Res<Panels>, mut commands: Commands) {
    let mut journal = commands.entity(panels.journal);
    journal.with_child(heading("Quest")).with_child((
        QuestText,
        paragraph(),
        Node { flex_grow: 1.0, ..default() },
    ));
    journal.with_child((button("Ask for work"), observe(ask_for_work)));
}

/// The quest is requested from a clone of the conversation, so that the character's own history has
/// only speech in it.
fn ask_for_work(
    _: On<Activate>,
    listener: Single<&Conversation, With<Listening>>,
    mut toast: Single<&mut Text, With<Toast>>,
    mut commands: Commands,
) {
    toast.0 = "You ask for work.".into();
    let mut fork = listener.clone();
    fork.push(Turn::user(
        "Give me a quest, in JSON: a short title, the place (Mine, Mill, Marsh or Road), my task in one \
         short sentence, and my reward in coins.",
    ));
    let question = Request::from(&fork).max_tokens(200).tool_choice(ToolChoice::None);
    commands.ask_for::<Quest>(question).observe(
        |quest: On<Replied<Quest>>, mut journal: ResMut<Journal>| {
            journal.0 = Some(quest.value.clone());
        },
    );
}

fn show_quest(journal: Res<Journal>, mut text: Single<&mut Text, With<QuestText>>) {
    let describe = |Quest { title, place, task, reward }: &Quest| {
        format!("{title}\n\n{task}\n\nAt the {place:?}, for {reward} coins")
    };
    text.0 = journal.0.as_ref().map(describe).unwrap_or_default();
}
