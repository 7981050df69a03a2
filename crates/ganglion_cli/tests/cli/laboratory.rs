//! Policies, recordings, replay, traces and workloads.

use std::fs;

use crate::support::{Sandbox, len};

const RUN: &str = "run granite.gguf -p Hello -n 12 --temp 0 --ignore-eos";

#[test]
fn a_recording_replays_as_a_table_csv_json_and_a_plot() {
    let sandbox = Sandbox::new();
    let live = sandbox.json(&format!("{RUN} --policy lru --record run.npz --record-inputs"));
    let recorded = sandbox.json("replay run.npz --policy lru");
    assert_eq!((len(&recorded), &recorded[0]["decode_hit_rate"]), (1, &live["cache_hit_rate"]));
    assert_eq!(recorded[0]["decode_tokens"], 11);

    let sweep = "replay run.npz --cache 10% --cache 50% --policy LRU+no-prefetch";
    let swept = sandbox.json(sweep);
    assert!(swept[0]["hit_rate"].as_f64() < swept[1]["hit_rate"].as_f64());
    assert!(swept[0]["decode_tok_s"].is_null());
    let csv = sandbox.run(&format!("{sweep} --csv")).succeeded().stdout;
    assert!(csv.starts_with("policy,cache_bytes,hit_rate,") && csv.lines().count() == 3, "{csv}");

    sandbox.write("phone.ron", include_str!("../../../../plans/oneplus-12.ron"));
    let table = sandbox.run(&format!("{sweep} --device phone.ron --plot hits.svg")).succeeded();
    assert!(table.stdout.matches("belady").count() == 2 && table.stdout.contains("Tokens/s"));
    assert!(table.stderr.contains("simulated: OnePlus 12"), "{table:?}");
    assert!(fs::read_to_string(sandbox.path("hits.svg")).unwrap().contains("lru+no-prefetch"));
}

#[test]
fn a_replay_that_decodes_nothing_shows_no_decode_hit_rate() {
    let sandbox = Sandbox::new();
    sandbox.json("run granite.gguf -p Hello -n 1 --record run.npz");
    let table = sandbox.run("replay run.npz --policy lru").succeeded().stdout;
    let row = table.lines().find(|line| line.starts_with("lru")).unwrap();
    assert_eq!(row.split_whitespace().nth(3), Some("-"), "{table}");
}

#[test]
fn a_simulated_device_is_labelled_and_changes_no_token() {
    let sandbox = Sandbox::new();
    sandbox.write("phone.ron", include_str!("../../../../plans/oneplus-12.ron"));
    let simulated = sandbox.run(&format!("{RUN} --device phone.ron --trace run.HTML --json"));
    assert!(simulated.stderr.contains("flash is simulated: OnePlus 12"), "{simulated:?}");
    assert_eq!(simulated.json()["tokens"], sandbox.json(RUN)["tokens"]);
    let report = fs::read_to_string(sandbox.path("run.HTML")).unwrap();
    assert!(report.contains("<svg") && report.contains("OnePlus 12"));
}

#[test]
fn a_workload_is_timed_with_intervals_and_recorded_once() {
    let sandbox = Sandbox::new();
    let lines = "\u{feff}{\"name\": \"short\", \"prompt\": \"Hi\", \"max_tokens\": 3}\r\n\r\n\
                 {\"turns\": [\"One\",\r\n \"Two\"]}\r\n";
    sandbox.write("work.jsonl", lines);
    let report =
        sandbox.json("bench granite.gguf --workload work.jsonl --repeat 3 -n 4 --record run.npz");
    let conversations = &report["conversations"];
    assert_eq!((len(conversations), conversations[0]["name"].as_str()), (2, Some("short")));
    assert!(report["all"]["decode_tok_s"]["ci95"].as_f64().unwrap() > 0.0);
    assert_eq!(sandbox.json("replay run.npz --policy lru")[0]["decode_tokens"], 2 + 3 + 3);
}

#[test]
fn what_cannot_be_used_is_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{RUN} --policy fifo")).assert_refused(2, &["fifo", "s3-fifo"]);
    sandbox.run(&format!("{RUN} --policy belady")).assert_refused(1, &["belady", "replay"]);
    sandbox.run(&format!("{RUN} --device none.ron")).assert_refused(1, &["none.ron"]);
    sandbox.run(&format!("{RUN} --record none/run.npz")).assert_refused(1, &["none/run.npz"]);
    sandbox.write("work.jsonl", "{\"prompt\": \"Hi\"}\n{\"promt\": \"Hi\"}\n");
    let workload = sandbox.run("bench granite.gguf --workload work.jsonl");
    workload.assert_refused(1, &["work.jsonl", "conversation 2"]);
    assert!(!sandbox.has_cache());

    sandbox.run("replay granite.gguf").assert_refused(1, &["granite.gguf"]);
    sandbox.run("replay run.npz --cache 0%").assert_refused(2, &["0%"]);
    sandbox.json(&format!("{RUN} --record run.npz"));
    sandbox.run("replay run.npz --cache 1KiB").assert_refused(1, &["run.npz", "too small"]);
}

#[test]
fn what_changes_the_answer_is_scored_against_the_exact_model() {
    let sandbox = Sandbox::new();
    sandbox.write("text", "The old mill burned down in the year of the long frost. ".repeat(9));
    let score = "granite.gguf --text text --ctx 32 --chunks 2";
    assert!(sandbox.json(&format!("perplexity {score}"))["kl_divergence"].is_null());
    let sticky = sandbox.json(&format!("perplexity {score} --routing sticky --sticky-strength 2"));
    assert!(sticky["kl_divergence"].as_f64() > Some(0.0) && sticky["top1_agreement"].is_f64());

    let tradeoff = sandbox.json(&format!("tradeoff {score} --strengths 2 --plot kl.svg"));
    let divergences = [0, 1].map(|row| tradeoff["results"][row]["kl_divergence"].as_f64());
    assert_eq!(divergences, [Some(0.0), sticky["kl_divergence"].as_f64()]);
    assert!(fs::read_to_string(sandbox.path("kl.svg")).unwrap().contains("fewer experts"));

    sandbox.run(&format!("{RUN} --sticky-size 0.5")).assert_refused(2, &["--routing sticky"]);
    let too_large = sandbox.run(&format!("{RUN} --routing sticky --sticky-size 16"));
    too_large.assert_refused(1, &["size", "from 0 to 1"]);
}

#[test]
fn one_run_writes_both_kinds_of_trace() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{RUN} --trace run.html --trace run.json")).succeeded();
    let read = |name| fs::read_to_string(sandbox.path(name)).unwrap();
    assert!(read("run.html").contains("wasted prefetches") && read("run.json").starts_with('{'));
    let over_model = sandbox.run(&format!("{RUN} --trace run.json --trace granite.gguf"));
    over_model.assert_refused(1, &["granite.gguf"]);
}

#[cfg(unix)]
#[test]
fn a_piped_device_profile_serves_every_engine_of_a_command() {
    let sandbox = Sandbox::new();
    sandbox.write("text", "The old mill burned down. ".repeat(9));
    let score = "perplexity granite.gguf --text text --ctx 16 --chunks 1 --routing sticky --json";
    let profile = include_str!("../../../../plans/oneplus-12.ron");
    let scored = sandbox.pipe(profile, &format!("{score} --device /dev/stdin")).json();
    assert!(scored["kl_divergence"].is_f64(), "{scored}");
}
