use serde_json::json;

use super::*;

#[test]
fn a_script_streams_a_word_a_frame_through_the_usual_events() {
    let line = Turn::assistant("Ale, of course.").with_thinking("A guest.");
    let mut game = Game::scripted(Script::new().turn(line.clone())).watch::<ReplyThinking>();
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "What do you sell?"));
    game.run(7);
    assert_eq!(game.seen::<ModelLoaded>().len(), 1);
    assert!(game.seen::<ReplyThinking>().iter().map(|it| &it.text).eq(["A ", "guest."]));
    assert!(game.seen::<ReplyText>().iter().map(|it| &it.text).eq(["Ale, ", "of ", "course."]));
    assert_eq!(game.seen::<ReplyFinished>()[0].completion.finish_reason, FinishReason::Stop);
    assert_eq!(game.history(entity), [Turn::user("What do you sell?"), line]);
}

#[test]
fn a_scripted_reply_can_be_suspended_and_stopped() {
    let mut game = Game::scripted(Script::new().say("One two three"));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Count"));
    game.run(2);
    game.ganglion().suspend();
    game.run(5);
    game.send(StopReply { entity });
    game.run(1);
    let stopped = &game.seen::<ReplyFinished>()[0].completion;
    assert_eq!((&*stopped.text, stopped.finish_reason), ("One ", FinishReason::Cancelled));
}

#[test]
fn a_script_calls_fails_improvises_and_runs_out() {
    let script = Script::new().call("door", json!({"open": true})).fail("the disk is gone");
    let mut game = Game::scripted(script).watch::<ToolCalled>();
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Go"));
    let call = game.wait::<ToolCalled>(1).call;
    assert_eq!((&*call.name, &call.arguments), ("door", &json!({"open": true})));
    for (count, cause) in [(1, "the disk is gone"), (2, "no line left")] {
        game.send(Prompt::tool(entity, &call, "Open."));
        assert!(game.wait::<ReplyFailed>(count).error.to_string().contains(cause));
    }

    let echo = |history: &[Turn]| Turn::assistant(history.last().unwrap().text().unwrap());
    game.ganglion().load_script(Script::new().otherwise(echo));
    game.send(Prompt::user(entity, "Echo"));
    assert_eq!(game.wait::<ReplyFinished>(2).completion.text, "Echo");
}

#[test]
fn a_script_chooses_its_line_and_embeds_by_shared_words() {
    let mut game = Game::scripted(Script::new().say("No")).watch::<Chosen>().watch::<Embedded>();
    game.command(|it| it.choose("Well?", ["Yes", "No"]).id());
    game.command(|it| {
        it.embed(["Who burned the mill?", "Wolves hunt at night.", "The mill burned."]).id()
    });
    assert_eq!(game.wait::<Chosen>(1).choice.probabilities, [0.0, 1.0]);
    let embeddings = game.wait::<Embedded>(1).embeddings;
    // Three of its four words, and all three of the other's.
    let [(1, best), (0, 0.0)] = embeddings[0].rank(&embeddings[1..])[..] else { panic!() };
    assert!((best - 3.0 / 12.0_f32.sqrt()).abs() < 1e-6);
}
