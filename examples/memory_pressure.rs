//! Simulates a phone's events in the middle of one reply: a memory warning, a move to the background, and a return.
//!
//! The same question is asked twice, first without these events, to show that the reply does not change.
//!
//! `cargo run --release --example memory_pressure [MODEL]`

use std::{env, fs, time::Duration};

use bevy_app::{ScheduleRunnerPlugin, prelude::*};
use bevy_ecs::prelude::*;
use bevy_ganglion::prelude::*;

const QUESTION: &str = "Tell the story of a lighthouse keeper.";
const FRAMES_PER_SCENE: usize = 45;

/// What the system does to the app, and the app's answer.
type Scene = (&'static str, fn(&mut Ganglion));

const SCENES: [Scene; 5] = [
    ("a memory warning: 256 MiB", |ganglion| ganglion.set_memory(Bytes::mib(256))),
    ("into the background", Ganglion::suspend),
    ("back on the screen", Ganglion::resume),
    ("memory is free again: 768 MiB", |ganglion| ganglion.set_memory(Bytes::mib(768))),
    ("on the charger: no speed limit", |ganglion| _ = ganglion.set_speed_limit(None)),
];

fn main() -> AppExit {
    let model = env::args().nth(1).unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct".into());
    eprintln!("Loading {model}. A hub model is downloaded the first time.");
    App::new()
        .add_plugins(ScheduleRunnerPlugin::run_loop(Duration::from_secs(1) / 60))
        .add_plugins(GanglionPlugin::new(Engine::builder(model).memory(Bytes::mib(768))))
        .add_systems(Startup, ask)
        .add_systems(Update, play_scenes.run_if(resource_exists::<InPeace>))
        .add_observer(compare)
        .add_observer(|changed: On<BudgetChanged>| {
            if let Err(error) = &changed.result {
                println!("refused: {error}");
            }
        })
        .add_observer(|failed: On<ReplyFailed>, mut exit: MessageWriter<AppExit>| {
            eprintln!("error: {}", failed.error);
            exit.write(AppExit::error());
        })
        .run()
}

/// The first reply.
#[derive(Resource)]
struct InPeace(String);

fn ask(mut commands: Commands) {
    let teller = commands.spawn(Conversation::default().with_max_tokens(96)).id();
    commands.trigger(Prompt::user(teller, QUESTION));
}

fn play_scenes(
    mut frame: Local<usize>,
    mut ganglion: ResMut<Ganglion>,
    reply: Single<&ReplyState>,
) {
    *frame += 1;
    if frame.is_multiple_of(FRAMES_PER_SCENE)
        && let Some((scene, act)) = SCENES.get(*frame / FRAMES_PER_SCENE - 1)
    {
        println!("{} resident, {:4} bytes written; then {scene}", resident(), reply.text().len());
        act(&mut ganglion);
    }
}

fn compare(
    reply: On<ReplyFinished>,
    in_peace: Option<Res<InPeace>>,
    mut ganglion: ResMut<Ganglion>,
    mut commands: Commands,
    mut exit: MessageWriter<AppExit>,
) -> Result {
    let text = &reply.completion.text;
    if let Some(in_peace) = in_peace {
        let is_same = *text == in_peace.0;
        println!(
            "\nUnder pressure the reply was {}.",
            if is_same { "the same" } else { "different" }
        );
        exit.write(if is_same { AppExit::Success } else { AppExit::error() });
    } else {
        println!("{text}\n");
        ganglion.set_speed_limit(Some(15.0))?;
        commands.insert_resource(InPeace(text.clone()));
        commands.entity(reply.entity).despawn();
        commands.run_system_cached(ask);
    }
    Ok(())
}

/// The process's memory, where the system has `/proc`.
fn resident() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    let kib = kib.and_then(|kib| kib.trim().parse::<u64>().ok());
    kib.map_or("? MiB".into(), |kib| format!("{:4} MiB", kib >> 10))
}
