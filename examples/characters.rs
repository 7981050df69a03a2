//! Four characters talk at once, while the app keeps its frame rate.
//!
//! They share a system prompt, which is computed once, and their replies are batched, so each read of
//! the weights serves all four.
//!
//! `cargo run --release --example characters [MODEL]`

use std::{
    env,
    io::{IsTerminal, stderr},
    time::{Duration, Instant},
};

use bevy_app::{ScheduleRunnerPlugin, prelude::*};
use bevy_ecs::prelude::*;
use bevy_ganglion::prelude::*;

const WORLD: &str = "You play a villager of Mossford, a river town whose only bridge fell last \
                     night. Stay in character, and answer in two sentences.";
const CAST: [&str; 4] = ["innkeeper", "blacksmith", "ferryman", "miller"];

fn main() -> AppExit {
    let model = env::args().nth(1).unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct".into());
    eprintln!("Loading {model}. A hub model is downloaded the first time.");
    App::new()
        .add_plugins(ScheduleRunnerPlugin::run_loop(Duration::from_secs(1) / 60))
        .add_plugins(GanglionPlugin::new(Engine::builder(model).memory(Bytes::mib(384))))
        .insert_resource(Frames { began: Instant::now(), times: Vec::new() })
        .add_systems(Startup, spawn_cast)
        .add_systems(First, |mut frames: ResMut<Frames>| frames.began = Instant::now())
        .add_systems(Last, (end_frame, show_status, leave_when_quiet).chain())
        .add_observer(show_line)
        .add_observer(give_up)
        .run()
}

/// How long each frame's systems took.
#[derive(Resource)]
struct Frames {
    began: Instant,
    times: Vec<Duration>,
}

fn spawn_cast(mut commands: Commands) {
    for (seed, role) in (0..).zip(CAST) {
        let conversation = Conversation::new([Turn::system(WORLD)])
            .with_sampling(Sampling::default().with_seed(seed))
            .with_max_tokens(80);
        let villager = commands.spawn((Name::new(role), conversation)).id();
        let question = format!("You are the {role}. What will you do about the bridge?");
        commands.trigger(Prompt::user(villager, question));
    }
}

fn end_frame(mut frames: ResMut<Frames>) {
    let time = frames.began.elapsed();
    frames.times.push(time);
}

/// Keeps one line of a terminal up to date: the frame time, and what each character has just said.
fn show_status(frames: Res<Frames>, ganglion: Res<Ganglion>, cast: Query<&ReplyState>) {
    let Some(time) = frames.times.last().filter(|_| stderr().is_terminal()) else { return };
    let status = match ganglion.state() {
        ModelState::Loading(at) => format!("{:?} {:.0}%", at.stage, 100.0 * at.fraction()),
        _ => cast.iter().map(|reply| last_words(reply.text())).collect::<Vec<_>>().join(" | "),
    };
    eprint!("\x1b[Kframe {:5.2} ms | {status}\r", time.as_secs_f64() * 1e3);
}

fn last_words(text: &str) -> String {
    let start = text.char_indices().nth_back(11).map_or(0, |(start, _)| start);
    format!("{:>12}", text[start..].replace(char::is_control, " "))
}

fn clear_status() {
    if stderr().is_terminal() {
        eprint!("\x1b[K");
    }
}

fn show_line(reply: On<ReplyFinished>, names: Query<&Name>) -> Result {
    clear_status();
    println!("The {}: {}\n", names.get(reply.entity)?, reply.completion.text.trim());
    Ok(())
}

fn give_up(failed: On<ReplyFailed>, mut exit: MessageWriter<AppExit>) {
    clear_status();
    eprintln!("error: {}", failed.error);
    exit.write(AppExit::error());
}

fn leave_when_quiet(
    cast: Query<&ReplyState>,
    mut frames: ResMut<Frames>,
    mut exit: MessageWriter<AppExit>,
) {
    if cast.iter().any(ReplyState::is_replying) {
        return;
    }
    frames.times.sort();
    let count = frames.times.len();
    let [median, p99] = [50, 99].map(|percent| frames.times[(count - 1) * percent / 100]);
    clear_status();
    println!("{count} frames: {median:.2?} at the median, and {p99:.2?} at P99");
    exit.write(AppExit::Success);
}
