use std::{fs, path::PathBuf};

use crate::support::Sandbox;

const RUN: &str = "run granite.gguf -p Hello --temp 0 -n 12";

fn examples() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../plans")
}

/// A sandbox with `vm.ron`, a whole device profile, and `p.ron`, a plan for it and for
/// the model's pack in the cache.
fn planned() -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    fs::copy(examples().join("epyc-zen3.ron"), sandbox.path("vm.ron")).unwrap();
    sandbox.run("pack granite.gguf -o parts --split 1GB").succeeded();
    sandbox.run("plan granite.gguf --memory 64MiB --device vm.ron -o p.ron").succeeded();
    let text = fs::read_to_string(sandbox.path("p.ron")).unwrap();
    (sandbox, text)
}

/// The plan with another value for `key`, and the number of that line.
fn with(plan: &str, key: &str, value: &str) -> (String, String) {
    let start = plan.find(&format!("\n    {key}:")).unwrap() + 1;
    let end = start + plan[start..].find('\n').unwrap();
    let line = format!("line {}:", plan[..start].lines().count() + 1);
    (format!("{}    {key}: {value}{}", &plan[..start], &plan[end..]), line)
}

#[test]
fn a_plan_says_where_the_memory_goes_and_runs_to_the_same_text() {
    let sandbox = Sandbox::new();
    let report = sandbox.json("plan granite.gguf --memory 64MiB -o p.ron --save-device d.ron");
    let parts = ["fixed_weight", "hot", "cold", "stream", "accelerator", "spare", "other"];
    let bytes = parts.map(|part| report[format!("{part}_bytes")].as_u64().unwrap());
    assert_eq!(bytes.iter().sum::<u64>(), 64 << 20);
    assert!(report["predicted_decode_tok_s"].as_f64().unwrap() > 0.0);
    assert!(report["watched_tokens"].as_u64().unwrap() > 40);

    // The profile that was saved gives the same plan, with nothing measured again.
    let again = sandbox.json("plan granite.gguf --memory 64MiB -o q.ron --device d.ron");
    assert_eq!(again, report);
    assert_eq!(fs::read(sandbox.path("q.ron")).unwrap(), fs::read(sandbox.path("p.ron")).unwrap());

    let table = sandbox.run("plan granite.gguf --memory 64MiB --device d.ron").succeeded().stdout;
    assert!(
        ["hot segment", "tokens/s", "Bottleneck"].iter().all(|it| table.contains(it)),
        "{table}"
    );
    assert_eq!(sandbox.json(&format!("{RUN} --plan p.ron"))["tokens"], sandbox.json(RUN)["tokens"]);
}

#[test]
fn a_plan_is_followed_however_it_was_saved() {
    let (sandbox, plan) = planned();
    let (plan, _) = with(&with(&plan, "cache", "\"0 kb\",").0, "stream", "\"0B\",");
    let plan = format!("{}hot_set: [])", &plan[..plan.find("hot_set:").unwrap()]);
    let marked = format!("\u{feff}{}", plan.replace('\n', "\r\n"));
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let whole = sandbox.json(&format!("{RUN} --plan p.ron"));
    assert_eq!(whole["cache_hit_rate"], 1.0);
    for bytes in [plan.replace('\n', "\r").into_bytes(), marked.into_bytes(), utf16] {
        sandbox.write("small.ron", bytes);
        let reply = sandbox.json(&format!("{RUN} --plan small.ron --memory 1GiB"));
        assert!(reply["cache_hit_rate"].as_f64().unwrap() < 0.5, "{reply}");
        assert_eq!(reply["tokens"], whole["tokens"]);
    }
}

#[test]
fn a_plan_that_does_not_suit_is_refused_with_its_line() {
    let (sandbox, plan) = planned();
    for (key, value, words) in [
        ("version", "2, later: true,", "version 2"),
        ("memory", "\"2MiB\",", "at least"),
        ("memory", "\"64\",", "the unit is missing"),
        ("context", "999999,", "out of range"),
        ("threads", "0,", "`threads` is 0"),
        ("pinned", "true, pined: true,", "pined"),
        ("dense", "Onnx(provider: Cpu, sessions: \"1GiB\"),", "breaks the budget"),
        ("cache", "\"64MiB\",", "breaks the budget"),
        ("stream", "\"63MiB\",", "the whole cache only"),
        ("splits", "[(rows: 3, cold: 1.5, dense: 0),", "`cold` is 1.5"),
        ("splits", "[(rows: 3, cold: 0, dense: 0), (rows: 3, cold: 0, dense: 0),", "two splits"),
        ("draft_length", "16,", "from 0 to 15"),
        ("hot_set", "[\"0\",", "layers"),
        ("hot_set", "[\"3-1\",", "nor a range"),
    ] {
        let (text, line) = with(&plan, key, value);
        sandbox.write("bad.ron", text);
        sandbox.run(&format!("{RUN} --plan bad.ron")).assert_refused(1, &["bad.ron", &line, words]);
    }
    let first_layer =
        format!("line {}:", plan.lines().position(|it| it.contains("hot_set")).unwrap() + 2);
    sandbox.write("bad.ron", plan.replacen("        \"0", "        \"999 0", 1));
    sandbox
        .run(&format!("{RUN} --plan bad.ron"))
        .assert_refused(1, &[&first_layer, "no cluster 999"]);
    sandbox.write("bad.ron", with(&with(&plan, "cache", "\"1KiB\",").0, "stream", "\"0B\",").0);
    sandbox
        .run(&format!("{RUN} --plan bad.ron"))
        .assert_refused(1, &[&first_layer, "breaks the budget"]);

    let refused = sandbox.run(&format!("{RUN} --plan p.ron --memory 63MiB"));
    refused.assert_refused(1, &[&with(&plan, "memory", "").1, "breaks the budget of 63MiB"]);
    let another = [&with(&plan, "model", "").1, "another model"];
    sandbox.run("run llama -p Hello --plan p.ron").assert_refused(1, &another);
    sandbox.run(&format!("{RUN} --plan p.ron --quant f32")).assert_refused(1, &another);
    // The same shapes, and one other weight.
    let mut file = fs::read(sandbox.path("granite.gguf")).unwrap();
    let middle = file.len() / 2;
    file[middle] ^= 1;
    sandbox.write("granite.gguf", file);
    sandbox.run(&format!("{RUN} --plan p.ron")).assert_refused(1, &another);
    sandbox.run(&format!("{RUN} --plan vm.ron")).assert_refused(1, &["vm.ron", "DeviceProfile"]);
}

#[test]
fn a_plan_alone_turns_the_accelerator_on_and_the_flag_turns_it_off() {
    let (sandbox, plan) = planned();
    let plan = with(&plan, "dense", "Onnx(provider: Cpu, sessions: \"32MiB\"),").0;
    sandbox.write("npu.ron", with(&plan, "memory", "\"256MiB\",").0);
    let warnings = |flags: &str| {
        let mut command = sandbox.command(&format!("{RUN} --plan npu.ron{flags}"));
        let output = command.env("ORT_DYLIB_PATH", "missing.so").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap().matches("the CPU takes").count()
    };
    assert_eq!([warnings(""), warnings(" --dense cpu")], [1, 0]);
}

#[test]
fn a_plan_does_not_replace_a_model() {
    let sandbox = Sandbox::new();
    sandbox
        .run("plan granite.gguf -o granite.gguf")
        .assert_refused(1, &["would replace the model"]);
    sandbox.run("plan granite.gguf -o no/p.ron").assert_refused(1, &["no/p.ron"]);
    assert!(!sandbox.has_cache());
}

#[test]
fn one_file_for_the_plan_and_the_profile_is_a_wrong_call() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.run("plan granite.gguf -o p.ron --save-device ./p.ron");
    outcome.assert_refused(2, &["-o", "--save-device", "p.ron"]);
    assert!(!sandbox.path("p.ron").exists());
}
