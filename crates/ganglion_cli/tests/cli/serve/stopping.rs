//! A server that is told to stop, or can no longer answer.

use std::{fs, process::Command};

use ganglion_model::Pack;
use serde_json::json;

use super::*;

#[test]
fn sigterm_ends_each_answer_with_its_own_apis_error() {
    let mut server = Server::start("--speed-limit 0.001");
    let body = hello(json!({ "stream": true, "input": "Hello" }));
    let [chat, response, message] =
        [CHAT, "/v1/responses", "/v1/messages"].map(|path| server.post(path, &body));
    let whole = server.begin(&format!("POST {CHAT}"), &[], &hello(json!({})).to_string());
    server.wait_for_queue(4);
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill {}", server.child.id())])
            .status()
            .unwrap()
            .success()
    );

    Answer::read(whole).refusal(503, "shutting down");
    let chat = chat.text();
    assert!(
        chat.trim_end()
            .lines()
            .last()
            .unwrap()
            .starts_with(r#"data: {"error":{"message":"the server is shutting"#),
        "{chat}"
    );
    assert!(types(&response.named_events()).ends_with(&["error", "response.failed"]));
    assert_eq!(message.named_events().pop().unwrap()["error"]["type"], "api_error");
    assert_eq!(server.child.wait().unwrap().code(), Some(0));
}

#[test]
fn a_server_whose_models_file_has_failed_is_unhealthy() {
    let sandbox = Sandbox::new();
    sandbox.run("pack granite.gguf -o model.pack").succeeded();
    let pack = Pack::open(sandbox.path("model.pack")).unwrap();
    let mut bytes = fs::read(sandbox.path("model.pack")).unwrap();
    // Experts are not read until they are needed.
    for cluster in &pack.manifest().layout.layers[0].clusters {
        bytes[cluster.extent.offset as usize] ^= 1;
    }
    fs::remove_dir_all(sandbox.path("llama")).unwrap();
    sandbox.write("llama", bytes);
    let server = Server::start_in(sandbox, "");
    server.post(CHAT, &json!({})).refusal(400, "messages");
    server.ask("GET /health", &[], "").json();

    server.post(CHAT, &hello(json!({}))).refusal(500, "damaged");
    server.ask("GET /health", &[], "").refusal(503, "damaged");
}
