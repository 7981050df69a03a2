use super::*;

#[test]
fn a_prompts_settings_are_for_its_reply_alone() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(character(1));
    game.send(Prompt::user(entity, "Hello").with_sampling(Sampling::greedy()).with_max_tokens(5));
    game.send(Prompt::user(entity, "Goodbye"));
    game.wait::<ReplyFinished>(2);

    let engine = cache.builder(MODEL).build().unwrap();
    let mut first = character(1).with_sampling(Sampling::greedy()).with_max_tokens(5);
    assert_eq!(say(&engine, &mut first, "Hello").tokens.len(), 5);
    let mut second = character(1);
    second.messages_mut().clone_from(first.messages_mut());
    say(&engine, &mut second, "Goodbye");
    assert_eq!(game.history(entity), second.messages());
}

#[test]
fn questions_get_the_engines_answers_and_leave_no_entity() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL)).watch::<Chosen>().watch::<Embedded>();
    let (question, options) = (Request::user("Ale or mead?").max_tokens(9), ["Ale", "Mead"]);
    let texts: Vec<_> = (0..70).map(|number| format!("Room {number}")).collect();
    let entities = [
        game.command(|it| it.ask(question.clone()).id()),
        game.command(|it| it.choose(question.clone(), options).id()),
        game.command(|it| it.embed(&texts).id()),
        game.command(|it| it.choose("Well?", ["Yes", "Yes"]).id()),
    ];

    let engine = cache.builder(MODEL).build().unwrap();
    let answer = engine.ask(question.clone()).unwrap();
    assert_eq!(game.wait::<ReplyFinished>(1).completion.tokens, answer.tokens);
    assert_eq!(
        game.seen::<ReplyText>().iter().map(|it| &*it.text).collect::<String>(),
        answer.text
    );
    let (chosen, choice) = (game.wait::<Chosen>(1), engine.choose(question, &options).unwrap());
    assert_eq!((&*chosen.option, chosen.choice), (options[choice.index], choice));
    assert_eq!(game.wait::<Embedded>(1).embeddings, engine.embed(&texts).unwrap());
    assert_eq!(game.wait::<ReplyFailed>(1).entity, entities[3]);
    assert!(entities.iter().all(|&entity| game.0.world().get_entity(entity).is_err()));
}

#[test]
fn embeddings_are_all_of_one_model_though_it_is_switched_between_batches() {
    let cache = Cache::new();
    let mut game = Game::scripted(Script::new()).watch::<Embedded>();
    let texts: Vec<_> = (0..70).map(|number| format!("Room {number}")).collect();
    game.command(|it| it.embed(&texts).id());
    // A script does one batch in a frame.
    game.run(1);
    game.ganglion().load(cache.builder(MODEL));
    let expected = cache.builder(MODEL).build().unwrap().embed(&texts).unwrap();
    assert_eq!(game.wait::<Embedded>(1).embeddings, expected);
}

#[test]
fn an_inspection_waits_for_the_model_and_comes_as_an_event() {
    use bevy_ganglion::lab::prelude::{Inspected, XpuQueue};

    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL)).watch::<Inspected<String>>();
    let name = |queue: Single<&XpuQueue>| queue.name().to_owned();
    let entity = game.command(|it| it.inspect::<String, _>(name).id());
    let inspected = game.wait::<Inspected<String>>(1);
    assert_eq!((inspected.entity, &*inspected.value), (entity, "CPU"));
}
