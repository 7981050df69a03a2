use std::fs;

use crate::support::Sandbox;

/// Asserts that neither `run` nor `pack` takes `model`, and that neither writes anything.
#[track_caller]
fn assert_model_refused(sandbox: &Sandbox, model: &str, words: &[&str]) {
    let files = || fs::read_dir(sandbox.path("")).unwrap().count();
    let before = files();
    sandbox.run(&format!("run {model} -p Hello")).assert_refused(1, words);
    sandbox.run(&format!("pack {model} -o out.pack")).assert_refused(1, words);
    assert_eq!(files(), before);
}

#[test]
fn a_wrong_call_exits_with_2() {
    let sandbox = Sandbox::new();
    for (arguments, word) in [
        ("walk llama", "walk"),
        ("run llama -p a --prompt-file b", "--prompt-file"),
        ("run llama -p a --memory 384", "384MiB"),
        ("run llama -p a --memory 1,5GB", "1.5GB"),
        ("run llama -p a --top-p 2", "top_p"),
        ("run llama -p a --threads 0", "--threads"),
        ("run llama -p a --best-of 0", "--best-of"),
        ("run llama -p a --best-of 17", "16"),
        ("pack llama -o a.pack --quant q3", "q4_k_m"),
        ("tokenize llama", "--messages"),
    ] {
        sandbox.run(arguments).assert_refused(2, &[word]);
    }
}

#[test]
fn a_missing_model_is_named() {
    let sandbox = Sandbox::new();
    assert_model_refused(&sandbox, "absent.gguf", &["absent.gguf", "not found"]);
    assert_model_refused(&sandbox, "nobody/nothing", &["nobody/nothing", "HF_HUB_OFFLINE"]);
}

#[test]
fn a_truncated_model_is_called_that() {
    let sandbox = Sandbox::new();
    sandbox.run("pack llama -o llama.pack").succeeded();
    for (file, model) in [
        ("granite.gguf", "granite.gguf"),
        ("llama.pack", "llama.pack"),
        ("llama/model.safetensors", "llama"),
    ] {
        let bytes = fs::read(sandbox.path(file)).unwrap();
        sandbox.write(file, &bytes[..bytes.len() / 2]);
        assert_model_refused(&sandbox, model, &[model, "truncated"]);
    }
}

#[test]
fn an_unsupported_architecture_is_refused_with_those_that_are() {
    let sandbox = Sandbox::new();
    sandbox.edit("llama/config.json", "\"llama\"", "\"rwkv\"");
    assert_model_refused(&sandbox, "llama", &["rwkv", "granitemoe"]);
}

#[test]
fn an_unsupported_tokenizer_is_refused_before_conversion() {
    let sandbox = Sandbox::new();
    sandbox.edit("llama/tokenizer.json", "\"BPE\"", "\"WordPiece\"");
    assert_model_refused(&sandbox, "llama", &["tokenizer.json", "WordPiece"]);
}

#[test]
fn a_prompt_that_is_too_long_or_empty_is_refused_before_conversion() {
    let sandbox = Sandbox::new();
    let run = "run llama --raw --ctx 32";
    sandbox.pipe(&"<|im_end|>".repeat(45), run).assert_refused(1, &["45", "32"]);
    sandbox.pipe("", run).assert_refused(1, &["empty", "0 tokens", "32"]);
    sandbox.pipe("", "run llama").assert_refused(1, &["empty"]);
    sandbox.write("huge.txt", "<|im_end|>".repeat(300_000));
    let huge = sandbox.run(&format!("{run} --prompt-file huge.txt"));
    huge.assert_refused(1, &["huge.txt", "first part", "32"]);
    assert!(!sandbox.has_cache());
}

#[test]
fn a_file_that_cannot_be_used_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("latin.txt", b"caf\xe9");
    sandbox.run("run llama --prompt-file latin.txt").assert_refused(1, &["latin.txt", "UTF-8"]);
    sandbox.run("run llama --prompt-file absent.txt").assert_refused(1, &["absent.txt"]);
    sandbox.run("run llama -p a --trace absent/trace.json").assert_refused(1, &["absent"]);
    assert!(!sandbox.has_cache());
}

#[test]
fn a_pack_never_replaces_its_source_even_once_that_is_cached() {
    let sandbox = Sandbox::new();
    let source = std::fs::read(sandbox.path("granite.gguf")).unwrap();
    assert_eq!(sandbox.run("run granite.gguf -p Hi -n 1").code, Some(0));
    sandbox
        .run("pack granite.gguf -o granite.gguf")
        .assert_refused(1, &["would replace the model"]);
    assert!(std::fs::read(sandbox.path("granite.gguf")).unwrap() == source);
}
