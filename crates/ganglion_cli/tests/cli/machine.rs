//! Machines that offer less, disks that fill, and processes that are stopped or get in each other's way.

use std::{fs, io, net::TcpListener, process::Stdio, sync::mpsc};

use ganglion_faults::{
    Call, EINVAL, ENOSPC, EPERM, Effect, SIGCONT, SIGINT, SIGKILL, SIGSTOP, files_in,
    keep_to_one_core, signal, skip, strike, with_faults,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Outcome, Sandbox};

/// The quantization has the file converted.
const RUN: &str = "run granite.gguf --quant f32 -p Hello -n 4 --temp 0 --ignore-eos --json";

/// The reply on a machine where nothing goes wrong.
fn usual() -> Value {
    tokens(Sandbox::new().run(RUN))
}

fn tokens(outcome: Outcome) -> Value {
    outcome.json()["tokens"].take()
}

/// How the names in the cache end, apart from the records of packs' sources.
fn cached(sandbox: &Sandbox) -> Vec<String> {
    let names = files_in(&sandbox.path("cache")).into_iter().filter(|it| !it.ends_with(".origin"));
    names.filter_map(|name| Some(name.rsplit_once('.')?.1.to_owned())).collect()
}

#[test]
fn a_slower_way_of_reading_is_taken_said_once_and_changes_neither_text_nor_budget() {
    // A draft model and its embedding table are opened apart, and fall back too.
    let (sandbox, run) = (Sandbox::new(), format!("{RUN} --draft llama"));
    let plain = sandbox.run(&run);
    if plain.stderr.contains("unavailable") {
        return skip("direct reads through io_uring");
    }
    let (usual, run) = (tokens(plain), format!("{run} --memory 64MiB"));
    let check = |outcome: Outcome, notice: &str| {
        let counts = ["unavailable", notice].map(|words| outcome.stderr.matches(words).count());
        assert_eq!(counts, [1, 1], "{outcome:?}");
        let result = outcome.json();
        assert_eq!(result["tokens"], usual);
        assert!(result["peak_rss_bytes"].as_u64().unwrap() <= 64 << 20);
    };
    with_faults(&sandbox.path("cache"), |faults| {
        for (calls, cause, notice) in [
            (&[Call::Ring], EPERM, "so threads read"),
            (&[Call::DirectOpen], EINVAL, "reads are buffered"),
            (&[Call::DirectRead], EINVAL, "reads are buffered"),
        ] {
            let rule = strike(calls, .., Effect::Fail(cause));
            check(faults.inject(rule, || sandbox.run(&run)).0, notice);
        }
    });

    let Ok(memory) = TempDir::new_in("/dev/shm") else { return skip("a tmpfs") };
    let on_tmpfs = sandbox.command(&run).env("GANGLION_CACHE", memory.path()).spawn().unwrap();
    check(Outcome::of(on_tmpfs), "tmpfs");
}

#[test]
fn a_conversion_that_meets_a_full_disk_ctrl_c_or_a_kill_piles_nothing_up() {
    let sandbox = Sandbox::new();
    with_faults(&sandbox.path(""), |faults| {
        let full = strike(&[Call::Write], 5.., Effect::Fail(ENOSPC));
        let (outcome, _) = faults.inject(full, || sandbox.run(RUN));
        outcome.assert_refused(1, &["granite", "No space left", "Free some space"]);
        assert!(!sandbox.has_cache());

        for (calls, nth) in [(&[Call::Write], 0), (&[Call::Write], 30), (&[Call::Rename], 0)] {
            let kill = strike(calls, nth..=nth, Effect::Signal(SIGKILL));
            assert_eq!(faults.inject(kill, || sandbox.run(RUN)).0.code, None);
            assert_eq!(cached(&sandbox), ["partial"]);
        }

        // A chat waits for its input, so Ctrl-C ends it however late that is noticed.
        let (outcome, _) =
            faults.inject(strike(&[Call::Write], 5..=5, Effect::Signal(SIGINT)), || {
                let mut chat = sandbox.command("chat granite.gguf --quant f32").spawn().unwrap();
                let _input = chat.stdin.take();
                Outcome::of(chat)
            });
        assert_eq!(outcome.code, Some(130), "{outcome:?}");
        assert!(cached(&sandbox).iter().all(|end| end == "pack"), "{:?}", cached(&sandbox));
    });
    assert_eq!((tokens(sandbox.run(RUN)), cached(&sandbox)), (usual(), vec!["pack".into()]));
}

#[test]
fn a_second_process_waits_for_the_firsts_conversion_or_takes_over_when_that_is_killed() {
    let usual = usual();
    for (fate, converts) in [(SIGCONT, false), (SIGKILL, true)] {
        let sandbox = Sandbox::new();
        with_faults(&sandbox.path(""), |faults| {
            let ((send, calls), mut stop) =
                (mpsc::channel(), strike(&[Call::Write], 5..=5, Effect::Signal(SIGSTOP)));
            let rule = move |call| (stop(call), send.send(call)).0;
            let wait_for = |kind, count| calls.iter().filter(|&it| it == kind).nth(count).unwrap();
            let ([first, second], _) = faults.inject(rule, || {
                let first = sandbox.command(RUN).stdin(Stdio::null()).spawn().unwrap();
                wait_for(Call::Write, 5);
                let second = sandbox.command(RUN).stdin(Stdio::null()).spawn().unwrap();
                // It has been refused the lock, and has tried again.
                wait_for(Call::Lock, 1);
                signal(&first, fate);
                [first, second].map(Outcome::of)
            });
            assert_eq!(first.code, (!converts).then_some(0), "{first:?}");
            assert_eq!(second.stderr.contains("Converting"), converts, "{second:?}");
            assert_eq!((&tokens(second), cached(&sandbox)), (&usual, vec!["pack".into()]));
        });
    }
}

#[test]
fn a_converted_hub_model_runs_without_trying_the_network() {
    let (sandbox, run) = (Sandbox::new(), RUN.replace("granite.gguf", "owner/tiny"));
    let repository = sandbox.path("hub/hub/models--owner--tiny");
    for folder in ["refs", "snapshots"] {
        fs::create_dir_all(repository.join(folder)).unwrap();
    }
    fs::write(repository.join("refs/main"), "c0ffee").unwrap();
    fs::rename(sandbox.path("llama"), repository.join("snapshots/c0ffee")).unwrap();
    let first = tokens(sandbox.run(&run));
    fs::remove_dir_all(repository).unwrap();

    // A hub that never answers.
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = sandbox.command(&run);
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    command.env_remove("HF_HUB_OFFLINE").env("NO_PROXY", "127.0.0.1");
    assert_eq!(tokens(Outcome::of(command.spawn().unwrap())), first);
    hub.set_nonblocking(true).unwrap();
    assert_eq!(hub.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

#[cfg(feature = "hub")]
#[test]
fn a_wait_that_the_hub_asks_for_is_announced() {
    use std::io::{BufRead, BufReader, Write};

    let (sandbox, hub) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = sandbox.command("inspect owner/tiny");
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    let child = command.env_remove("HF_HUB_OFFLINE").env("no_proxy", "*").spawn().unwrap();
    std::thread::spawn(move || {
        for answer in ["429 Slow\r\nRetry-After: 1", "404 No"] {
            let (mut stream, _) = hub.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 {answer}\r\nConnection: close\r\n\r\n").unwrap();
        }
    });
    Outcome::of(child).assert_refused(1, &["Waiting 1 s", "404"]);
}

#[test]
fn many_threads_on_one_core_convert_and_say_the_same() {
    let crowded = std::thread::spawn(|| {
        keep_to_one_core();
        tokens(Sandbox::new().run(&format!("{RUN} --threads 16")))
    });
    assert_eq!(crowded.join().unwrap(), usual());
}

#[test]
fn every_command_that_prints_ends_quietly_when_its_reader_has_gone() {
    let sandbox = Sandbox::new();
    sandbox.run(RUN).succeeded();
    sandbox.write("text", "Hello there. ".repeat(20));
    for command in [
        RUN,
        "inspect granite.gguf",
        "tokenize llama --prompt-file text",
        "perplexity granite.gguf --text text --ctx 16 --chunks 1",
        "cache",
    ] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let outcome = Outcome::of(sandbox.command(command).stdout(writer).spawn().unwrap());
        assert!(!outcome.succeeded().stderr.contains("error"), "{command}");
    }
}
