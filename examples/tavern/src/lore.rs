//! What the townsfolk know. The fact that is closest to the player's words goes into the prompt.

use bevy::prelude::*;
use bevy_ganglion::prelude::*;

use crate::{
    cast::{Innkeeper, Listening, Say},
    shop,
    ui::{Panels, heading, paragraph},
};

const FACTS: [&str; 5] = [
    "The silver mine was sealed after seven miners vanished in its deepest shaft.",
    "The old mill was burned by the miller's own son, who hoped to hide his debts.",
    "Wolves have hunted on the north road at night ever since the long frost.",
    "A witch lives in the marsh, and trades cures for secrets.",
    "The baron has doubled the tax on grain to pay for his daughter's wedding.",
];

#[derive(Resource, Default)]
struct Lore {
    /// One for each of the [`FACTS`], once the current model has made them.
    embeddings: Vec<Embedding>,
    /// What the player has said, and to whom, while the facts' embeddings are not ready.
    unanswered: Vec<(Entity, String)>,
}

#[derive(Component)]
struct Recalled;

/// The player has said something that is not an order for the bar.
#[derive(EntityEvent)]
pub struct SmallTalk {
    pub entity: Entity,
    pub text: String,
}

pub fn plugin(app: &mut App) {
    app.init_resource::<Lore>()
        .add_systems(Startup, add_panel.after(shop::add_panel))
        .add_observer(embed_facts)
        .add_observer(overhear)
        .add_observer(|talk: On<SmallTalk>, mut lore: ResMut<Lore>| {
            lore.unanswered.push((talk.entity, talk.text.clone()))
        })
        .add_systems(Update, recall.run_if(model_ready));
}

fn add_panel(panels: Res<Panels>, mut commands: Commands) {
    commands.entity(panels.journal).with_child(heading("Lore")).with_child((Recalled, paragraph()));
}

/// A chat model's hidden state predicts the next word, so this prompt makes that word the text's topic.
/// A model that was trained for embeddings would not need it.
fn topic_of(text: &str) -> String {
    format!("This text: \"{text}\" is about, in one word: \"")
}

/// Embeddings from different models are not comparable, so each new model embeds the facts again.
fn embed_facts(_: On<ModelLoaded>, mut lore: ResMut<Lore>, mut commands: Commands) {
    lore.embeddings.clear();
    commands.embed(FACTS.map(topic_of)).observe(|facts: On<Embedded>, mut lore: ResMut<Lore>| {
        lore.embeddings.clone_from(&facts.embeddings);
    });
}

/// What is said to the innkeeper is handled by the `shop` module first.
fn overhear(
    said: On<Say>,
    listener: Single<Entity, (With<Listening>, Without<Innkeeper>)>,
    mut commands: Commands,
) {
    commands.trigger(SmallTalk { entity: *listener, text: said.0.clone() });
}

fn recall(mut lore: ResMut<Lore>, mut commands: Commands) {
    if lore.embeddings.is_empty() || lore.unanswered.is_empty() {
        return;
    }
    let (listener, text) = lore.unanswered.remove(0);
    commands.embed([topic_of(&text)]).observe(
        move |words: On<Embedded>,
              lore: Res<Lore>,
              mut recalled: Single<&mut Text, With<Recalled>>,
              mut commands: Commands| {
            let closest =
                words.embeddings[0].rank(&lore.embeddings).first().map(|&(index, _)| FACTS[index]);
            recalled.0 = closest.unwrap_or_default().into();
            let hint = closest.map(|fact| format!("(You know this: {fact})\n"));
            let prompt = Prompt::user(listener, hint.unwrap_or_default() + &text);
            commands.trigger(prompt.with_tool_choice(ToolChoice::None));
        },
    );
}
