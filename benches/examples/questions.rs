//! Times embeddings and choices through the `Engine` and the plugin, beside a plain prefill of as
//! many tokens; and two models that share their workers, beside one.
//!
//! `cargo run --release --example questions PACK [BUDGET]`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{
    thread,
    time::{Duration, Instant},
};

use bevy_ecs::prelude::*;
use bevy_ganglion::prelude::*;
use ganglion_benches::{Outcome, argument, builder, prose};

const USAGE: &str = "questions PACK [BUDGET]";

fn main() -> Outcome {
    let budget = argument(2, Bytes::mib(2048))?;
    let builder = || builder(USAGE, budget).map(bevy_ganglion::EngineBuilder::preload);
    let (engine, mut app) = (builder()?.build()?, App::new());
    app.add_plugins(GanglionPlugin::new(builder()?));
    answer(&mut app, |commands| vec![commands.embed(["Ready?"]).id()]);

    println!(
        "Milliseconds: the Engine; the plugin; one prompt of as many tokens, up to 512 at a time"
    );
    // Each starts with a number of its own, so that nothing is reused.
    let mut numbers = 1000..;
    let mut text = |bytes: usize| format!("{} {}", numbers.next().unwrap_or(0), prose(bytes));
    for (count, bytes) in [(1, 60), (32, 60), (500, 60), (4, 4000)] {
        let texts: Vec<_> = (0..count).map(|_| text(bytes)).collect();
        let tokens = count * engine.tokenizer().encode(&texts[0])?.len();
        let own = timed(|| engine.embed(&texts))?;
        let plugin = answer(&mut app, |commands| vec![commands.embed(&texts).id()]);
        let mut prompt = engine.tokenizer().encode(&text(4000))?;
        prompt.truncate(tokens.min(512));
        let plain = timed(|| engine.ask(Request::tokens(&*prompt).max_tokens(1)))?;
        let plain = plain * tokens as f64 / prompt.len() as f64;
        println!("  embed {count} texts, {tokens} tokens: {own:.0}; {plugin:.0}; {plain:.0}");
    }
    for (count, bytes) in [(2, 60), (2, 1500), (64, 1500)] {
        let options: Vec<_> = (0..count).map(|number| format!("Room {number}")).collect();
        let question = text(bytes);
        let own = timed(|| engine.choose(&*question, &options))?;
        let plugin = answer(&mut app, |commands| vec![commands.choose(&*question, &options).id()]);
        let plain = timed(|| engine.ask(Request::user(text(bytes)).max_tokens(1)))?;
        println!("  choose among {count}, after {bytes} bytes: {own:.0}; {plugin:.0}; {plain:.0}");
    }

    drop(engine);
    let other = app.world_mut().spawn(LanguageModel::new(builder()?)).id();
    let default = app.world().resource::<Ganglion>().entity();
    let mut stories = |models: &[Entity]| {
        let story = || Request::user("Tell a story.").max_tokens(256).ignore_end(true);
        answer(&mut app, |commands| {
            models
                .iter()
                .map(|&model| commands.ask(story()).insert(UsesModel(model)).id())
                .collect()
        })
    };
    stories(&[default, other]);
    for _ in 0..3 {
        let (in_turn, together) =
            (stories(&[default]) + stories(&[other]), stories(&[default, other]));
        println!(
            "256 tokens from each of two models, in turn; together: {in_turn:.0}; {together:.0}"
        );
    }
    Ok(())
}

/// In milliseconds.
fn timed<T>(work: impl FnOnce() -> bevy_ganglion::Result<T>) -> Outcome<f64> {
    let start = Instant::now();
    work()?;
    Ok(1e3 * start.elapsed().as_secs_f64())
}

/// Runs 60 frames a second until the questions that `ask` spawns are over, and gives the milliseconds.
fn answer(app: &mut App, ask: impl FnOnce(&mut Commands) -> Vec<Entity>) -> f64 {
    let (start, questions) = (Instant::now(), ask(&mut app.world_mut().commands()));
    app.world_mut().flush();
    for &question in &questions {
        app.world_mut()
            .entity_mut(question)
            .observe(|failed: On<ReplyFailed>| -> Result { Err(failed.error.clone().into()) });
    }
    loop {
        app.update();
        if questions.iter().all(|&question| app.world().get_entity(question).is_err()) {
            return 1e3 * start.elapsed().as_secs_f64();
        }
        thread::sleep(Duration::from_secs(1) / 60);
    }
}
