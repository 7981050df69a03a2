use serde_json::{Value, json};

use crate::support::Sandbox;

#[test]
fn run_and_chat_follow_a_schema_or_a_grammar_as_windows_saves_it() {
    let sandbox = Sandbox::new();
    sandbox
        .write("dice.json", "\u{feff}{\"type\": \"integer\",\r\n\"minimum\": 1, \"maximum\": 6}");
    sandbox.write("coin.lark", "\u{feff}# A toss\r\nstart: \"heads\"\r\n  | \"tails\"\r\n");

    let reply = sandbox.json("run llama -p Roll --json-schema dice.json --presence-penalty -1");
    assert!((1..=6).contains(&reply["text"].as_str().unwrap().trim().parse().unwrap()), "{reply}");
    assert_eq!(reply["finish_reason"], "stop");
    let chat = sandbox.pipe("Toss\nAgain\n", "chat llama --grammar coin.lark").succeeded();
    let tosses = chat.stdout.split_whitespace().filter(|&word| word != ">");
    assert_eq!(
        tosses.map(|toss| ["heads", "tails"].contains(&toss)).collect::<Vec<_>>(),
        [true; 2]
    );
}

#[test]
fn a_bad_file_is_refused_before_the_model_is_converted() {
    let sandbox = Sandbox::new();
    let cases = [
        ("--json-schema", "{\"type\": \"array\", \"minItems\": -1}", "minItems"),
        ("--json-schema", "{\"name\": \"a\", \"schema\": {}}", "wraps a schema"),
        ("--json-schema", "start: \"a\"", "not JSON"),
        ("--grammar", "start: missing", "missing"),
        ("--grammar", &" ".repeat(2 << 20), "too long"),
    ];
    for (flag, contents, cause) in cases {
        sandbox.write("form", contents);
        sandbox.run(&format!("run llama -p Hi {flag} form")).assert_refused(1, &["form", cause]);
    }
    let outcome = sandbox.run("run llama -p Hi --frequency-penalty 3");
    outcome.assert_refused(2, &["frequency_penalty is 3"]);
    assert!(!sandbox.has_cache());
}

#[test]
fn a_reply_that_breaks_what_no_grammar_can_enforce_fails_with_the_cause() {
    let sandbox = Sandbox::new();
    let twins = r#"{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": true}"#;
    sandbox.write("twins.json", twins);
    for options in ["--json", "--json --best-of 3"] {
        let outcome = sandbox.run(&format!("run llama -p Hi --json-schema twins.json {options}"));
        outcome.assert_refused(1, &["does not fit its schema", "uniqueItems"]);
    }
}

#[test]
fn the_stated_least_budget_holds_sixteen_candidates_with_a_costly_schema() {
    let sandbox = Sandbox::new();
    let field = |number| format!("field_{number}");
    let either = |rule| json!({"anyOf": [{"required": [field(2 * rule)]}, {"required": [field(2 * rule + 1)]}]});
    let form = json!({
        "type": "object",
        "properties": (0..40).map(|it| (field(it), json!({"type": "string"}))).collect::<Value>(),
        "additionalProperties": false,
        "allOf": (0..8).map(either).collect::<Value>(),
    });
    sandbox.write("form.json", form.to_string());
    let call = "run llama -p Hi --json-schema form.json --best-of 16 -n 24 --seed 1 --memory";
    let refused = sandbox.run(&format!("{call} 1MiB"));
    let (_, least) = refused.stderr.split_once("at least ").expect(&refused.stderr);
    let least: u64 = least.split("MiB").next().unwrap().trim().parse().unwrap();
    let reply = sandbox.json(&format!("{call} {least}MiB"));
    assert_eq!(reply["finish_reason"], "length");
    crate::support::assert_peak_within(&reply, least << 20);
}
