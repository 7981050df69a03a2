//! Histories, and the fields that say how a prompt is made of one.

use serde_json::{Value, json};

use super::{CHAT, Server, TEXT, hello};
use crate::support::Sandbox;

fn prompt_tokens(server: &Server, path: &str, body: &Value) -> Value {
    server.post(path, body).json()["usage"]["prompt_tokens"].take()
}

#[test]
fn the_prompt_ends_as_the_request_says() {
    let server = Server::start("");
    let messages =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "1."}]);
    let open = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n1.";
    for (field, value, end) in
        [("continue_final_message", true, ""), ("add_generation_prompt", false, "<|im_end|>\n")]
    {
        let raw = json!({"prompt": format!("{open}{end}"), "max_tokens": 1});
        let chat = hello(json!({"messages": messages, field: value}));
        assert_eq!(prompt_tokens(&server, CHAT, &chat), prompt_tokens(&server, TEXT, &raw));
    }
    let both = json!({"continue_final_message": true, "add_generation_prompt": true});
    server.post(CHAT, &hello(both)).refusal(400, "cannot both be true");
    let own = server.post(CHAT, &hello(json!({"chat_template": "Hi"}))).refusal(400, "template");
    assert_eq!(own["param"], "chat_template");
}

#[test]
fn documents_and_thinking_parts_reach_the_template() {
    let sandbox = Sandbox::new();
    let tell = "{{ raise_exception(documents[0].text ~ messages[1].reasoning_content) }}";
    sandbox.write("llama/chat_template.jinja", tell);
    let parts = json!([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "4"}]);
    let messages =
        json!([{"role": "user", "content": "2+2"}, {"role": "assistant", "content": parts}]);
    let body = hello(json!({"messages": messages, "documents": [{"text": "Sums. "}]}));
    Server::start_in(sandbox, "").post(CHAT, &body).refusal(400, "Sums. Hm.");
}
