//! Clients that ask for too much, leave or stall.

use std::io::{BufRead, Read};

use serde_json::{Value, json};

use super::{Answer, CHAT, Server, content, hello};

/// A reply that goes on for longer than any test waits, if the server is slow.
fn endless(stream: bool) -> Value {
    hello(json!({ "max_tokens": -1, "ignore_eos": true, "stream": stream }))
}

#[test]
fn a_body_past_the_limit_is_refused_without_being_waited_for() {
    let server = Server::start("--max-body 100KiB");
    let post = format!("POST {CHAT}");
    server.ask(&post, &["Content-Length: 102401"], "").refusal(413, "--max-body");
    server.ask(&post, &[], &" ".repeat(4 << 20)).refusal(413, "--max-body");
    let chunk = format!("{:x}\r\n{}\r\n", 60 << 10, " ".repeat(60 << 10));
    let head = "Host: localhost\r\nTransfer-Encoding: chunked\r\nConnection: close";
    let chunked = server.connect(&format!("{post} HTTP/1.1\r\n{head}\r\n\r\n{chunk}{chunk}"));
    Answer::read(chunked).refusal(413, "--max-body");

    let many = hello(json!({ "chat_template_kwargs": { "zeros": vec![0; 10_000] } }));
    server.post(CHAT, &many).refusal(413, "JSON values");
    let schema = json!({ "enum": (0..1000).collect::<Vec<_>>() });
    let format = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    server.post(CHAT, &hello(json!({ "response_format": format }))).refusal(413, "schema");
    server.post(CHAT, &hello(json!({ "guided_json": schema.to_string() }))).refusal(413, "schema");
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": schema } }]);
    server.post(CHAT, &hello(json!({ "tools": tools, "guided_json": {} }))).refusal(413, "schema");
    let body = hello(json!({})).to_string();
    server.ask(&post, &[], &(" ".repeat((100 << 10) - body.len()) + &body)).json();
}

#[test]
fn a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place() {
    let server = Server::start("--max-queue 2 --speed-limit 1");
    let streamed = server.post(CHAT, &endless(true));
    let whole = server.begin(&format!("POST {CHAT}"), &[], &endless(false).to_string());
    server.wait_for_queue(2);
    let refused = server.post(CHAT, &hello(json!({})));
    assert_eq!(refused.header("retry-after"), Some("1"));
    refused.refusal(429, "--max-queue");

    drop(whole);
    server.wait_for_queue(1);
    server.post(CHAT, &hello(json!({ "n": 2 }))).refusal(429, "--max-queue");
    server.post(CHAT, &hello(json!({ "max_tokens": 1 }))).json();
    drop(streamed);
    server.wait_for_queue(0);
}

#[test]
fn a_refusal_that_comes_before_the_body_says_that_the_connection_ends() {
    let server = Server::start("--max-queue 1 --speed-limit 1");
    let _streamed = server.post(CHAT, &endless(true));
    for (path, status) in [(CHAT, 429), ("/nowhere", 404), ("/health", 405)] {
        let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n");
        let answer = Answer::read(server.connect(&head));
        assert_eq!((answer.status, answer.header("connection")), (status, Some("close")));
    }
}

#[test]
fn a_stream_with_nothing_to_say_sends_keep_alives() {
    let server = Server::start("--speed-limit 0.01");
    let lines = server.post(CHAT, &endless(true)).body.lines();
    assert!(lines.map(Result::unwrap).any(|line| line == ": keep-alive"));
}

#[test]
fn a_client_that_stops_reading_is_cancelled_and_others_go_on() {
    let server = Server::start("--timeout 1 --speed-limit 10");
    let alone = server.post(CHAT, &hello(json!({ "max_tokens": 4 }))).json();
    // Enough to fill the system's buffers soon. At this speed it would last for 100 s.
    let mut heavy = endless(true);
    (heavy["n"], heavy["logprobs"], heavy["top_logprobs"]) = (json!(16), json!(true), json!(20));
    let mut stalled = server.post(CHAT, &heavy);
    let beside = server.post(CHAT, &hello(json!({ "max_tokens": 4 }))).json();
    assert_eq!(content(&beside, 0), content(&alone, 0));
    server.wait_for_queue(0);

    let mut sent = Vec::new();
    _ = stalled.body.read_to_end(&mut sent);
    assert!(!sent.is_empty() && !sent.ends_with(b"[DONE]\n\n"));
}

#[test]
fn a_client_that_stops_sending_loses_its_place() {
    let server = Server::start("--timeout 1");
    let mut silent = server.connect("POST /v1/comp");
    server.ask(&format!("POST {CHAT}"), &["Content-Length: 100"], "{").refusal(408, "--timeout");
    server.wait_for_queue(0);
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
}

#[test]
fn sixty_tools_can_be_required_and_a_broken_call_is_never_sent() {
    let server = Server::start("");
    let tool = |name: String, properties: Value, is_strict: bool| {
        let parameters = json!({ "type": "object", "properties": properties, "required": ["p0"] });
        json!({ "type": "function", "function": { "name": name, "parameters": parameters, "strict": is_strict } })
    };
    let ask = |tools: Value, max_tokens: usize| {
        let fields = json!({ "tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "max_tokens": max_tokens });
        server.post(CHAT, &hello(fields))
    };
    let text = json!({ "type": "string", "description": "Text", "maxLength": 80 });
    let properties: Value = (0..12).map(|place| (format!("p{place}"), text.clone())).collect();
    // This model's context is too short for them, which is found only once the body is let in.
    let sixty = (0..60).map(|number| tool(format!("t{number}"), properties.clone(), false));
    assert_eq!(ask(sixty.collect(), 1).refusal(400, "context")["code"], "context_length_exceeded");

    let never = json!({ "p0": { "const": 1, "not": { "type": "integer" } } });
    let answer = ask(json!([tool("f".into(), never.clone(), false)]), 300).json();
    assert_eq!(answer["choices"][0]["finish_reason"], "tool_calls");
    ask(json!([tool("f".into(), never, true)]), 300).refusal(400, "in a call of `f`, /p0");
}

#[test]
fn half_of_a_surrogate_pair_is_read_as_the_replacement_character() {
    let server = Server::start("");
    let ask = |text: &str| {
        let body = format!(
            r#"{{"messages": [{{"role": "user", "content": "{text}"}}], "max_tokens": 8, "temperature": 0}}"#
        );
        let answer = server.ask(&format!("POST {CHAT}"), &[], &body).json();
        (content(&answer, 0).to_owned(), answer["usage"]["prompt_tokens"].clone())
    };
    assert_eq!(ask(r"pears \ud83c"), ask("pears \u{FFFD}"));
}
