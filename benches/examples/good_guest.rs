//! What the plugin costs a 60 Hz app: its time in each frame, its CPU when idle, how soon a reply
//! can be cancelled, and what is left when a model is unloaded and when the app is dropped.
//!
//! `cargo run --release --example good_guest PACK [BUDGET]`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{
    thread,
    time::{Duration, Instant},
};

use bevy_app::prelude::*;
use bevy_ecs::prelude::*;
use bevy_ganglion::{EngineBuilder, GanglionUpdate, prelude::*};
use ganglion_benches::{
    Outcome, anonymous, argument, builder, conversations, mib, prose, resident, spread, threads,
};

const USAGE: &str = "good_guest PACK [BUDGET]";
const FRAME: Duration = Duration::from_micros(16_667);
const IDLE_FRAMES: usize = 180;
const SWITCHES: usize = 10;
const CANCELS: u32 = 10;

fn main() -> Outcome {
    let budget = argument(2, Bytes::mib(384))?;
    // Bevy starts its own pool with the first schedule that it runs, and never ends it.
    App::new().add_systems(Update, || {}).update();
    let (empty_share, _) = idle(&mut App::new())?;
    let census = || -> Outcome<String> {
        let (all, anonymous) = (mib(resident()?), mib(anonymous()?));
        Ok(format!("{} threads, {all} resident, {anonymous} without the code", threads()?.len()))
    };
    let before = census()?;

    let mut game = Game::new(builder(USAGE, budget)?);
    game.talk()?;
    let (share, wakes) = idle(&mut game.0)?;
    println!("Idle, the process uses {share:.2}% of a core; with an empty app, {empty_share:.2}%");
    println!("  Ganglion's threads woke {wakes} times in {IDLE_FRAMES} frames");

    game.switch(|| builder(USAGE, budget), census)?;

    let (during, start) = (census()?, Instant::now());
    drop(game);
    println!("Dropping the app took {:.1?}", start.elapsed());
    println!("  before it: {before}\n  with it:   {during}\n  after it:  {}", census()?);
    cancel(builder(USAGE, budget)?)
}

/// When the plugin's systems began in this frame, and how long they took, observers included.
#[derive(Resource)]
struct Stopwatch(Instant, Duration);

#[derive(Resource)]
struct Failure(bevy_ganglion::Error);

struct Game(App);

impl Game {
    fn new(builder: EngineBuilder) -> Self {
        let start = |mut watch: ResMut<Stopwatch>| watch.0 = Instant::now();
        let stop = |mut watch: ResMut<Stopwatch>| watch.1 = watch.0.elapsed();
        let mut app = App::new();
        app.add_plugins(GanglionPlugin::new(builder))
            .insert_resource(Stopwatch(Instant::now(), Duration::ZERO))
            .add_systems(
                GanglionUpdate,
                (start.before(GanglionSystems), stop.after(GanglionSystems)),
            )
            .add_observer(|failed: On<ReplyFailed>, mut commands: Commands| {
                commands.insert_resource(Failure(failed.error.clone()));
            });
        Self(app)
    }

    fn talk(&mut self) -> Outcome {
        println!("The plugin's systems in a frame");
        let is_loading =
            |world: &World| matches!(world.resource::<Ganglion>().state(), ModelState::Loading(_));
        println!("  load:          {}", spread(&self.frames_while(is_loading)?));

        let context = self.0.world().resource::<Ganglion>().context().unwrap_or(0);
        let reader = Conversation::new([Turn::user(prose((context / 2).min(4000)))]);
        let reader = self.ask(reader.with_max_tokens(256).with_ignore_end(true));
        let is_replying = |world: &World, entity| {
            world.get::<ReplyState>(entity).is_some_and(ReplyState::is_replying)
        };
        let is_silent = |world: &World| {
            world
                .get::<ReplyState>(reader)
                .is_some_and(|it| it.is_replying() && it.text().is_empty())
        };
        println!("  prefill:       {}", spread(&self.frames_while(is_silent)?));
        println!("  decode:        {}", spread(&self.frames_while(|it| is_replying(it, reader))?));

        let cast: Vec<_> = conversations(64).into_iter().map(|it| self.ask(it)).collect();
        let any_replies = |world: &World| cast.iter().any(|&entity| is_replying(world, entity));
        println!("  eight at once: {}", spread(&self.frames_while(any_replies)?));
        Ok(())
    }

    /// Each figure includes the call that asks for the change.
    fn switch(
        &mut self,
        builder: impl Fn() -> Outcome<EngineBuilder>,
        census: impl Fn() -> Outcome<String>,
    ) -> Outcome {
        let is_loading = |world: &World| {
            let others = world.iter_entities().filter_map(|entity| entity.get::<LanguageModel>());
            let mut models = others.chain([&**world.resource::<Ganglion>()]);
            models.any(|model| matches!(model.state(), ModelState::Loading(_)))
        };
        let mut times: [Vec<Duration>; 4] = Default::default();
        let mut unloaded = String::new();
        for _ in 0..SWITCHES {
            let (next, second, last) = (builder()?, builder()?, builder()?);
            self.ask(Conversation::new([Turn::user("Tell a story.")]).with_max_tokens(64));
            self.change(&mut times[0], |world| world.resource_mut::<Ganglion>().load(next));
            times[0].extend(self.frames_while(is_loading)?);

            let mut other = Entity::PLACEHOLDER;
            self.change(&mut times[1], |world| {
                other = world.spawn(LanguageModel::new(second)).id();
            });
            times[1].extend(self.frames_while(is_loading)?);
            self.change(&mut times[2], |world| _ = world.despawn(other));

            self.change(&mut times[3], |world| world.resource_mut::<Ganglion>().unload());
            let start = Instant::now();
            times[3].extend(self.frames_while(|_| start.elapsed() < Duration::from_millis(500))?);
            unloaded = census()?;
            self.change(&mut times[0], |world| world.resource_mut::<Ganglion>().load(last));
            times[0].extend(self.frames_while(is_loading)?);
        }
        println!("The same while models come and go, {SWITCHES} times");
        for (name, times) in
            ["load or switch", "a second model", "its despawn", "unload"].iter().zip(&times)
        {
            println!("  {name:14}: {}", spread(times));
        }
        println!("  after the last unload: {unloaded}");
        Ok(())
    }

    /// Adds the time that `change` takes, with that of the plugin's systems in the frame after it.
    fn change(&mut self, times: &mut Vec<Duration>, change: impl FnOnce(&mut World)) {
        let start = Instant::now();
        change(self.0.world_mut());
        let own = start.elapsed();
        frame(&mut self.0);
        times.push(own + self.0.world().resource::<Stopwatch>().1);
    }

    fn ask(&mut self, conversation: Conversation) -> Entity {
        let entity = self.0.world_mut().spawn(conversation).id();
        self.0.world_mut().trigger(Prompt::as_is(entity));
        entity
    }

    fn frames_while(&mut self, mut goes_on: impl FnMut(&World) -> bool) -> Outcome<Vec<Duration>> {
        let mut times = Vec::new();
        while goes_on(self.0.world()) {
            frame(&mut self.0);
            times.push(self.0.world().resource::<Stopwatch>().1);
        }
        self.0.world().get_resource::<Failure>().map_or(Ok(times), |it| Err(it.0.clone().into()))
    }
}

/// The percentage of a core that the process uses, and how often Ganglion's threads wake.
fn idle(app: &mut App) -> Outcome<(f64, u64)> {
    let totals = || -> Outcome<(Duration, u64)> {
        let threads = threads()?;
        let is_own = |name: &str| name.starts_with("ganglion") || name.starts_with("flash");
        let own = threads.iter().filter(|thread| is_own(&thread.name));
        Ok((threads.iter().map(|thread| thread.cpu).sum(), own.map(|it| it.sleeps).sum()))
    };
    // Schedules are built in their first frame, and the workers spin for a moment before they sleep.
    (0..10).for_each(|_| frame(app));
    let (before, start) = (totals()?, Instant::now());
    (0..IDLE_FRAMES).for_each(|_| frame(app));
    let (time, after) = (start.elapsed(), totals()?);
    Ok((100.0 * after.0.saturating_sub(before.0).div_duration_f64(time), after.1 - before.1))
}

fn frame(app: &mut App) {
    let start = Instant::now();
    app.update();
    thread::sleep(FRAME.saturating_sub(start.elapsed()));
}

/// This uses the blocking engine, since frames would round each time up to 17 ms.
fn cancel(builder: EngineBuilder) -> Outcome {
    let layers = builder.inspect()?.layers as u32;
    let engine = builder.build()?;
    let mut prompt = engine.tokenizer().encode(&prose(2000))?;
    prompt.truncate(256);
    let mut request = || {
        // Another first token leaves nothing to reuse.
        prompt[0] = (prompt[0] + 1) % 256;
        Request::tokens(prompt.clone()).ignore_end(true)
    };
    let usage = engine.generate(request().max_tokens(33))?.finish()?.usage;

    println!("From a cancel to the end of the reply");
    let phases = [("prefill", usage.prefill_time(), 0), ("decode", usage.decode_time() / 32, 4)];
    for (phase, pass, tokens_first) in phases {
        let mut times = Vec::new();
        for round in 0..CANCELS {
            let mut reply = engine.generate(request())?;
            reply.by_ref().take(tokens_first).for_each(drop);
            thread::sleep(pass * (round + 1) / (CANCELS + 4));
            let start = Instant::now();
            reply.canceller().cancel();
            reply.finish()?;
            times.push(start.elapsed());
        }
        println!("  {phase:7}: {}; a layer takes {:.3?}", spread(&times), pass / layers);
    }
    Ok(())
}
