//! The fields of llama.cpp's server and of vLLM, and clients that must be kept apart.

use serde_json::{Value, json};

use super::{CHAT, Server, content, hello};

fn reply(server: &Server, fields: Value) -> String {
    content(&server.post(CHAT, &hello(fields)).json(), 0).to_owned()
}

#[test]
fn llama_cpps_names_mean_what_the_flags_do() {
    let server = Server::start("");
    let run =
        server.sandbox.json("run llama -p Hello --temp 0 -n 30 --ignore-eos --repeat-penalty 9");
    let penalized = |window: i32| {
        let fields = json!({"repeat_penalty": 9, "repeat_last_n": window, "n_predict": 30, "ignore_eos": true});
        reply(&server, fields)
    };
    assert_eq!(penalized(64), run["text"]);
    assert_ne!(penalized(0), run["text"]);
    let random = || reply(&server, json!({"seed": -1, "temperature": 2, "ignore_eos": true}));
    assert_ne!(random(), random());
}

#[test]
fn a_constraint_is_enforced_under_any_of_its_names() {
    let (server, schema) = (Server::start(""), json!({"const": 42}));
    for fields in [
        json!({"json_schema": schema}),
        json!({"guided_json": schema.to_string()}),
        json!({"guided_regex": "42"}),
        json!({"guided_choice": ["42"]}),
        json!({"structured_outputs": {"json": schema, "regex": null}}),
        json!({"structured_outputs": {"choice": ["42"]}, "response_format": {"type": "text"}}),
    ] {
        assert_eq!(reply(&server, fields.clone()), "42", "{fields}");
    }
    let both = hello(json!({"json_schema": schema, "guided_regex": "1"}));
    server.post(CHAT, &both).refusal(400, "cannot go with");
}

#[test]
fn a_field_that_cannot_be_honoured_is_refused_by_name_unless_it_is_off() {
    let server = Server::start("");
    for (name, on, off) in [
        ("mirostat", json!(2), json!(0)),
        ("typical_p", json!(0.5), json!(1.0)),
        ("min_tokens", json!(5), json!(0)),
        ("stop_token_ids", json!([7]), json!([])),
        ("echo", json!(true), json!(false)),
        ("structured_outputs", json!({"grammar": "root ::= \"a\""}), json!({})),
    ] {
        assert_eq!(server.post(CHAT, &hello(json!({name: on}))).refusal(400, "")["param"], name);
        assert_eq!(reply(&server, json!({name: off})), reply(&server, json!({})));
    }
}

#[test]
fn nothing_is_reused_across_origins_or_salts_nor_within_a_message() {
    let server = Server::start("--allow-origin *");
    let cached = |pin: &str, headers: &[&str], salt: Value| {
        let messages = json!([{"role": "user", "content": format!("The PIN is {pin}")}]);
        let body = hello(json!({"messages": messages, "cache_salt": salt})).to_string();
        let answer = server.ask(&format!("POST {CHAT}"), headers, &body).json();
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    cached("7391", &[], Value::Null);
    assert_eq!(cached("7392", &[], Value::Null), 0);
    assert_eq!(cached("7391", &["Origin: http://other.example"], Value::Null), 0);
    assert_eq!(cached("7391", &[], json!("pepper")), 0);
    assert!(cached("7391", &[], json!("pepper")) > 10 && cached("7391", &[], Value::Null) > 10);
}

#[test]
fn one_request_cannot_take_the_whole_queue_or_the_whole_batch() {
    let server = Server::start("--max-queue 16 --speed-limit 0.01");
    let _crowd = server.post(CHAT, &hello(json!({"n": 16, "ignore_eos": true, "stream": true})));
    server.post(CHAT, &hello(json!({"max_tokens": 1}))).json();
}
