//! A lower budget in mid-reply, a suspension, and a save that a fresh engine restores.
//!
//! `cargo run --release --example lifecycle PACK [HIGH] [LOW] [TOKENS]`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{fs, time::Instant};

use bevy_ganglion::{Completion, prelude::*};
use ganglion_benches::{Outcome, argument, builder, conversations, mib, resident};

const USAGE: &str = "lifecycle PACK [HIGH] [LOW] [TOKENS]";

fn main() -> Outcome {
    let (high, low) = (argument(2, Bytes::mib(768))?, argument(3, Bytes::mib(256))?);
    let tokens = argument(4, 128)?;
    let mut conversation = conversations(tokens).remove(0);
    let expected = builder(USAGE, high)?.build()?.reply(&conversation)?.finish()?;

    let engine = builder(USAGE, high)?.build()?;
    let mut reply = engine.reply(&conversation)?;
    reply.by_ref().take(tokens / 4).for_each(drop);
    let (before, start) = (resident()?, Instant::now());
    engine.set_memory(low)?;
    let (after, time) = (resident()?, start.elapsed());
    println!("From {high} to {low}: {} resident, and {} after {time:.1?}", mib(before), mib(after));

    let mut peak = after;
    for _ in reply.by_ref().take(tokens / 2) {
        peak = peak.max(resident()?);
    }
    println!("  at most {} after each of the next {} tokens", mib(peak), tokens / 2);
    if peak > low {
        return Err("the process is over its budget".into());
    }

    let start = Instant::now();
    engine.suspend()?;
    println!("Suspended in {:.1?}: {} resident", start.elapsed(), mib(resident()?));
    engine.resume()?;
    let first = reply.finish()?;
    compare(&first, &expected)?;

    conversation.messages_mut().extend([first.turn(), Turn::user("Tell me more.")]);
    let folder = tempfile::tempdir()?;
    let (path, start) = (folder.path().join("saved.chat"), Instant::now());
    engine.save(&conversation, &path)?;
    println!("Saved {} in {:.1?}", mib(Bytes(fs::metadata(&path)?.len())), start.elapsed());
    let expected = engine.reply(&conversation)?.finish()?;
    drop(engine);

    let engine = builder(USAGE, low)?.build()?;
    let start = Instant::now();
    let restored = engine.restore(&path)?;
    println!("Restored in a fresh engine in {:.1?}: {:?}", start.elapsed(), restored.cache);
    let second = engine.reply(&restored.conversation)?.finish()?;
    let (reused, prompt) = (second.usage.reused_tokens(), second.usage.prompt_tokens());
    println!("  {reused} of the next prompt's {prompt} tokens needed no prefill");
    compare(&second, &expected)
}

fn compare(reply: &Completion, expected: &Completion) -> Outcome {
    if reply.tokens != expected.tokens {
        return Err("the text has changed".into());
    }
    println!("  the text is equal");
    Ok(())
}
