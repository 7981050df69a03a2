//! `/v1/messages`. What one should say is what the same chat completion says.

use serde_json::json;

use super::*;

const PATH: &str = "/v1/messages";

#[track_caller]
fn assert_refused(answer: Answer, status: u16, kind: &str, words: &str) {
    let body = answer.json_with(status);
    assert_eq!([&body["type"], &body["error"]["type"]], ["error", kind]);
    assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
}

#[test]
fn a_message_says_what_a_chat_completion_does_streamed_or_not() {
    let server = Server::start("");
    let whole = server.post(PATH, &hello(json!({}))).json();
    let chat = server.post(CHAT, &hello(json!({}))).json();
    assert_eq!(whole["content"], json!([{ "type": "text", "text": content(&chat, 0) }]));
    let count = server.post("/v1/messages/count_tokens", &hello(json!({}))).json();
    assert_eq!(
        [&whole["usage"]["input_tokens"], &count["input_tokens"]],
        [&chat["usage"]["prompt_tokens"]; 2]
    );
    assert_eq!(whole["stop_reason"], "max_tokens");

    let events = server.post(PATH, &hello(json!({ "stream": true }))).named_events();
    let blocks = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(
        types(&events),
        [&["message_start"][..], &blocks, &["message_delta", "message_stop"]].concat()
    );
    let text: String = events.iter().filter_map(|it| it["delta"]["text"].as_str()).collect();
    assert_eq!(
        (&*text, &events[events.len() - 2]["usage"]["input_tokens"]),
        (content(&chat, 0), &json!(1))
    );

    let stop = text.chars().rfind(char::is_ascii_graphic).unwrap().to_string();
    let stopped = server.post(PATH, &hello(json!({ "stop_sequences": ["never", stop] }))).json();
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", &stop]);
}

#[test]
fn a_call_is_a_block_and_hosted_tools_are_passed_over() {
    let tools = json!([{ "type": "web_search_20250305", "name": "web_search" }, { "name": "open", "input_schema": north_door() }]);
    let body = hello(
        json!({ "tools": tools, "tool_choice": { "type": "tool", "name": "open" }, "max_tokens": 200 }),
    );
    let message = Server::start("").post(PATH, &body).json();
    assert_eq!([&message["stop_reason"], &message["content"][0]["type"]], ["tool_use"; 2]);
    assert_eq!(message["content"][0]["input"], json!({ "door": "north" }));
}

#[test]
fn blocks_reach_the_template_as_messages() {
    let text = |text| json!({ "type": "text", "text": text });
    let thought = json!({ "type": "thinking", "thinking": "Hm.", "signature": "x" });
    let call = json!({ "type": "tool_use", "id": "a", "name": "open", "input": { "door": 1 } });
    let result = json!({ "type": "tool_result", "tool_use_id": "a", "content": [text("Shut.")], "is_error": true });
    let body = hello(json!({
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Tell")],
        "messages": [
            { "role": "user", "content": "Go" },
            { "role": "assistant", "content": [thought, text("Wait."), call] },
            { "role": "user", "content": [result, text("So?")] },
        ],
    }));
    let expected = &format!(
        "<user||Tell\n\nGo>{CALLING_TURN}<user||The tool `open` returned:\n\nError: Shut.\n\nSo?>"
    );
    assert_refused(telling_server().post(PATH, &body), 400, "invalid_request_error", expected);
}

#[test]
fn every_refusal_has_anthropics_shape() {
    let server = Server::start("--api-key secret --ctx 64 --max-body 4KiB");
    let post = |key: &str, fields| {
        server.ask("POST /v1/messages", &[&format!("x-api-key: {key}")], &hello(fields).to_string())
    };
    assert_eq!(post("secret", json!({})).status, 200);
    assert_refused(post("guess", json!({})), 401, "authentication_error", "key");
    assert_refused(
        post("secret", json!({ "system": "#".repeat(99) })),
        400,
        "invalid_request_error",
        "prompt is too long",
    );
    assert_refused(
        post("secret", json!({ "system": "#".repeat(5000) })),
        413,
        "request_too_large",
        "--max-body",
    );
    let image = json!({ "messages": [{ "role": "user", "content": [{ "type": "image" }] }] });
    assert_refused(post("secret", image), 400, "invalid_request_error", "`image`");
    assert_refused(
        server.ask("POST /v1/messages", &["Origin: http://other.test"], ""),
        403,
        "permission_error",
        "origin",
    );
    assert_refused(
        server.ask("GET /v1/v1/messages", &["anthropic-version: 2023-06-01"], ""),
        404,
        "not_found_error",
        "base URL",
    );
}
