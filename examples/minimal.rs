//! A minimal app: one conversation, one prompt, and the reply streamed to standard output.
//!
//! `cargo run --release --example minimal [MODEL]`

use std::{env, io::Write, time::Duration};

use bevy_app::{ScheduleRunnerPlugin, prelude::*};
use bevy_ecs::prelude::*;
use bevy_ganglion::prelude::*;

fn main() -> AppExit {
    let model = env::args().nth(1).unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct".into());
    eprintln!("Loading {model}. A hub model is downloaded the first time.");
    App::new()
        .add_plugins(ScheduleRunnerPlugin::run_loop(Duration::from_secs(1) / 60))
        .add_plugins(GanglionPlugin::new(Engine::builder(model).memory(Bytes::mib(384))))
        .add_systems(Startup, |mut commands: Commands| {
            let guide = Conversation::new([Turn::system("Be brief.")]).with_max_tokens(128);
            let guide = commands.spawn(guide).id();
            commands.trigger(Prompt::user(guide, "Why is the sky blue?"));
        })
        .add_observer(|reply: On<ReplyText>| {
            print!("{}", reply.text);
            _ = std::io::stdout().flush();
        })
        .add_observer(|_: On<ReplyFinished>, mut exit: MessageWriter<AppExit>| {
            println!();
            exit.write(AppExit::Success);
        })
        .add_observer(|failed: On<ReplyFailed>, mut exit: MessageWriter<AppExit>| {
            eprintln!("error: {}", failed.error);
            exit.write(AppExit::error());
        })
        .run()
}
