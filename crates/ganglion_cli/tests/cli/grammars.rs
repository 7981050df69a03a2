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
        ("--json-schema", "{\"type\": \"array\", \"uniqueItems\": true}", "uniqueItems"),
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
