//! `train-predictor` on seeded toys, whose weights are random.

use std::{fs, path::Path};

use serde_json::Value;

use crate::support::{Sandbox, len};

const TRAIN: &str = "train-predictor bamboo --text text --tokens 1024 --held-out other -o out.pack";

/// With the models `bamboo`, `prosparse` and `turbosparse`, a `text`, and a short `other` text.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let assets = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../assets");
    for model in ["bamboo", "prosparse", "turbosparse"] {
        fs::create_dir(sandbox.path(model)).unwrap();
        let from = assets.join(format!("tiny-{model}"));
        for name in ["config.json", "model.safetensors", "tokenizer.json"] {
            fs::copy(from.join(name), sandbox.path(model).join(name)).unwrap();
        }
    }
    let text = include_str!("../../../../LICENSE-APACHE");
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    sandbox.write("text", &text[..2500]);
    sandbox.write("other", &text[5000..5800]);
    sandbox
}

fn files(sandbox: &Sandbox) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| name != "cache").collect();
    names.sort();
    names
}

fn figure(value: &Value, key: &str) -> f64 {
    value[key].as_f64().unwrap()
}

#[test]
fn trained_predictors_skip_neurons_and_only_when_they_are_asked_for() {
    let sandbox = sandbox();
    let report = sandbox.json(TRAIN);
    assert_eq!((len(&report["layers"]), &report["training_tokens"]), (2, &1024.into()));
    assert_eq!(
        report["held_out_tokens"],
        len(&sandbox.json("tokenize bamboo --prompt-file other")["tokens"])
    );
    for layer in report["layers"].as_array().unwrap() {
        // Guessing would find as large a share as it predicts.
        let (recall, density) = (figure(layer, "recall"), figure(layer, "density"));
        assert!(recall > 0.9 && density < recall - 0.1, "{report}");
    }
    // Nothing but quantization tells the first layer in the engine from the trainer's own.
    let first = &report["layers"][0];
    for key in ["recall", "density"] {
        let alone = figure(first, &format!("{key}_alone"));
        assert!((figure(first, key) - alone).abs() < 0.005, "{report}");
    }
    assert!(figure(&report, "kl_divergence") > 0.0);

    let score = |model: &str| {
        let scored = sandbox.json(&format!("perplexity {model} --text other --ctx 32 --chunks 2"));
        figure(&scored, "perplexity")
    };
    let exact = score("bamboo");
    assert_eq!(score("out.pack"), exact);
    assert_ne!(score("out.pack --predictor"), exact);
}

#[test]
fn the_least_budget_is_enough_and_a_pack_can_be_retrained_in_place() {
    let sandbox = sandbox();
    let train = |model: &str, more: &str| {
        sandbox.run(&format!("train-predictor {model} --text text -o out.pack --json {more}"))
    };
    let refused = train("prosparse", "--recall 0.7 --memory 2MiB");
    refused.assert_refused(1, &["too small", "rank 32"]);
    assert!(!sandbox.has_cache());
    let least = refused.stderr.split_whitespace().last().unwrap();
    let loose = train("prosparse", &format!("--recall 0.7 --memory {least}")).json();
    let least: f64 = least.strip_suffix("MiB").unwrap().parse().unwrap();
    crate::support::assert_peak_within(&loose, (least * 1048576.0) as u64);

    let tokens = len(&sandbox.json("tokenize prosparse --prompt-file text")["tokens"]);
    assert_eq!(loose["held_out_tokens"], tokens / 10);
    assert_eq!(loose["training_tokens"], tokens - tokens / 10);

    let strict = train("out.pack", "--recall 0.99").json();
    assert_eq!(strict["layers"][1]["true_density"], loose["layers"][1]["true_density"]);
    assert!(figure(&strict, "kl_divergence") < figure(&loose, "kl_divergence") / 4.0);
}

#[test]
fn what_cannot_be_trained_is_refused_before_conversion() {
    let sandbox = sandbox();
    sandbox.write("short", "Too short.");
    let before = files(&sandbox);
    for (arguments, code, words) in [
        ("llama --text text -o out.pack", 1, &["llama", "ReLU"][..]),
        ("turbosparse --text text -o out.pack", 1, &["turbosparse", "of its own"]),
        ("bamboo --text short -o out.pack", 1, &["short", "needs 1152"]),
        ("bamboo --text text --held-out short -o out.pack", 1, &["short", "needs 128"]),
        ("bamboo --text absent -o out.pack", 1, &["absent"]),
        ("bamboo --text text -o absent/out.pack", 1, &["absent/out.pack"]),
        ("bamboo --text text -o llama", 1, &["llama", "not a file"]),
        ("granite.gguf --text text -o granite.gguf", 1, &["would replace the model"]),
        ("bamboo --text text -o out.pack --rank 257", 2, &["--rank", "256 neurons"]),
        ("bamboo --text text -o out.pack --recall 95", 2, &["--recall", "0.95"]),
        ("bamboo --text text -o out.pack --tokens 10", 2, &["--tokens", "1024"]),
    ] {
        sandbox.run(&format!("train-predictor {arguments}")).assert_refused(code, words);
    }
    assert!(files(&sandbox) == before && !sandbox.has_cache());
}

#[test]
#[cfg(unix)]
fn ctrl_c_leaves_nothing_behind() {
    use std::{
        io::{BufRead, BufReader},
        process::Command,
    };

    let sandbox = sandbox();
    // Holding the pack's lock keeps the command from finishing before the signal arrives.
    let partial = fs::File::create(sandbox.path("out.pack.partial")).unwrap();
    partial.lock().unwrap();
    let mut before = files(&sandbox);
    let mut child = sandbox.command(TRAIN).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("Training")));
    assert_eq!(files(&sandbox), before);

    let signal = Command::new("kill").args(["-INT", &child.id().to_string()]).status();
    assert!(signal.unwrap().success());
    drop(partial);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    before.retain(|name| name != "out.pack.partial");
    assert_eq!(files(&sandbox), before);
}
