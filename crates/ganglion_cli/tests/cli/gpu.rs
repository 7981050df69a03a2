//! `--dense gpu`, on whatever device there is. Mesa's software one will do.

use std::{
    env, fs,
    io::{self, Write},
    path::Path,
};

use crate::support::{Outcome, Sandbox};

fn run(sandbox: &Sandbox, arguments: &str, (variable, value): (&str, &str)) -> Outcome {
    let mut command = sandbox.command(&format!("{arguments} --dense gpu --memory 1GiB --json"));
    Outcome::of(command.env(variable, value).spawn().unwrap()).succeeded()
}

#[test]
fn each_kind_of_model_keeps_its_predictions_on_a_gpu() {
    let (sandbox, root) = (Sandbox::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    fs::copy(root.join("LICENSE-MIT"), sandbox.path("text")).unwrap();
    for name in [
        "tiny-mixed",
        "tiny-granite",
        "families/gemma4moe",
        "families/glm4moelite",
        "families/qwen4exp",
    ] {
        fs::copy(root.join(format!("assets/{name}.gguf")), sandbox.path("model")).unwrap();
        let outcome = run(
            &sandbox,
            "perplexity model --text text --ctx 48 --chunks 1",
            ("GANGLION_GPU_FORCE", "1"),
        );
        if outcome.stderr.contains("no GPU") && env::var_os("CI").is_none() {
            // Past the harness, which hides what a passing test prints.
            _ = writeln!(io::stderr(), "skipped, for want of a GPU");
            return;
        }
        let figures = outcome.json();
        assert_eq!(figures["accelerated_share"], 1.0, "{name}");
        assert!(figures["kl_divergence"].as_f64().unwrap() < 1e-3, "{name}: {figures}");
    }
}

#[test]
fn without_a_gpu_the_cpu_gives_its_own_reply_with_one_notice() {
    let (sandbox, arguments) = (Sandbox::new(), "run granite.gguf --raw -p Hello -n 12 --temp 0");
    let outcome = run(&sandbox, arguments, ("WGPU_BACKEND", "noop"));
    assert_eq!(outcome.stderr.matches("there is no GPU to use").count(), 1, "{}", outcome.stderr);
    assert_eq!(outcome.json()["tokens"], sandbox.json(arguments)["tokens"]);
}
