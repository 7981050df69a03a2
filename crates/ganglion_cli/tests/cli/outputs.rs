//! Output paths that name something of value.

use std::fs;

use crate::support::Sandbox;

const RUN: &str = "run llama -p Hi -n 2";

#[track_caller]
fn assert_spared(sandbox: &Sandbox, command: &str, file: &str) {
    let before = fs::read(sandbox.path(file)).unwrap();
    sandbox.run(&format!("{command} {file}")).assert_refused(1, &[file, "would replace"]);
    assert!(fs::read(sandbox.path(file)).unwrap() == before, "{command} {file}");
}

#[test]
fn no_output_replaces_a_model_or_a_saved_conversation() {
    let sandbox = Sandbox::new();
    sandbox.run("pack granite.gguf -o granite.pack").succeeded();
    sandbox.run("pack granite.gguf -o split --split 200KiB").succeeded();
    sandbox.run(&format!("{RUN} --record run.npz")).succeeded();
    bevy_ganglion::Conversation::default().write(sandbox.path("inn.chat")).unwrap();
    let (trace, record) = (format!("{RUN} --trace"), format!("{RUN} --record"));
    let others =
        ["pack llama -o", "plan llama -o", "plan llama --save-device", "replay run.npz --plot"];
    let models = ["llama/model.safetensors", "llama/config.json", "granite.gguf", "granite.pack"];
    for command in [&*trace, &record].into_iter().chain(others) {
        for file in models.into_iter().chain(["split.002", "inn.chat"]) {
            assert_spared(&sandbox, command, file);
        }
    }
    sandbox.run("pack llama --split 200KiB -o split").assert_refused(1, &["another model"]);
}

#[test]
fn no_output_replaces_an_input_or_another_output_by_any_name() {
    let sandbox = Sandbox::new();
    sandbox.write("notes.txt", "Hi");
    fs::hard_link(sandbox.path("notes.txt"), sandbox.path("link.txt")).unwrap();
    for file in ["notes.txt", "llama/../notes.txt", "link.txt"] {
        assert_spared(&sandbox, "run llama --prompt-file notes.txt --trace", file);
        assert_spared(&sandbox, "pack granite.gguf --calibration notes.txt -o", file);
    }
    sandbox.run(&format!("{RUN} --record run.npz")).succeeded();
    assert_spared(&sandbox, "replay run.npz --plot", "run.npz");
    sandbox.run(&format!("{RUN} --trace new --record ./new")).assert_refused(1, &["would replace"]);
}

#[test]
fn a_command_can_be_run_again_over_its_own_output() {
    let sandbox = Sandbox::new();
    let run = format!("{RUN} --trace trace.json --record run.npz");
    for command in ["pack llama -o a.pack", "pack llama -o b --split 200KiB", &run] {
        sandbox.run(command).succeeded();
        sandbox.run(&format!("{command} --quant q8_0")).succeeded();
    }
}

#[test]
fn recordings_and_traces_hold_no_folder_of_the_users() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("private-folder")).unwrap();
    sandbox.run("pack llama -o private-folder/a --split 200KiB").succeeded();
    for (model, name) in [("private-folder/a", "\"a\""), ("private-folder/../llama", "\"llama\"")] {
        let mut command = sandbox.command(&format!("run {model} -p Hi -n 2 --record r --trace t"));
        let command = command.env("GANGLION_CACHE", "private-folder/cache");
        crate::support::Outcome::of(command.spawn().unwrap()).succeeded();
        for file in ["r", "t"] {
            let text = String::from_utf8_lossy(&fs::read(sandbox.path(file)).unwrap()).into_owned();
            assert!(text.contains(name) && !text.contains("private-folder"), "{model}: {file}");
        }
    }
}
