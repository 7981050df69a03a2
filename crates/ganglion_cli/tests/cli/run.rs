use std::fs;

use serde_json::{Value, json};

use crate::support::{Sandbox, len};

const RUN: &str = "run granite.gguf -p Hello -n 24 --ignore-eos";

#[test]
fn json_has_the_promised_keys() {
    let sandbox = Sandbox::new();
    let run = sandbox.json(&format!("{RUN} --draft none"));
    assert!(run["text"].is_string());
    assert_eq!((len(&run["tokens"]), &run["finish_reason"]), (24, &json!("length")));
    assert_eq!(run["prompt_tokens"][0], 1, "the template opens with <|im_start|>");
    for key in ["prefill_tok_s", "decode_tok_s", "flash_bytes"] {
        assert!(run[key].as_f64().unwrap() > 0.0, "{key}");
    }
    assert_eq!(run["cache_hit_rate"], 1.0, "the model is held whole");
    assert!(run["decode_flash_bytes"].as_u64() < run["flash_bytes"].as_u64());
    for key in ["drafted_tokens", "accepted_tokens"] {
        assert_eq!(run[key], 0, "{key}");
    }
}

#[test]
fn text_that_repeats_is_drafted_by_default_but_not_in_a_recording_or_a_benchmark() {
    let sandbox = Sandbox::new();
    sandbox.write("digits.lark", "start: /(0123456789){4}/");
    let repeat = "run llama -p Hello --grammar digits.lark --temp 0";
    let drafted = sandbox.json(repeat);
    assert!(drafted["accepted_tokens"].as_u64() > Some(0), "{drafted}");
    for flags in ["--draft none", "--record run.npz"] {
        let plain = sandbox.json(&format!("{repeat} {flags}"));
        assert_eq!((&plain["drafted_tokens"], &plain["tokens"]), (&json!(0), &drafted["tokens"]));
    }
    let bench = |flags| sandbox.json(&format!("bench llama --prefill 32 -n 128{flags}"));
    assert_eq!(bench("")["drafted_tokens"], 0);
    assert!(bench(" --draft lookup")["drafted_tokens"].as_u64() > Some(0));
}

#[test]
fn text_goes_to_standard_output_and_statistics_to_standard_error() {
    let sandbox = Sandbox::new();
    let streamed = sandbox.run(&format!("{RUN} --seed 5")).succeeded();
    let whole = sandbox.json(&format!("{RUN} --seed 5"));
    assert_eq!(streamed.stdout, format!("{}\n", whole["text"].as_str().unwrap()));
    assert!(streamed.stderr.contains("seed 5"));
}

#[test]
fn the_reported_seed_repeats_a_run_and_another_does_not() {
    let sandbox = Sandbox::new();
    let run = |more: &str| sandbox.json(&format!("{RUN} --temp 5{more}"));
    let (first, second) = (run(""), run(""));
    assert_ne!(first["tokens"], second["tokens"]);
    assert_eq!(run(&format!(" --seed {}", first["seed"]))["tokens"], first["tokens"]);
    let drafted = run(&format!(" --seed {} --draft llama --threads 1", first["seed"]));
    assert_eq!(drafted["tokens"], first["tokens"]);
}

#[test]
fn best_of_prints_the_winner_and_its_seed_repeats_it() {
    let (sandbox, run) = (Sandbox::new(), format!("{RUN} --temp 2"));
    let best = sandbox.json(&format!("{run} --seed 5 --best-of 3"));
    let (candidates, index) = (&best["candidates"], best["winner"].as_u64().unwrap());
    assert_eq!((len(candidates), &candidates[0]["seed"], &best["seed"]), (3, &json!(5), &json!(5)));
    let winner = &candidates[index as usize];
    assert_eq!((&winner["token_count"], &winner["finish_reason"]), (&json!(24), &json!("length")));
    assert!(winner["mean_log_probability"].as_f64().unwrap() < 0.0);
    let plain = sandbox.json(&format!("{run} --seed {}", winner["seed"]));
    assert_eq!([&best["text"], &winner["text"]], [&plain["text"]; 2]);
    assert_eq!((&best["tokens"], len(&plain["candidates"])), (&plain["tokens"], 0));

    let printed = sandbox.run(&format!("{run} --seed 5 --best-of 3")).succeeded();
    assert_eq!(printed.stdout, format!("{}\n", plain["text"].as_str().unwrap()));
    assert!(printed.stderr.contains(&format!("candidate {index} won")), "{printed:?}");
    let greedy = sandbox.run(&format!("{RUN} --temp 0 --best-of 3")).succeeded();
    assert!(greedy.stderr.contains("only one is computed"), "{greedy:?}");
}

#[test]
fn a_stop_string_cuts_the_text_just_before_it() {
    let sandbox = Sandbox::new();
    let greedy = format!("{RUN} --temp 0");
    let whole = sandbox.json(&greedy)["text"].as_str().unwrap().to_owned();
    let is_plain = |stop: &&str| stop.bytes().all(|byte| byte.is_ascii_graphic());
    let stop = (8..whole.len()).find_map(|at| whole.get(at..at + 2).filter(is_plain)).unwrap();

    let run = sandbox.json(&format!("{greedy} --stop never-said --stop {stop}"));
    assert_eq!(run["text"], whole.split(stop).next().unwrap());
    assert_eq!(run["finish_reason"], "stop");
}

#[test]
fn text_that_was_held_back_as_a_possible_stop_is_delivered_at_the_end() {
    let (sandbox, greedy) = (Sandbox::new(), format!("{RUN} --temp 0"));
    let whole = sandbox.run(&greedy).succeeded().stdout;
    let stop = format!("--stop={}never", whole.chars().nth_back(1).unwrap());
    assert_eq!(sandbox.command(&greedy).arg(stop).output().unwrap().stdout, whole.as_bytes());
}

#[test]
fn any_end_token_of_the_generation_config_ends_a_reply() {
    let (sandbox, greedy) = (Sandbox::new(), "run llama -p Hello -n 8 --temp 0");
    let first = sandbox.json(greedy)["tokens"][0].take();
    sandbox.write("llama/generation_config.json", json!({"eos_token_id": [0, first]}).to_string());
    let run = sandbox.json(greedy);
    assert_eq!((&run["tokens"], &run["text"]), (&json!([first]), &json!("")));
    assert_eq!(run["finish_reason"], "stop");
}

#[test]
fn a_token_that_the_generation_config_suppresses_is_never_generated() {
    let (sandbox, greedy) = (Sandbox::new(), "run llama -p Hello -n 8 --temp 0 --ignore-eos");
    let usual = sandbox.json(greedy)["tokens"].take();
    sandbox.write("llama/generation_config.json", json!({"suppress_tokens": usual}).to_string());
    let tokens = sandbox.json(greedy)["tokens"].take();
    assert_eq!(len(&tokens), 8);
    let is_usual = |token| usual.as_array().unwrap().contains(token);
    assert!(!tokens.as_array().unwrap().iter().any(is_usual), "{usual} and {tokens}");
}

#[test]
fn a_files_line_ends_change_a_raw_prompt_and_no_other() {
    let sandbox = Sandbox::new();
    let prompt = |text, flag| {
        sandbox.pipe(text, &format!("run llama -n 1 --json{flag}")).json()["prompt_tokens"].take()
    };
    assert_eq!(prompt("a\r\nb\rc", ""), prompt("a\nb\nc", ""));
    assert_ne!(prompt("a\r\nb", " --raw"), prompt("a\nb", " --raw"));
    let kept = sandbox.pipe("a\r\nb", "tokenize llama --prompt-file -").succeeded();
    assert!(kept.stderr.contains("carriage returns"), "{kept:?}");
}

#[test]
fn a_reply_ends_with_the_context() {
    let run = Sandbox::new().json("run granite.gguf -p Hello --raw --ctx 20 --ignore-eos");
    assert_eq!(len(&run["prompt_tokens"]) + len(&run["tokens"]), 20);
    assert_eq!(run["finish_reason"], "length");
}

#[test]
fn a_prompt_is_the_same_however_it_arrives() {
    let (sandbox, prompt) = (Sandbox::new(), "-café🙂");
    let run = |input: &str, source: &str| {
        sandbox.pipe(input, &format!("run llama -n 1 --json{source}")).json()["prompt_tokens"]
            .take()
    };
    let expected = run("", &format!(" -p {prompt}"));
    assert_eq!(run(prompt, ""), expected);

    let marked = format!("\u{feff}{prompt}");
    let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in
        [prompt.into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        sandbox.write("prompt.txt", bytes);
        assert_eq!(run("", " --prompt-file prompt.txt"), expected);
    }
}

#[test]
fn only_a_raw_prompt_can_hold_a_control_token() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json("run llama -n 1 -p <|endoftext|> --raw")["prompt_tokens"], json!([0]));
    let turn = sandbox.json("run llama -n 1 -p <|endoftext|>");
    assert!(!turn["prompt_tokens"].as_array().unwrap().contains(&json!(0)));
}

#[test]
fn a_model_without_a_template_runs_raw_and_says_so() {
    let sandbox = Sandbox::new();
    sandbox.edit("llama/tokenizer_config.json", "chat_template", "unused");
    let outcome = sandbox.run("run llama -n 1 -p <|im_start|> --json");
    assert!(outcome.stderr.contains("no chat template"), "{outcome:?}");
    assert_eq!(outcome.json()["prompt_tokens"], json!([1]));
}

#[test]
fn a_closed_standard_output_ends_the_run_quietly() {
    let sandbox = Sandbox::new();
    sandbox.run(RUN).succeeded();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = sandbox.command(RUN).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn a_trace_is_a_list_of_chrome_events() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{RUN} --trace trace.json --trace-memory 1MiB")).succeeded();
    let trace: Value =
        serde_json::from_slice(&fs::read(sandbox.path("trace.json")).unwrap()).unwrap();
    assert!(trace["traceEvents"].as_array().unwrap().iter().any(|event| event["ph"] == "X"));
}

#[test]
fn the_least_budget_is_exactly_what_inspect_says() {
    let sandbox = Sandbox::new();
    let least = || sandbox.json("inspect granite.gguf")["least_memory_bytes"].as_u64().unwrap();
    let before = least();
    let spelled = format!("{}MiB", before >> 20);
    sandbox.run(&format!("{RUN} --memory {}B", before - 1)).assert_refused(1, &[&spelled]);
    assert!(!sandbox.has_cache());

    let run = sandbox.json(&format!("{RUN} --memory {spelled}"));
    crate::support::assert_peak_within(&run, before);
    assert_eq!(least(), before);
}

#[test]
fn thinking_goes_to_standard_error_and_can_be_switched_off() {
    let (sandbox, run) = (Sandbox::new(), "run llama -p Hello -n 8 --ignore-eos --seed 1");
    sandbox.write("llama/chat_template.jinja", "{{ messages[0].content }}{# </think> #}<think>");
    let (json, printed) = (sandbox.json(run), sandbox.run(run).succeeded());
    let thinking = json["thinking"].as_str().unwrap();
    assert!(!thinking.is_empty() && printed.stderr.contains(thinking), "{printed:?}");
    assert_eq!((&json["text"], &*printed.stdout), (&json!(""), "\n"));

    let direct = sandbox.json(&format!("{run} --no-think"));
    assert!(direct["thinking"] == "" && direct["text"] != "", "{direct}");
}

#[test]
fn what_is_piped_in_follows_the_prompt() {
    let sandbox = Sandbox::new();
    sandbox.write("ask.txt", "Summarise:");
    let prompt = |input: &str, options: &str| {
        sandbox.pipe(input, &format!("run llama -n 1 --json{options}")).json()["prompt_tokens"]
            .take()
    };
    let joined = prompt("Summarise:\n\nSome notes\n", "");
    assert_eq!(prompt("Some notes\r\n", " -p Summarise:"), joined);
    assert_eq!(prompt("Some notes\n", " --prompt-file ask.txt"), joined);
    assert_eq!(prompt("", " -p Summarise:"), prompt("Summarise:", " --prompt-file -"));
    assert_eq!(prompt("b", " --raw -p a"), prompt("ab", " --raw"));
}

#[cfg(unix)]
#[test]
fn a_prompt_file_that_is_a_pipe_is_read_once_and_whole() {
    let sandbox = Sandbox::new();
    let run = "run llama -n 1 --json";
    let prompt = |input: &str, options: &str| {
        sandbox.pipe(input, &format!("{run}{options}")).json()["prompt_tokens"].take()
    };
    let expected = prompt("Some notes", "");
    assert_eq!(prompt("Some notes", " --prompt-file /dev/stdin"), expected);

    let fifo = sandbox.path("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    // Only the first reader gets the text. A second finds the pipe empty, and does not hang.
    std::thread::spawn(move || {
        let _ = std::fs::write(&fifo, "Some notes");
        loop {
            std::thread::sleep(std::time::Duration::from_millis(200));
            let Ok(_) = std::fs::OpenOptions::new().write(true).open(&fifo) else { break };
        }
    });
    assert_eq!(prompt("", " --prompt-file fifo"), expected);
}

#[test]
fn a_wait_for_standard_input_is_explained() {
    let sandbox = Sandbox::new();
    let mut child = sandbox.command("run llama -n 1 -p Hi").spawn().unwrap();
    let mut said = String::new();
    let mut stderr = std::io::BufReader::new(child.stderr.as_mut().unwrap());
    std::io::BufRead::read_line(&mut stderr, &mut said).unwrap();
    assert!(said.contains("waiting for standard input") && said.contains("</dev/null"), "{said}");
    crate::support::Outcome::of(child).succeeded();
}

#[test]
fn structured_output_that_is_cut_short_says_so() {
    let sandbox = Sandbox::new();
    sandbox.write("form.json", r#"{"const": "a few words"}"#);
    for (options, is_cut) in [("-n 3", true), ("-n 3 --json", true), ("-n 60", false)] {
        let run = sandbox.run(&format!("run llama -p Hi --json-schema form.json {options}"));
        assert_eq!(run.succeeded().stderr.contains("cut short"), is_cut, "{options}");
    }
}
