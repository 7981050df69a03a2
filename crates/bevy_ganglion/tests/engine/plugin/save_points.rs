//! A game that pays for each tool call, saved and restored at every point of a conversation.

use std::path::PathBuf;

use proptest::prelude::*;

use super::*;
use crate::calling::{CALLER, door};

/// The game's own state, which it saves together with the conversation.
#[derive(Clone, Component, Default)]
struct Purse {
    /// The id of each call that has been paid for.
    paid: Vec<String>,
}

/// A call that the game has heard of, and will answer after some frames. This is not saved.
#[derive(Component)]
struct Pending {
    conversation: Entity,
    call: ToolCall,
    frames: u8,
}

#[derive(Resource)]
struct Rules {
    /// How many frames each call in turn waits for its answer.
    delays: Vec<u8>,
    /// The conversation that is being saved, and the folder for that.
    recorded: Option<(Entity, PathBuf)>,
    saves: Vec<(PathBuf, Purse)>,
}

fn save(world: &mut World) {
    let rules = world.resource::<Rules>();
    let Some((entity, folder)) = rules.recorded.clone() else { return };
    let path = folder.join(format!("{}.chat", rules.saves.len()));
    let purse = world.get::<Purse>(entity).unwrap().clone();
    world.resource_mut::<Rules>().saves.push((path.clone(), purse));
    world.trigger(SaveConversation::new(entity, &path));
    // Otherwise saves would be asked for faster than they are written.
    let start = Instant::now();
    while !path.exists() {
        assert!(start.elapsed() < Duration::from_secs(300), "the save hangs");
        thread::sleep(Duration::from_millis(1));
    }
}

fn pay_and_answer(world: &mut World, entity: Entity, call: &ToolCall) {
    world.get_mut::<Purse>(entity).unwrap().paid.push(call.id.clone());
    world.trigger(Prompt::tool(entity, call, "Open."));
    save(world);
}

fn on_call(called: On<ToolCalled>, mut rules: ResMut<Rules>, mut commands: Commands) {
    let (conversation, call) = (called.entity, called.call.clone());
    rules.delays.rotate_left(1);
    commands.queue(save);
    match rules.delays[0] {
        0 => commands.queue(move |world: &mut World| pay_and_answer(world, conversation, &call)),
        frames => _ = commands.spawn(Pending { conversation, call, frames }),
    }
}

fn answer_late(mut pending: Query<(Entity, &mut Pending)>, mut commands: Commands) {
    for (entity, mut pending) in &mut pending {
        pending.frames -= 1;
        if pending.frames == 0 {
            let (conversation, call) = (pending.conversation, pending.call.clone());
            commands.queue(move |world: &mut World| pay_and_answer(world, conversation, &call));
            commands.entity(entity).despawn();
        }
    }
}

/// Runs until the conversation has nothing left to do. Returns the ids of the calls that were paid
/// for, of those in the history, and of the results there, each sorted.
fn finish(game: &mut Game, entity: Entity) -> [Vec<String>; 3] {
    let mut quiet_frames = 0;
    game.run_until(|game| {
        let world = game.0.world_mut();
        let is_busy = world.get::<ReplyState>(entity).unwrap().is_replying()
            || world.get::<Conversation>(entity).unwrap().waiting().next().is_some()
            || world.query::<&Pending>().iter(world).next().is_some();
        quiet_frames = if is_busy { 0 } else { quiet_frames + 1 };
        quiet_frames > 2
    });
    let history = game.history(entity);
    let calls = history.iter().filter_map(|turn| turn.fields.get("tool_calls")?.as_array());
    let calls = calls.flatten().map(|call| call["id"].as_str().unwrap().to_owned());
    let results = history.iter().filter_map(|turn| turn.tool_call_id().map(str::to_owned));
    let paid = game.0.world().get::<Purse>(entity).unwrap().paid.clone();
    [paid, calls.collect(), results.collect()].map(|mut ids| {
        ids.sort();
        ids
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4))]

    #[test]
    #[cfg_attr(not(feature = "grammar"), ignore = "needs the feature `grammar`")]
    fn each_call_happens_once_wherever_the_game_is_saved(
        seed in 0..1000_u64,
        delays in prop::collection::vec(prop_oneof![Just(0_u8), 1..6_u8], 1..4),
        interjects: bool,
    ) {
        let cache = Cache::new();
        let mut game = Game::new(cache.with_template(Some(CALLER)).context(512));
        game.0.add_observer(on_call).add_systems(Update, (answer_late, save).chain());
        game.0.insert_resource(Rules { delays, recorded: None, saves: Vec::new() });
        game.wait::<ModelLoaded>(1);

        // Only the first prompt has the tool, and a grammar that makes its reply call it.
        let calls = Grammar::regex(r#"(<tool_call>\{"name": "door"\}</tool_call>){2}"#).unwrap();
        let sampling = Sampling::default().with_seed(seed);
        let caller = Conversation::default().with_sampling(sampling).with_tool(door()).with_max_tokens(160);
        let entity = game.spawn(caller.with_grammar(calls));
        let world = game.0.world_mut();
        world.entity_mut(entity).insert(Purse::default());
        world.resource_mut::<Rules>().recorded = Some((entity, cache.path("saves")));
        world.trigger(Prompt::user(entity, "Go"));
        let mut conversation = world.get_mut::<Conversation>(entity).unwrap();
        (conversation.tools, conversation.grammar) = Default::default();
        conversation.max_tokens = Some(3);
        if interjects {
            world.trigger(Prompt::user(entity, "Hurry"));
        }
        let unbroken = finish(&mut game, entity);
        prop_assert!(!unbroken[0].is_empty());
        prop_assert_eq!(&unbroken, &[(); 3].map(|()| unbroken[1].clone()));

        let mut rules = game.0.world_mut().resource_mut::<Rules>();
        rules.recorded = None;
        let saves = std::mem::take(&mut rules.saves);
        game.wait::<ConversationSaved>(saves.len());
        // Most frames of a reply save the same messages.
        let mut states = std::collections::HashSet::new();
        for (path, purse) in saves {
            let bytes = std::fs::read(&path).unwrap();
            if states.insert((bytes[..cache_offset(&bytes)].to_vec(), purse.paid.clone())) {
                let entity = game.0.world_mut().spawn((Conversation::default(), purse)).id();
                game.send(RestoreConversation::new(entity, &path));
                game.wait::<ConversationRestored>(states.len()).result.unwrap();
                prop_assert_eq!(&finish(&mut game, entity), &unbroken, "{:?}", path);
            }
        }
        prop_assert!(states.len() > 3);
    }
}
