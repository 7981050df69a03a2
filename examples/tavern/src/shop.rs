//! The bar. `choose` distinguishes an order from small talk, and a tool makes the sale.

use bevy::prelude::*;
use bevy_ganglion::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    cast::{Innkeeper, Listening, Say},
    lore::SmallTalk,
    ui::{Panels, heading, paragraph},
};

pub const MENU: [(Item, u32); 3] = [(Item::Ale, 2), (Item::Stew, 5), (Item::Lantern, 12)];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Item {
    Ale,
    Stew,
    Lantern,
}

/// Sells the guest one item.
#[derive(Deserialize, JsonSchema)]
pub struct Buy {
    /// What the guest asked for.
    item: Item,
}

#[derive(Resource, Clone, Serialize, Deserialize)]
pub struct Purse {
    coins: u32,
    items: Vec<Item>,
}

#[derive(Component)]
struct PurseText;

pub fn plugin(app: &mut App) {
    app.insert_resource(Purse { coins: 20, items: Vec::new() })
        .add_systems(Startup, add_panel)
        .add_systems(Update, show_purse.run_if(resource_changed::<Purse>))
        .add_observer(take_order)
        .add_tool(sell);
}

pub fn add_panel(panels: Res<Panels>, mut commands: Commands) {
    commands
        .entity(panels.journal)
        .with_child(heading("Purse"))
        .with_child((PurseText, paragraph()));
}

/// A small model seldom calls a tool unprompted, so first ask it whether this is an order, and then force the call.
fn take_order(
    said: On<Say>,
    innkeeper: Single<Entity, (With<Innkeeper>, With<Listening>)>,
    mut commands: Commands,
) {
    let (entity, text) = (*innkeeper, said.0.clone());
    let question = format!(
        "A guest in a tavern says: \"{text}\"\n\
         What does the guest want: Ale, Stew, Lantern or Information? Answer with one word."
    );
    let options = ["Information", "Ale", "Stew", "Lantern"];
    commands.choose(question, options).observe(
        move |chosen: On<Chosen>, mut commands: Commands| {
            // Granite leans towards the vaguest option.
            if chosen.choice.probabilities[0] < 0.7 {
                commands.trigger(
                    Prompt::user(entity, &text).with_tool_choice(ToolChoice::Named("Buy".into())),
                );
            } else {
                commands.trigger(SmallTalk { entity, text: text.clone() });
            }
        },
    );
}

fn sell(In(Buy { item }): In<Buy>, mut purse: ResMut<Purse>) -> String {
    let price = MENU.iter().find(|(own, _)| *own == item).map_or(0, |&(_, price)| price);
    let Some(left) = purse.coins.checked_sub(price) else {
        return format!(
            "No sale: {item:?} costs {price} coins, and the guest has {}.",
            purse.coins
        );
    };
    purse.coins = left;
    purse.items.push(item);
    format!("Sold: one {item:?} for {price} coins. Hand it over.")
}

fn show_purse(purse: Res<Purse>, mut text: Single<&mut Text, With<PurseText>>) {
    let items: String = purse.items.iter().map(|item| format!(", {item:?}")).collect();
    text.0 = format!("{} coins{items}", purse.coins);
}
