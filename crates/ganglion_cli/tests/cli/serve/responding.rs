//! `/v1/responses`. What one should say is what the same chat completion says.

use serde_json::{Value, json};

use super::*;

const PATH: &str = "/v1/responses";

fn ask(fields: Value) -> Value {
    with(
        json!({ "model": "any", "input": "Hello", "temperature": 0, "max_output_tokens": 12 }),
        &fields,
    )
}

#[test]
fn a_response_says_what_a_chat_completion_does_streamed_or_not() {
    let server = Server::start("");
    let messages = json!([{ "role": "system", "content": "Be brief." }, { "role": "user", "content": "Hello" }]);
    let chat = server.post(CHAT, &hello(json!({ "messages": messages }))).json();
    let body = ask(json!({ "instructions": "Be brief.", "metadata": { "a": "b" } }));
    let whole = server.post(PATH, &body).json();
    assert_eq!(whole["output"][0]["content"][0]["text"], content(&chat, 0));
    assert_eq!(whole["usage"]["input_tokens"], chat["usage"]["prompt_tokens"]);
    assert_eq!(
        [&whole["status"], &whole["incomplete_details"]["reason"]],
        ["incomplete", "max_output_tokens"]
    );

    let count = server.post("/v1/responses/input_tokens", &body).json();
    assert_eq!(count["input_tokens"], chat["usage"]["prompt_tokens"]);

    let pretty = format!("{:#}", with(body, &json!({ "stream": true })));
    let events = server.ask("POST /v1/responses", &[], &pretty).named_events();
    let expected = [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "incomplete",
    ];
    assert_eq!(types(&events), expected.map(|it| format!("response.{it}")));
    assert!(events.iter().enumerate().all(|(index, it)| it["sequence_number"] == index));
    let text: String = events.iter().filter_map(|it| it["delta"].as_str()).collect();
    assert_eq!((&*text, &events[0]["response"]["metadata"]["a"]), (content(&chat, 0), &json!("b")));
}

#[test]
fn calls_and_formats_are_enforced_and_hosted_tools_passed_over() {
    let server = Server::start("");
    let tools = json!([{ "type": "web_search" }, { "type": "function", "name": "open", "parameters": north_door() }]);
    let choice = json!({ "type": "function", "name": "open" });
    let called = server
        .post(
            PATH,
            &ask(json!({ "tools": tools, "tool_choice": choice, "max_output_tokens": 200 })),
        )
        .json();
    let call = &called["output"][0];
    assert_eq!(
        [&call["type"], &call["name"], &call["arguments"]],
        ["function_call", "open", r#"{"door":"north"}"#]
    );

    let text = json!({ "format": { "type": "json_schema", "name": "it", "schema": north_door() } });
    let formed = server.post(PATH, &ask(json!({ "text": text, "max_output_tokens": 200 }))).json();
    let text = formed["output"][0]["content"][0]["text"].as_str().unwrap();
    assert_eq!(serde_json::from_str::<Value>(text).unwrap(), json!({ "door": "north" }));

    for (fields, words) in [
        (json!({ "tools": tools, "tool_choice": { "type": "web_search" } }), "`tool_choice`"),
        (json!({ "tools": [tools[0]], "tool_choice": "required" }), "tool"),
        (
            json!({ "input": [{ "role": "user", "content": [{ "type": "input_image" }] }] }),
            "input_image",
        ),
        (
            json!({ "input": [{ "type": "function_call_output" }] }),
            "`input[0]`: it needs a string in `call_id`",
        ),
        (json!({ "input": [7] }), "`input[0]`"),
        (json!({ "input": [] }), "`input`"),
        (json!({ "background": true }), "`background`"),
    ] {
        server.post(PATH, &ask(fields)).refusal(400, words);
    }
}

#[test]
fn the_items_of_one_turn_reach_the_template_as_one_message() {
    let input = json!([
        { "role": "user", "content": [{ "type": "input_text", "text": "Tell" }] },
        { "type": "reasoning", "summary": [{ "type": "summary_text", "text": "Hm." }] },
        { "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "Wait." }] },
        { "type": "web_search_call", "id": "ws_1" },
        { "type": "function_call", "call_id": "a", "name": "open", "arguments": "{\"door\":1}" },
        { "type": "function_call_output", "call_id": "a", "output": [{ "type": "input_text", "text": "Done." }, { "type": "input_image" }] },
    ]);
    let body = ask(json!({ "input": input }));
    telling_server().post(PATH, &body).refusal(
        400,
        &format!("<user||Tell>{CALLING_TURN}<user||The tool `open` returned:\n\nDone.\n[This part is not text, and cannot be shown.]>"),
    );
}

#[test]
fn a_stored_response_is_its_clients_alone_until_newer_ones_push_it_out() {
    let server = Server::start("--max-body 4KiB");
    let first = server.post(PATH, &ask(json!({ "instructions": "Not carried over." }))).json();
    let (id, item, why) =
        (&first["id"], &first["output"][0], json!({ "role": "user", "content": "Why" }));
    let answer = |fields| server.post(PATH, &ask(with(fields, &json!({ "store": false })))).json();
    let history =
        |item: &Value| json!({ "input": [{ "role": "user", "content": "Hello" }, item, why] });
    let [whole, named, referred] = [
        history(item),
        json!({ "previous_response_id": id, "input": [why] }),
        history(&json!({ "type": "item_reference", "id": item["id"] })),
    ]
    .map(answer);
    for other in [named, referred] {
        assert_eq!(other["usage"]["input_tokens"], whole["usage"]["input_tokens"]);
        assert_eq!(other["output"][0]["content"], whole["output"][0]["content"]);
    }
    let at = |method: &str, id: &Value| {
        server.ask(&format!("{method} {PATH}/{}", id.as_str().unwrap()), &[], "")
    };
    assert_eq!(at("GET", id).json(), first);
    at("GET", &whole["id"]).refusal(404, "not among");
    let foreign =
        server.post(PATH, &ask(json!({ "previous_response_id": id, "cache_salt": "other" })));
    assert_eq!(foreign.refusal(400, "not among")["code"], "previous_response_not_found");

    let later: Vec<_> =
        (0..20).map(|_| server.post(PATH, &ask(json!({}))).json()["id"].take()).collect();
    at("GET", id).refusal(404, "not among");
    assert_eq!(at("DELETE", &later[19]).json()["deleted"], true);
    at("GET", &later[19]).refusal(404, "not among");
}

#[test]
fn a_call_to_a_custom_tool_or_into_a_namespace_comes_back_as_one() {
    let server = Server::start("");
    let function = json!({ "type": "function", "name": "open", "parameters": north_door() });
    let call = |tool: Value, extra: Value| {
        let body = json!({ "tools": [tool], "tool_choice": "required", "parallel_tool_calls": false, "max_output_tokens": 200, "stream": true });
        server.post(PATH, &ask(with(body, &extra))).named_events()
    };
    let events =
        call(json!({ "type": "namespace", "name": "house", "tools": [function] }), json!({}));
    let item = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(
        [&item["type"], &item["namespace"], &item["name"]],
        ["function_call", "house", "open"]
    );

    // The text ends as soon as it can.
    let quote = server.sandbox.json("tokenize llama -p \"")["tokens"][0].to_string();
    let events =
        call(json!({ "type": "custom", "name": "shell" }), json!({ "logit_bias": { quote: 100 } }));
    let item = &events.last().unwrap()["response"]["output"][0];
    assert_eq!([&item["type"], &item["name"], &item["input"]], ["custom_tool_call", "shell", ""]);
    assert!(types(&events).contains(&"response.custom_tool_call_input.done"));
}

#[test]
fn thinking_is_an_item_of_its_own_and_a_summary_if_one_is_asked_for() {
    let sandbox = Sandbox::new();
    sandbox.write("llama/chat_template.jinja", "{{ messages[-1].content }}{# </think> #}<think>");
    let server = Server::start_in(sandbox, "");
    let chat = server.post(CHAT, &hello(json!({}))).json();
    let thought = chat["choices"][0]["message"]["reasoning_content"].as_str().unwrap();
    for (summary, list, stream) in [
        (Value::Null, "content", "reasoning_text"),
        (json!("auto"), "summary", "reasoning_summary_text"),
    ] {
        let events = server
            .post(PATH, &ask(json!({ "reasoning": { "summary": summary }, "stream": true })))
            .named_events();
        let deltas = events.iter().filter(|it| it["type"] == format!("response.{stream}.delta"));
        assert_eq!(deltas.map(|it| it["delta"].as_str().unwrap()).collect::<String>(), thought);
        assert_eq!(events.last().unwrap()["response"]["output"][0][list][0]["text"], thought);
    }
    let asked = hello(json!({ "thinking": { "type": "enabled", "budget_tokens": 1024 } }));
    assert_eq!(server.post("/v1/messages", &asked).json()["content"][0]["thinking"], thought);
}
