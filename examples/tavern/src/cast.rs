//! The people in the room. Each is an entity with a `Conversation`, and a bubble that shows its reply.

use bevy::prelude::*;
use bevy_ganglion::prelude::*;

use crate::{
    shop::{Buy, MENU},
    ui::{GOLD, INK, PARCHMENT, Panels, Toast, label},
};

/// Every system prompt opens with this, so it is computed once.
const SETTING: &str = "You are a character in a fantasy game, in a tavern called the Crooked Lantern. \
    Speak only as yourself, in one or two short sentences.";

/// The player has said something to whoever is [`Listening`].
#[derive(Event)]
pub struct Say(pub String);

/// Marks the character that the player is talking to.
#[derive(Component)]
pub struct Listening;

/// Marks the character who sells things.
#[derive(Component)]
pub struct Innkeeper;

/// The text in a character's speech bubble.
#[derive(Component)]
pub struct Bubble(Entity);

pub fn plugin(app: &mut App) {
    app.add_systems(Startup, enter)
        .add_systems(Update, (fill_bubbles, mark_listener))
        .add_observer(|said: On<Say>, mut toast: Single<&mut Text, With<Toast>>| {
            toast.0 = format!("You: {}", said.0);
        })
        .add_observer(|failed: On<ReplyFailed>, mut toast: Single<&mut Text, With<Toast>>| {
            toast.0 = failed.error.to_string();
        });
}

fn character(role: &str) -> Conversation {
    Conversation::new([Turn::system(format!("{SETTING} {role}"))])
        .with_sampling(Sampling::default().with_temperature(0.5).with_random_seed())
        .with_thinking(false)
        .with_max_tokens(72)
        .with_stop("\n\n")
}

fn enter(panels: Res<Panels>, mut commands: Commands) {
    let menu = MENU.map(|(item, price)| format!("{item:?} for {price} coins")).join(", ");
    let marta = character(&format!("You are Marta, the innkeeper. You sell {menu}."));
    let marta = figure(
        &mut commands,
        "Marta",
        Color::srgb(0.62, 0.20, 0.18),
        marta.with_typed_tool::<Buy>(),
    );
    let odo = character("You are Odo, a gloomy old miner who has seen too much.");
    let odo = figure(&mut commands, "Odo", Color::srgb(0.22, 0.36, 0.46), odo);
    commands.entity(marta).insert((Innkeeper, Listening));
    commands.entity(panels.room).add_children(&[marta, odo]);
}

fn figure(
    commands: &mut Commands,
    name: &'static str,
    coat: Color,
    conversation: Conversation,
) -> Entity {
    let text = commands.spawn(label("", 16.0, INK)).id();
    let bubble = Node {
        width: percent(100),
        padding: px(12).all(),
        margin: px(10).bottom(),
        border: px(3).all(),
        border_radius: BorderRadius::all(px(14)),
        ..default()
    };
    let bubble = commands.spawn((bubble, BackgroundColor(PARCHMENT))).add_child(text).id();
    let shape = |width: u32, height: u32, border_radius| Node {
        width: px(width),
        height: px(height),
        flex_shrink: 0.0,
        border_radius,
        align_items: AlignItems::Center,
        justify_content: JustifyContent::SpaceEvenly,
        ..default()
    };
    let eye = || (shape(8, 8, BorderRadius::MAX), BackgroundColor(INK));
    let head = (
        shape(72, 72, BorderRadius::MAX),
        BackgroundColor(Color::srgb(0.90, 0.71, 0.56)),
        children![eye(), eye()],
    );
    let body = (
        shape(130, 96, BorderRadius::top(px(48))),
        BackgroundColor(coat),
        children![label(name, 18.0, PARCHMENT)],
    );
    let place = Node {
        width: percent(50),
        flex_direction: FlexDirection::Column,
        align_items: AlignItems::Center,
        justify_content: JustifyContent::End,
        ..default()
    };
    let mut figure = commands.spawn((Name::new(name), conversation, Bubble(text), place));
    figure.add_child(bubble).with_child(head).with_child(body).observe(turn_to).id()
}

fn turn_to(
    click: On<PointerClick>,
    listener: Single<Entity, With<Listening>>,
    mut commands: Commands,
) {
    commands.entity(*listener).remove::<Listening>();
    commands.entity(click.entity).insert(Listening);
}

/// Shows the reply so far, or else the last thing that was said aloud.
fn fill_bubbles(
    cast: Query<
        (&Conversation, &ReplyState, &Bubble),
        Or<(Changed<ReplyState>, Changed<Conversation>)>,
    >,
    mut texts: Query<&mut Text>,
) -> Result {
    for (conversation, state, bubble) in &cast {
        let replies = conversation.messages().iter().rev().filter(|turn| turn.role == "assistant");
        let is_speech = |text: &&str| !text.is_empty();
        let said = match state.is_replying() {
            true => Some(state.text()).filter(is_speech),
            false => replies.filter_map(Turn::text).find(is_speech),
        };
        texts.get_mut(bubble.0)?.0 = said.unwrap_or("...").trim().into();
    }
    Ok(())
}

fn mark_listener(
    cast: Query<(&Bubble, Has<Listening>)>,
    parents: Query<&ChildOf>,
    mut borders: Query<&mut BorderColor>,
) -> Result {
    for (bubble, is_listening) in &cast {
        let color = if is_listening { GOLD } else { INK };
        borders.get_mut(parents.get(bubble.0)?.parent())?.set_if_neq(BorderColor::all(color));
    }
    Ok(())
}
