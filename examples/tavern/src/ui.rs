//! The screen's panels, and the few widgets that fill them.

use bevy::{
    input_focus::{
        AutoFocus,
        tab_navigation::{TabIndex, TabNavigationPlugin},
    },
    prelude::*,
    text::{EditableText, TextCursorStyle},
    ui_widgets::{Activate, Button, TextInput, observe},
};

use crate::cast::Say;

pub const INK: Color = Color::srgb(0.16, 0.10, 0.06);
pub const PARCHMENT: Color = Color::srgb(0.96, 0.91, 0.79);
pub const GOLD: Color = Color::srgb(0.95, 0.72, 0.28);
const WALL: Color = Color::srgb(0.24, 0.15, 0.10);
pub const WOOD: Color = Color::srgb(0.45, 0.28, 0.15);

/// The panels that the other modules add to, in `Startup`.
#[derive(Resource)]
pub struct Panels {
    pub menu: Entity,
    pub room: Entity,
    pub journal: Entity,
}

/// A line for the player, about what has just happened.
#[derive(Component)]
pub struct Toast;

pub fn plugin(app: &mut App) {
    app.add_plugins(TabNavigationPlugin)
        .insert_resource(ClearColor(WALL))
        .add_systems(PreStartup, lay_out)
        .add_systems(Update, submit);
}

pub fn label(text: impl Into<String>, size: f32, color: Color) -> impl Bundle {
    (Text::new(text), TextFont::from_font_size(size), TextColor(color))
}

pub fn heading(text: &str) -> impl Bundle {
    (label(text, 17.0, GOLD), Node { margin: px(8).top(), ..default() })
}

pub fn paragraph() -> impl Bundle {
    label("", 14.0, PARCHMENT)
}

pub fn button(text: &str) -> impl Bundle + use<> {
    let node = Node {
        padding: UiRect::axes(px(10), px(6)),
        border_radius: BorderRadius::all(px(5)),
        ..default()
    };
    (Button, node, BackgroundColor(WOOD), children![label(text.to_owned(), 14.0, PARCHMENT)])
}

fn column(width: Val) -> Node {
    Node {
        width,
        flex_direction: FlexDirection::Column,
        padding: px(12).all(),
        row_gap: px(6),
        ..default()
    }
}

fn lay_out(mut commands: Commands) {
    commands.spawn((Camera2d, Msaa::Off));
    let side = || (Node { flex_shrink: 0.0, ..column(px(235)) }, BackgroundColor(INK));
    let (menu, journal) = (commands.spawn(side()).id(), commands.spawn(side()).id());
    let room = Node { flex_grow: 1.0, min_height: px(0), column_gap: px(16), ..default() };
    let room = commands.spawn((room, BorderColor::all(WOOD))).id();

    let line = |text: &'static str| {
        (
            button(text),
            observe(move |_: On<Activate>, mut commands: Commands| {
                commands.trigger(Say(text.into()))
            }),
        )
    };
    let lines = children![
        line("An ale, please."),
        line("What happened in the mine?"),
        line("Who burned the mill?")
    ];
    let field = (
        Node { padding: px(8).all(), ..default() },
        (
            TextInput,
            EditableText::default(),
            AutoFocus,
            TabIndex(0),
            TextCursorStyle::default(),
            TextLayout::no_wrap(),
        ),
        (TextFont::from_font_size(16.0), TextColor(PARCHMENT), BackgroundColor(INK)),
    );
    let controls = [
        commands.spawn((Node { height: px(18), ..default() }, BackgroundColor(WOOD))).id(),
        commands
            .spawn((
                Toast,
                label("Click someone, and then a line, or type your own below.", 14.0, GOLD),
            ))
            .id(),
        commands
            .spawn((Node { column_gap: px(6), flex_wrap: FlexWrap::Wrap, ..default() }, lines))
            .id(),
        commands.spawn(field).id(),
    ];
    let middle = commands.spawn(column(percent(100))).add_child(room).add_children(&controls).id();
    let screen = Node { width: percent(100), height: percent(100), ..default() };
    commands.spawn(screen).add_children(&[menu, middle, journal]);
    commands.insert_resource(Panels { menu, room, journal });
}

fn submit(
    keys: Res<ButtonInput<KeyCode>>,
    mut field: Single<&mut EditableText>,
    mut commands: Commands,
) {
    if keys.just_pressed(KeyCode::Enter) {
        let text = field.value().to_string();
        field.clear();
        if !text.trim().is_empty() {
            commands.trigger(Say(text));
        }
    }
}
