//! A native activity, with no Java of its own. It answers one question, in `adb logcat`.

#![expect(unsafe_code, reason = "the activity's entry point is found by name")]
#![expect(clippy::print_stdout, reason = "`android-activity` sends standard output to the log")]

use std::{io, time::Duration};

use android_activity::{AndroidApp, InputStatus, MainEvent, PollEvent};
use bevy_ganglion::{Bytes, ModelSource};

use crate::chat::{Chat, Output};

const BUDGET: Bytes = Bytes::mib(384);
const LOW_BUDGET: Bytes = Bytes::mib(256);
const FRAME: Duration = Duration::from_millis(16);

// SAFETY: `android-activity` declares this name with this signature, and leaves it to the app.
#[unsafe(no_mangle)]
fn android_main(android: AndroidApp) {
    match open(&android) {
        Ok(chat) => run(&android, chat),
        Err(cause) => println!("error: {cause}. Is assets/model.pack in the APK, uncompressed?"),
    }
}

/// An uncompressed asset is a byte range of the APK, so the pack is read in place.
fn open(android: &AndroidApp) -> io::Result<Chat> {
    let asset = android.asset_manager().open(c"model.pack").ok_or(io::ErrorKind::NotFound)?;
    let range = asset.open_file_descriptor()?;
    let pack = ModelSource::embedded(range.fd.into(), range.offset as u64, range.size as u64);
    let folder = android.internal_data_path().ok_or(io::ErrorKind::NotFound)?;
    Ok(Chat::open(pack, BUDGET, folder.join("conversation.chat")))
}

fn run(android: &AndroidApp, mut chat: Chat) {
    chat.say("Why is the sky blue?");
    let (mut is_alive, mut is_shown) = (true, true);
    while is_alive {
        android.poll_events(is_shown.then_some(FRAME), |event| match event {
            PollEvent::Main(MainEvent::LowMemory) => chat.set_memory(LOW_BUDGET),
            PollEvent::Main(MainEvent::Pause) => {
                is_shown = false;
                chat.enter_background();
            }
            PollEvent::Main(MainEvent::Resume { .. }) => {
                is_shown = true;
                chat.enter_foreground();
            }
            PollEvent::Main(MainEvent::InputAvailable) => decline_input(android),
            PollEvent::Main(MainEvent::Destroy) => is_alive = false,
            _ => {}
        });
        for output in chat.update() {
            match output {
                Output::Text(text) => print!("{text}"),
                Output::Finished => println!(),
                Output::Error(error) => println!("error: {error}"),
            }
        }
    }
}

/// Android treats an activity that leaves its input unread as hung.
fn decline_input(android: &AndroidApp) {
    if let Ok(mut events) = android.input_events_iter() {
        while events.next(|_| InputStatus::Unhandled) {}
    }
}
