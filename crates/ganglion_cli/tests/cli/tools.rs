use std::fs;

use serde_json::json;

use crate::support::Sandbox;

#[test]
fn a_pack_runs_as_its_source_does_and_needs_no_cache() {
    let (sandbox, options) = (Sandbox::new(), "-p Hello -n 8 --temp 0 --ignore-eos");
    sandbox.run("pack llama -o llama.pack --quant q8_0 --memory 128MiB").succeeded();
    let packed = sandbox.json(&format!("run llama.pack {options}"));
    assert!(!sandbox.has_cache());
    assert_eq!(
        packed["tokens"],
        sandbox.json(&format!("run llama --quant q8_0 {options}"))["tokens"]
    );
}

#[test]
fn a_split_pack_keeps_to_its_size_and_runs_as_its_source_does() {
    let (sandbox, options) = (Sandbox::new(), "-p Hello -n 8 --temp 0 --ignore-eos");
    sandbox.run("pack granite.gguf -o g.pack --split 1KiB").assert_refused(1, &["at least"]);
    sandbox.run("pack granite.gguf -o g.pack --split 100KB").succeeded();
    let size = |number| fs::metadata(sandbox.path(&format!("g.pack.{number:03}"))).ok();
    let sizes: Vec<_> = (1..).map_while(size).map(|part| part.len()).collect();
    assert!(sizes.len() > 2 && sizes.iter().all(|&size| size <= 100_000), "{sizes:?}");
    assert_eq!(
        sandbox.json(&format!("run g.pack {options}"))["tokens"],
        sandbox.json(&format!("run granite.gguf {options}"))["tokens"]
    );
}

#[test]
fn pack_profiles_a_sparse_model_and_inspect_says_so() {
    let sandbox = Sandbox::new();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../assets/tiny-bamboo.powerinfer.gguf");
    fs::copy(model, sandbox.path("sparse.gguf")).unwrap();
    sandbox.run("pack sparse.gguf -o s.pack --no-calibration").succeeded();
    let expected = json!({
        "activation": "dReLU", "predictor_rank": 48, "predictor_is_trained": false, "firing": null
    });
    assert_eq!(sandbox.json("inspect s.pack")["sparsity"], expected);

    sandbox
        .run("pack s.pack -o s.pack --calibration absent.txt")
        .assert_refused(1, &["absent.txt"]);
    sandbox.write("text.txt", "The ferry left at ten past six, when the harbour was still grey.");
    let packed = sandbox.run("pack s.pack -o s.pack --calibration text.txt").succeeded();
    assert!(packed.stderr.contains("Profiling"), "{packed:?}");
    // Its predictors were made to pass about a quarter of the neurons.
    let firing = sandbox.json("inspect s.pack --verify")["sparsity"]["firing"].as_f64().unwrap();
    assert!((0.15..0.4).contains(&firing), "{firing}");
    assert!(sandbox.run("inspect s.pack").succeeded().stdout.contains("% of the neurons"));
}

#[test]
fn pack_refuses_a_budget_that_cannot_hold_a_conversion() {
    let sandbox = Sandbox::new();
    sandbox.run("pack llama -o llama.pack --memory 4MiB").assert_refused(1, &["4MiB", "at least"]);
    assert!(!sandbox.path("llama.pack").exists());
}

#[test]
fn inspect_describes_a_model_without_converting_it() {
    let sandbox = Sandbox::new();
    let info = sandbox.json("inspect granite.gguf --ctx 64");
    assert_eq!(info["architecture"], "granitemoe");
    assert_eq!([&info["active_experts"], &info["experts"], &info["context"]], [3, 12, 64]);
    let parts = ["fixed_weight_bytes", "kv_cache_bytes", "streaming_bytes", "other_bytes"];
    let sum: u64 = parts.iter().map(|key| info[key].as_u64().unwrap()).sum();
    assert_eq!(info["least_memory_bytes"], sum);
    assert!(sandbox.run("inspect granite.gguf").succeeded().stdout.contains("3 of 12 experts"));
    assert!(!sandbox.has_cache());
}

#[test]
fn verify_finds_a_flipped_bit() {
    let sandbox = Sandbox::new();
    sandbox.run("pack llama -o llama.pack").succeeded();
    assert_eq!(sandbox.json("inspect llama.pack --verify")["verified"], true);
    let mut bytes = fs::read(sandbox.path("llama.pack")).unwrap();
    bytes[4096] ^= 1;
    sandbox.write("llama.pack", bytes);
    sandbox.run("inspect llama.pack --verify").assert_refused(1, &["llama.pack", "checksum"]);
}

#[test]
fn tokenize_needs_only_the_tokenizer() {
    let sandbox = Sandbox::new();
    fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
    fs::remove_file(sandbox.path("llama/config.json")).unwrap();
    sandbox.write("prompt.txt", "<|im_start|><|im_end|>");
    let expected = json!({ "tokens": [1, 2], "text": "<|im_start|><|im_end|>" });
    assert_eq!(sandbox.json("tokenize llama --prompt-file prompt.txt"), expected);
    assert_eq!(sandbox.run("tokenize llama --prompt-file prompt.txt").stdout, "1 2\n");

    let messages = json!([{ "role": "user", "content": "Hi" }]);
    sandbox.write("chat.json", json!({ "messages": messages }).to_string());
    let chat = sandbox.json("tokenize llama --messages chat.json");
    assert_eq!(chat["text"], "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    sandbox.run("tokenize llama --messages prompt.txt").assert_refused(1, &["prompt.txt"]);
}

#[test]
fn a_model_that_knows_nothing_is_as_perplexed_as_its_vocabulary_is_large() {
    let sandbox = Sandbox::new();
    let mut weights = fs::read(sandbox.path("llama/model.safetensors")).unwrap();
    let header = 8 + u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    weights[header..].fill(0);
    sandbox.write("llama/model.safetensors", weights);
    sandbox.write("text.txt", "#".repeat(100));

    let score = sandbox.json("perplexity llama --text text.txt --ctx 32 --chunks 3");
    assert!((score["perplexity"].as_f64().unwrap() - 330.0).abs() < 1e-6, "{score}");
    assert_eq!(score["scored_tokens"], 3 * 15);
}

#[test]
fn perplexity_does_not_depend_on_line_ends() {
    let sandbox = Sandbox::new();
    let score = |line: &str| {
        sandbox.write("text.txt", line.repeat(40));
        sandbox.json("perplexity llama --text text.txt --ctx 16 --chunks 2")["perplexity"].take()
    };
    assert_eq!(score("One line.\r\n"), score("One line.\n"));
}

#[test]
fn perplexity_refuses_a_short_text_with_both_counts() {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "<|im_end|>".repeat(95));
    let outcome = sandbox.run("perplexity llama --text text.txt --ctx 32 --chunks 3");
    outcome.assert_refused(1, &["text.txt", "95", "96"]);
    assert!(!sandbox.has_cache());
}

const BASE_LOGITS: &[u8] = include_bytes!("../../../../assets/tiny-granite.kld");

#[test]
fn the_logits_that_llama_cpp_saved_tell_its_model_from_another() {
    let sandbox = Sandbox::new();
    sandbox.write("base", BASE_LOGITS);
    let figure = |options: &str, key: &str| {
        sandbox.json(&format!("perplexity granite.gguf --kl-divergence-base base{options}"))[key]
            .as_f64()
            .unwrap()
    };
    // As `llama-perplexity` printed it. BF16 weights round its activations.
    assert!((figure("", "perplexity") / 14985.3322 - 1.0).abs() < 0.02);
    assert!(figure("", "kl_divergence").abs() < 1e-3);
    assert!(figure("", "top1_agreement") > 0.95);
    assert_eq!([figure("", "scored_tokens"), figure("", "token_agreement")], [45.0, 1.0]);
    assert!(figure(" --quant q4_0", "kl_divergence") > 0.01);

    let path = sandbox.path("granite.gguf");
    let report = sandbox
        .run(&format!("perplexity {} --kl-divergence-base base", path.display()))
        .succeeded()
        .stdout;
    assert!(report.contains("granite.gguf (granitemoe") && !report.contains('/'), "{report}");
    sandbox
        .run("perplexity llama --kl-divergence-base base")
        .assert_refused(1, &["another model", "323", "330"]);
}

#[test]
fn a_file_of_logits_that_was_cut_short_counts_for_its_whole_chunks() {
    let (sandbox, command) = (Sandbox::new(), "perplexity granite.gguf --kl-divergence-base base");
    sandbox.write("base", &BASE_LOGITS[..BASE_LOGITS.len() - 1]);
    assert_eq!(sandbox.json(command)["chunks"], 2);
    let huge = [b"_logits_", &[0xff, 0xff, 0xff, 0x7f].repeat(3)[..]].concat();
    for (bytes, words) in [
        (&BASE_LOGITS[..999], "no whole chunk"),
        (&huge, "no whole chunk"),
        (b"", "not a file that"),
    ] {
        sandbox.write("base", bytes);
        sandbox.run(command).assert_refused(1, &["base", words]);
    }
}

#[test]
fn bench_does_the_work_that_was_asked_for_and_reports_every_rate() {
    let report = Sandbox::new().json("bench granite.gguf --prefill 20 -n 5 --memory 64MiB");
    assert_eq!([&report["prefill_tokens"], &report["decode_tokens"]], [20, 5]);
    assert_eq!(report["flash_mib_per_token"], 0.0);
    for key in [
        "prefill_tok_s",
        "decode_tok_s",
        "dram_share",
        "flash_limit_before_gb_s",
        "flash_limit_after_gb_s",
        "latency_p99_ms",
    ] {
        assert!(report[key].as_f64().unwrap() > 0.0, "{key}");
    }
}

#[test]
#[cfg(unix)]
fn bash_completes_commands_and_options_with_the_script() {
    let sandbox = Sandbox::new();
    let script = sandbox.run("completions bash").succeeded().stdout;
    let complete = |words: &str| {
        let ask = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _ganglion ganglion \"${COMP_WORDS[COMP_CWORD]}\"";
        sandbox.write("ask", format!("{script}\nCOMP_WORDS=({words}); {ask}; echo $COMPREPLY"));
        let output = std::process::Command::new("bash").arg(sandbox.path("ask")).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(complete("ganglion ser"), "serve\n");
    assert_eq!(complete("ganglion serve --allow-o"), "--allow-origin\n");
}
