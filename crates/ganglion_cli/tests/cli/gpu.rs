//! `--dense gpu`, on whatever device there is. Mesa's software one will do.

use std::{
    env, fs,
    io::{self, Write},
};

use crate::support::{Outcome, Sandbox};

fn run(sandbox: &Sandbox, arguments: &str, (variable, value): (&str, &str)) -> Outcome {
    let mut command = sandbox.command(&format!("{arguments} --dense gpu --memory 1GiB --json"));
    Outcome::of(command.env(variable, value).spawn().unwrap()).succeeded()
}

/// Whether there was no GPU, in which case the test is skipped, or under CI fails.
fn is_skipped(outcome: &Outcome) -> bool {
    let is_missing = outcome.stderr.contains("no GPU") && env::var_os("CI").is_none();
    // Past the harness, which hides what a passing test prints.
    _ = is_missing.then(|| writeln!(io::stderr(), "skipped, for want of a GPU"));
    is_missing
}

#[test]
fn bench_and_plan_give_a_gpus_rates_and_the_plan_turns_it_on() {
    let (sandbox, forced) = (Sandbox::new(), ("GANGLION_GPU_FORCE", "1"));
    let bench = run(&sandbox, "bench granite.gguf --prefill 40 -n 8", forced);
    if is_skipped(&bench) {
        return;
    }
    let gpu = &bench.json()["gpu"];
    assert_eq!(gpu["share"], 1.0);
    assert!(
        ["matrix_gb_s", "memory_limit_gb_s", "upload_gb_s"]
            .iter()
            .all(|key| gpu[key].as_f64() > Some(0.0)),
        "{gpu}"
    );

    let spawn = |arguments| {
        Outcome::of(sandbox.command(arguments).env(forced.0, forced.1).spawn().unwrap()).succeeded()
    };
    let planned = spawn("plan granite.gguf --dense gpu --dense-memory 3GiB --memory 1GiB -o p.ron");
    assert!(format!("{}{}", planned.stdout, planned.stderr).contains("multiply-adds"));
    assert!(
        fs::read_to_string(sandbox.path("p.ron"))
            .unwrap()
            .contains(r#"dense: Gpu(memory: "3072MiB")"#)
    );
    assert_eq!(
        spawn("bench granite.gguf --plan p.ron --prefill 40 -n 8 --json").json()["gpu"]["share"],
        1.0
    );
}

#[test]
fn a_software_gpu_is_given_nothing_unless_it_is_forced() {
    let (sandbox, arguments) = (Sandbox::new(), "bench granite.gguf --prefill 40 -n 8");
    if run(&sandbox, arguments, ("GANGLION_GPU_FORCE", "1")).stderr.contains("the GPU is llvmpipe")
    {
        let outcome = run(&sandbox, arguments, ("GANGLION_GPU_FORCE", "0"));
        assert!(outcome.stderr.contains("is software") && outcome.json().get("gpu").is_none());
    } else {
        _ = writeln!(io::stderr(), "skipped, for want of a software GPU");
        assert!(env::var_os("CI").is_none());
    }
}

#[test]
fn without_a_gpu_the_cpu_gives_its_own_reply_with_one_notice() {
    let (sandbox, arguments) = (Sandbox::new(), "run granite.gguf --raw -p Hello -n 12 --temp 0");
    let outcome = run(&sandbox, arguments, ("WGPU_BACKEND", "noop"));
    assert_eq!(outcome.stderr.matches("there is no GPU to use").count(), 1, "{}", outcome.stderr);
    assert_eq!(outcome.json()["tokens"], sandbox.json(arguments)["tokens"]);
}
