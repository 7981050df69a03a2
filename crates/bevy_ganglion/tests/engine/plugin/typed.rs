use serde_json::json;

use super::*;
use crate::{
    calling::CALLER,
    typed::{Buy, Drink},
};

const ORDER: &str = r#"{"drink": "Mead", "mugs": 3}"#;

#[derive(Resource, Default)]
struct Sales(Vec<(Entity, Buy)>);

fn sell(In(order): In<Buy>, caller: Res<ToolCaller>, mut sales: ResMut<Sales>) -> String {
    sales.0.push((caller.0, order));
    "Sold.".into()
}

fn shop(mut game: Game) -> Game {
    game.0.init_resource::<Sales>().add_tool(sell).add_reply_type::<Buy>();
    game.watch::<Replied<Buy>>().watch::<ToolCalled>()
}

fn sales(game: &Game) -> &[(Entity, Buy)] {
    &game.0.world().resource::<Sales>().0
}

#[test]
fn a_prompt_and_a_question_get_the_value_that_the_engine_does() {
    let cache = Cache::new();
    let mut game = shop(Game::new(cache.builder(MODEL)));
    // A stop string is for speech, and would cut any JSON.
    let entity = game.spawn(Conversation::default().with_stop(":"));
    game.send(Prompt::user(entity, "Order").expecting::<Buy>());
    game.command(|it| it.ask_for::<Buy>(Request::user("Order").stop(":")).id());
    game.send(Prompt::user(entity, "Thanks").with_max_tokens(3));
    game.wait::<ReplyFinished>(3);
    let expected: Buy = cache.builder(MODEL).build().unwrap().ask_for("Order").unwrap();
    assert!(game.seen::<Replied<Buy>>().iter().map(|it| &it.value).eq([&expected; 2]));
}

#[test]
fn a_typed_prompt_fails_if_it_is_cut_off_or_its_type_is_unknown() {
    let cache = Cache::new();
    let mut game = shop(Game::new(cache.builder(MODEL)));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Order").expecting::<Drink>());
    game.send(Prompt::user(entity, "Order").expecting::<Buy>().with_max_tokens(3));
    assert!(game.wait::<ReplyFailed>(1).error.to_string().contains("add_reply_type"));
    assert!(game.wait::<ReplyFailed>(2).error.to_string().contains("cut off"));
    assert!(game.seen::<ReplyFinished>().is_empty() && game.seen::<Replied<Buy>>().is_empty());
}

#[test]
fn a_forced_call_of_a_real_model_runs_the_system_once() {
    let cache = Cache::new();
    let mut game = shop(Game::new(cache.with_template(Some(CALLER)).context(1024)));
    let entity = game.spawn(Conversation::default().with_typed_tool::<Buy>().with_max_tokens(300));
    game.send(Prompt::user(entity, "Go").with_tool_choice(ToolChoice::Named("Buy".into())));
    let call = game.wait::<ReplyFinished>(1).completion.tool_calls.remove(0);
    assert_eq!(sales(&game), [(entity, serde_json::from_value(call.arguments).unwrap())]);
    assert_eq!(game.wait::<ReplyFinished>(2).completion.tool_calls, []);
    assert_eq!(game.history(entity)[2], Turn::tool(call.id, "Sold."));
}

#[test]
fn a_typed_prompt_keeps_its_type_through_a_round_of_calls() {
    let order = json!({"drink": "Ale", "mugs": 1});
    let script = Script::new().call("Buy", json!({"drink": "Wine"})).call("Buy", order).say(ORDER);
    let mut game = shop(Game::scripted(script));
    let entity = game.spawn(Conversation::default().with_typed_tool::<Buy>());
    game.send(Prompt::user(entity, "Order").expecting::<Buy>());
    assert_eq!(game.wait::<Replied<Buy>>(1).value, Buy { drink: Drink::Mead, mugs: 3 });
    assert!(game.history(entity)[2].text().unwrap().starts_with("Error: unknown variant `Wine`"));
    assert_eq!(sales(&game), [(entity, Buy { drink: Drink::Ale, mugs: 1 })]);
    assert!(game.seen::<ToolCalled>().is_empty());
}

#[test]
fn a_tool_is_not_run_for_a_conversation_that_does_not_offer_it() {
    let mut game =
        shop(Game::scripted(Script::new().call("Buy", serde_json::from_str(ORDER).unwrap())));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Go"));
    game.wait::<ToolCalled>(1);
    assert_eq!(sales(&game), []);
}

#[test]
fn a_typed_prompt_that_is_saved_unanswered_is_answered_as_its_type_in_another_app() {
    let mut first = shop(Game::without_model());
    let entity = first.spawn(Conversation::default());
    first.send(Prompt::user(entity, "Order").expecting::<Buy>());
    let saved =
        serde_json::to_string(first.0.world().get::<Conversation>(entity).unwrap()).unwrap();

    let mut second = shop(Game::scripted(Script::new().say(ORDER)));
    second.spawn(serde_json::from_str(&saved).unwrap());
    assert_eq!(second.wait::<Replied<Buy>>(1).value.mugs, 3);
}

#[test]
fn a_tool_that_saves_the_game_is_not_run_again_by_a_restore() {
    let (cache, order) = (Cache::new(), json!({"drink": "Ale", "mugs": 1}));
    let path = cache.path("auto.chat");
    let mut game = shop(Game::scripted(Script::new().call("Buy", order).say("Here.").say("Here.")));
    game.0.add_tool(
        move |order: In<Buy>,
              caller: Res<ToolCaller>,
              sales: ResMut<Sales>,
              mut commands: Commands| {
            commands.trigger(SaveConversation::new(caller.0, &path));
            sell(order, caller, sales)
        },
    );
    let entity = game.spawn(Conversation::default().with_typed_tool::<Buy>());
    game.send(Prompt::user(entity, "Go"));
    game.wait::<ReplyFinished>(2);
    game.send(RestoreConversation::new(entity, cache.path("auto.chat")));
    game.wait::<ReplyFinished>(3);
    assert_eq!((sales(&game).len(), game.history(entity).len()), (1, 4));
}

#[test]
fn a_typed_reply_that_a_switch_cuts_off_fails() {
    let mut game = shop(Game::scripted(Script::new().say(ORDER).say(ORDER)));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Order").expecting::<Buy>());
    game.command(|it| it.ask_for::<Buy>("Order").id());
    game.run(2);
    game.ganglion().unload();
    game.run(1);
    assert!(
        game.seen::<ReplyFailed>().iter().map(|it| it.error.kind()).eq([ErrorKind::Cancelled; 2])
    );
}

#[test]
fn a_late_result_has_the_type_of_the_prompt_that_called_for_it() {
    let mut game =
        shop(Game::scripted(Script::new().call("door", json!({})).say("Wait.").say(ORDER)));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Order").expecting::<Buy>());
    game.send(Prompt::user(entity, "Hurry"));
    game.wait::<ReplyFinished>(2);
    let call = game.wait::<ToolCalled>(1).call;
    game.send(Prompt::tool(entity, &call, "Open."));
    game.wait::<ReplyFinished>(3);
    assert_eq!(game.seen::<Replied<Buy>>().len(), 1);
}
