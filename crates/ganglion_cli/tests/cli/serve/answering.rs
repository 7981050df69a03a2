//! What is asked, and what comes back.

use serde_json::{Value, json};

use super::{CHAT, Server, TEXT, content, hello};
use crate::support::{Sandbox, len};

#[test]
fn a_chat_is_answered_as_run_answers_it_however_it_is_spelt() {
    let server = Server::start("");
    let run = server.sandbox.json("run llama -p Hello --system Hush --temp 0 -n 12");
    let parts = |text| json!([{ "type": "text", "text": text }]);
    let chat = |role, system: Value, user: Value| json!([{ "role": role, "content": system }, { "role": "user", "content": user }]);
    let plain = chat("system", json!("Hush"), json!("Hello"));
    for fields in [
        json!({ "messages": plain }),
        json!({ "messages": chat("developer", parts("Hush"), parts("Hello")) }),
        json!({ "messages": plain, "max_tokens": 3, "max_completion_tokens": 12.0 }),
        json!({ "messages": plain, "stop": null, "tools": [], "n": null, "moon": { "is": [1] } }),
    ] {
        let answer = server.post(CHAT, &hello(fields)).json();
        assert_eq!(
            (&answer["object"], &answer["model"]),
            (&json!("chat.completion"), &json!("llama"))
        );
        let message = json!({ "role": "assistant", "content": run["text"], "refusal": null });
        let choice = json!({
            "index": 0, "message": message, "logprobs": null, "finish_reason": run["finish_reason"],
        });
        assert_eq!(answer["choices"], json!([choice]));
        assert_eq!(answer["usage"]["prompt_tokens"], len(&run["prompt_tokens"]));
        assert_eq!(answer["usage"]["completion_tokens"], len(&run["tokens"]));
    }

    let after = |content: Value| {
        let said = json!({ "role": "assistant", "content": content, "tool_calls": null });
        let messages = json!([plain[1], said, plain[1]]);
        server.post(CHAT, &hello(json!({ "messages": messages }))).json()["choices"].take()
    };
    assert_eq!(after(Value::Null), after(json!("")));
}

#[test]
fn sampling_fields_mean_what_the_flags_of_run_mean() {
    let server = Server::start("");
    let ask = |fields| content(&server.post(CHAT, &hello(fields)).json(), 0).to_owned();
    let run =
        |flags: &str| server.sandbox.json(&format!("run llama -p Hello {flags}"))["text"].take();
    let seeded = json!({ "temperature": 1.5, "top_p": 0.9, "top_k": -1, "seed": 7 });
    assert_eq!(ask(seeded), run("-n 12 --temp 1.5 --top-p 0.9 --top-k 0 --seed 7"));

    let plain = ask(json!({ "max_tokens": 40 }));
    for (field, flag) in [("presence_penalty", "presence"), ("frequency_penalty", "frequency")] {
        let penalised = ask(json!({ "max_tokens": 40, field: -2 }));
        assert_eq!(penalised, run(&format!("-n 40 --temp 0 --{flag}-penalty=-2")));
        assert_ne!(penalised, plain);
    }

    let (at, stop) = plain.char_indices().skip(3).find(|(_, it)| it.is_ascii()).unwrap();
    let before = &plain[..plain.find(stop).unwrap_or(at)];
    assert_eq!(ask(json!({ "stop": stop })), before);
    assert_eq!(ask(json!({ "stop": ["never said", stop, ""] })), before);

    let token = server.sandbox.json("tokenize llama -p x")["tokens"].take();
    let token = token.as_array().unwrap().last().unwrap().to_string();
    assert_eq!(ask(json!({ "logit_bias": { token: 100 }, "max_tokens": 3 })), "xxx");
}

#[test]
fn the_template_is_given_its_variables_and_the_effort() {
    let sandbox = Sandbox::new();
    let tell = "{{ raise_exception(mood ~ ' ' ~ reasoning_effort) if mood is defined else '' }}";
    sandbox.edit("llama/tokenizer_config.json", "{% for", &format!("{tell}{{% for"));
    let fields = json!({ "chat_template_kwargs": { "mood": "calm" }, "reasoning_effort": "low" });
    Server::start_in(sandbox, "").post(CHAT, &hello(fields)).refusal(400, "calm low");
}

#[test]
fn a_stream_adds_up_to_the_whole_answer() {
    let server = Server::start("");
    let mut body = hello(json!({
        "n": 3, "temperature": 1, "seed": 5, "logprobs": true, "top_logprobs": 2,
    }));
    let whole = server.post(CHAT, &body).json();
    assert_ne!(content(&whole, 0), content(&whole, 1));
    (body["stream"], body["stream_options"]) = (json!(true), json!({ "include_usage": true }));
    let mut events = server.post(CHAT, &body).events();

    let last = events.pop().unwrap();
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
    for event in &events {
        assert_eq!((&event["id"], event.get("usage")), (&last["id"], Some(&Value::Null)));
        assert_eq!(event["object"], "chat.completion.chunk");
    }
    for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
        let parts = events.iter().map(|event| &event["choices"][0]);
        let parts: Vec<_> = parts.filter(|part| part["index"] == index).collect();
        let (end, rest) = parts.split_last().unwrap();
        assert_eq!(parts[0]["delta"]["role"], "assistant");
        assert_eq!((&end["delta"], &end["finish_reason"]), (&json!({}), &choice["finish_reason"]));
        assert!(rest.iter().all(|part| part["finish_reason"].is_null()));
        let text: String = rest.iter().filter_map(|it| it["delta"]["content"].as_str()).collect();
        assert_eq!(text, content(&whole, index));

        let scores = rest.iter().filter_map(|it| it["logprobs"]["content"].as_array()).flatten();
        assert!(scores.clone().eq(choice["logprobs"]["content"].as_array().unwrap()));
        assert!(scores.clone().all(|score| len(&score["top_logprobs"]) == 2));
        let bytes = scores.flat_map(|score| score["bytes"].as_array().unwrap());
        let bytes: Vec<_> = bytes.map(|byte| byte.as_u64().unwrap() as u8).collect();
        assert_eq!(String::from_utf8_lossy(&bytes), text);
    }
}

#[test]
fn a_text_is_continued_from_any_form_of_prompt() {
    let server = Server::start("");
    let runs = ["Hello", "Bye"]
        .map(|it| server.sandbox.json(&format!("run llama --raw -p {it} --temp 0 -n 16")));
    let texts = |mut body: Value| {
        body["temperature"] = json!(0);
        let answer = server.post(TEXT, &body).json();
        answer["choices"].as_array().unwrap().iter().map(|it| it["text"].clone()).collect::<Value>()
    };
    let [(a, a_ids), (b, b_ids)] = runs.each_ref().map(|run| (&run["text"], &run["prompt_tokens"]));
    assert_eq!(texts(json!({ "prompt": "Hello" })), json!([a]));
    assert_eq!(texts(json!({ "prompt": a_ids })), json!([a]));
    assert_eq!(texts(json!({ "prompt": [a_ids, b_ids] })), json!([a, b]));
    assert_eq!(texts(json!({ "prompt": ["Hello", "Bye"], "n": 2 })), json!([a, a, b, b]));
    let echoed = format!("Bye{}", b.as_str().unwrap());
    assert_eq!(texts(json!({ "prompt": "Bye", "echo": true })), json!([echoed]));

    let streamed = json!({ "prompt": "Bye", "echo": true, "temperature": 0, "stream": true });
    let events = server.post(TEXT, &streamed).events();
    let text: String = events.iter().filter_map(|it| it["choices"][0]["text"].as_str()).collect();
    assert_eq!(text, echoed);

    let best = server.sandbox.json("run llama --raw -p Bye -n 16 --seed 3 --best-of 4");
    let answer = server.post(TEXT, &json!({ "prompt": "Bye", "seed": 3, "best_of": 4 })).json();
    assert_eq!(answer["choices"][0]["text"], best["text"]);
    for name in ["n", "n_cmpl"] {
        let both = json!({ "prompt": "Bye", "best_of": 4, name: 2 });
        server.post(TEXT, &both).refusal(400, "cannot go with");
    }

    // Greedy, so each token is the likeliest.
    let answer =
        server.post(TEXT, &json!({ "prompt": "Bye", "temperature": 0, "logprobs": 1 })).json();
    let scores = &answer["choices"][0]["logprobs"];
    assert_eq!((len(&scores["tokens"]), len(&scores["text_offset"])), (16, 16));
    for (index, token) in scores["tokens"].as_array().unwrap().iter().enumerate() {
        let only = json!({ token.as_str().unwrap(): scores["token_logprobs"][index] });
        assert_eq!(scores["top_logprobs"][index], only);
    }
}

#[test]
fn a_schema_is_followed_even_when_only_the_likeliest_token_is_kept() {
    let server = Server::start("");
    let schema = json!({
        "type": "object",
        "properties": { "door": { "enum": ["open", "shut"] } },
        "required": ["door"],
        "additionalProperties": false,
    });
    let format =
        json!({ "type": "json_schema", "json_schema": { "name": "it", "schema": schema } });
    let answer = server.post(CHAT, &hello(json!({
        "response_format": format, "temperature": 1, "top_k": 1, "top_p": 0.01, "max_tokens": 200,
    })));
    let reply: Value = serde_json::from_str(content(&answer.json(), 0)).unwrap();
    assert!([json!({ "door": "open" }), json!({ "door": "shut" })].contains(&reply), "{reply}");
}

#[test]
fn constrained_replies_have_room_beside_a_full_context_in_the_least_budget() {
    let sandbox = Sandbox::new();
    let refusal = sandbox.run("serve llama --port 0 --threads 1 --memory 1MiB").stderr;
    let least = refusal.trim_end().rsplit(' ').next().unwrap();
    let server = Server::start_in(sandbox, &format!("--memory {least}"));
    let context = server.ask("GET /v1/models/llama", &[], "").json()["max_model_len"].take();
    let mut prompts = vec![vec![5; 4]; 24];
    prompts[0] = vec![6; context.as_u64().unwrap() as usize - 2];
    let format = json!({ "type": "json_object" });
    let body = json!({ "prompt": prompts, "response_format": format, "max_tokens": 2, "seed": 1 });
    let answer = server.post(TEXT, &body).json();
    let texts = answer["choices"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap());
    assert_eq!(texts.filter(|text| text.starts_with('{')).count(), 24);
}

#[test]
fn a_tool_call_comes_back_parsed_and_can_be_sent_back() {
    let server = Server::start("");
    let parameters = super::north_door();
    let tool =
        json!({ "type": "function", "function": { "name": "open", "parameters": parameters } });
    let choice = json!({ "type": "function", "function": { "name": "open" } });
    let mut body = hello(json!({ "tools": [tool], "tool_choice": choice, "max_tokens": 200 }));
    let answer = server.post(CHAT, &body).json()["choices"][0].take();
    let (message, call) = (&answer["message"], &answer["message"]["tool_calls"][0]);
    assert_eq!(
        (&answer["finish_reason"], &message["content"]),
        (&json!("tool_calls"), &Value::Null)
    );
    assert_eq!(call["function"], json!({ "name": "open", "arguments": r#"{"door":"north"}"# }));

    body["stream"] = json!(true);
    let events = server.post(CHAT, &body).events();
    let part = events.iter().find_map(|it| it["choices"][0]["delta"].get("tool_calls")).unwrap();
    assert_eq!((&part[0]["index"], &part[0]["function"]), (&json!(0), &call["function"]));

    let result = json!({ "role": "tool", "tool_call_id": call["id"], "content": "It is open." });
    let messages = json!([body["messages"][0], message, result]);
    server.post(CHAT, &hello(json!({ "tools": [tool], "messages": messages }))).json();
}

#[test]
fn interleaved_conversations_each_prefill_only_their_new_tokens() {
    let server = Server::start("");
    let turn = |messages: Value| {
        let usage =
            server.post(CHAT, &hello(json!({ "messages": messages }))).json()["usage"].take();
        [&usage["prompt_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]]
            .map(|count| count.as_u64().unwrap())
    };
    let user = |text: &str| json!({ "role": "user", "content": text });
    let topics = ["tides ", "rivers "].map(|word| user(&word.repeat(20)));
    let firsts = topics.each_ref().map(|topic| turn(json!([topic]))[0]);
    for (topic, first) in topics.iter().zip(firsts) {
        let [_, cached] =
            turn(json!([topic, { "role": "assistant", "content": "So" }, user("Why")]));
        assert!(cached >= first, "{cached} of {first}");
    }
}

#[test]
fn a_request_that_cannot_be_honoured_is_refused_by_its_field() {
    let server = Server::start("");
    let image =
        json!([{ "type": "image_url", "image_url": { "url": "data:image/png;base64,AA" } }]);
    let schema = json!({ "type": "json_schema", "json_schema": { "schema": { "type": "cat" } } });
    for (fields, param, words) in [
        (
            json!({ "messages": [{ "role": "user", "content": image }] }),
            "messages[0].content",
            "no images",
        ),
        (json!({ "messages": [] }), "messages", "at least one"),
        (json!({ "messages": [{ "content": "Hi" }] }), "messages", "role"),
        (json!({ "temperature": 3 }), "temperature", "from 0 to 2"),
        (json!({ "temperature": "warm" }), "temperature", "warm"),
        (json!({ "max_tokens": 1.5 }), "max_tokens", "whole"),
        (json!({ "n": 65 }), "n", "--max-queue"),
        (json!({ "top_logprobs": 2 }), "top_logprobs", "`logprobs`"),
        (json!({ "response_format": { "type": "yaml" } }), "response_format", "yaml"),
        (json!({ "response_format": schema }), "response_format", "cat"),
        (json!({ "tools": [{ "type": "web_search" }] }), "tools[0]", "function"),
        (json!({ "grammar": "root ::= \"a\"" }), "grammar", "`response_format`"),
        (json!({ "tool_choice": "maybe" }), "tool_choice", "required"),
        (json!({ "functions": [{ "name": "open" }] }), "functions", "`tools`"),
    ] {
        assert_eq!(server.post(CHAT, &hello(fields)).refusal(400, words)["param"], param);
    }
    let long = server.post(TEXT, &json!({ "prompt": vec![5; 2000] })).refusal(400, "2000");
    assert_eq!(long["code"], "context_length_exceeded");
    server.post(TEXT, &json!({ "prompt": [99_999], "stream": true })).refusal(400, "99999");
    server.post(TEXT, &json!({ "prompt": "a", "suffix": "b" })).refusal(400, "middle");
    server.ask("POST /v1/completions", &[], "{\"prompt\": ").refusal(400, "not a JSON object");
    server.ask("GET /v1/completions", &[], "").refusal(405, "GET");
    server.ask("POST /chat/completions", &[], "").refusal(404, "ends in /v1");
    server.wait_for_queue(0);
}

#[test]
fn the_model_is_listed_without_its_folder() {
    let server = Server::start("");
    let list = server.ask("GET /v1/models", &[], "").json();
    assert_eq!((&list["object"], &list["data"][0]["id"]), (&json!("list"), &json!("llama")));
    assert_eq!(server.ask("GET /v1/models/llama", &[], "").json(), list["data"][0]);
    server.ask("GET /v1/models/owner/other", &[], "").refusal(404, "llama");
}
