//! `/v1/embeddings`. What they should be is what the library says.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bevy_ganglion::Engine;
use serde_json::json;

use super::*;

const PATH: &str = "/v1/embeddings";

#[test]
fn embeddings_are_the_librarys_in_either_encoding_and_any_size() {
    let server = Server::start("");
    let texts: Vec<_> = (0..40).map(|index| format!("Text {index}")).collect();
    let builder =
        Engine::builder(server.sandbox.path("llama")).cache_folder(server.sandbox.path("cache"));
    let expected = builder.build().unwrap().embed(&texts).unwrap();
    let floats = server.post(PATH, &json!({ "input": texts })).json();
    let encoded = server.post(PATH, &json!({ "input": texts, "encoding_format": "base64" })).json();
    let values =
        |json: &Value| serde_json::from_value::<Vec<f32>>(json["embedding"].clone()).unwrap();
    for (index, expected) in expected.iter().enumerate() {
        let (float, encoded) =
            (&floats["data"][index], encoded["data"][index]["embedding"].as_str().unwrap());
        assert_eq!((&float["index"], &values(float)[..]), (&json!(index), &expected[..]));
        assert_eq!(
            BASE64_STANDARD.decode(encoded).unwrap(),
            bytemuck::cast_slice::<_, u8>(expected)
        );
    }
    let short = server.post(PATH, &json!({ "input": "Text 0", "dimensions": 2 })).json();
    let (found, length) = (values(&short["data"][0]), expected[0][0].hypot(expected[0][1]));
    assert!(
        found.len() == 2 && (0..2).all(|it| (found[it] - expected[0][it] / length).abs() < 1e-6)
    );
    let raw = server.post(TEXT, &json!({ "prompt": "Text 0", "max_tokens": 1 })).json();
    assert_eq!(short["usage"]["prompt_tokens"], raw["usage"]["prompt_tokens"]);
}

#[test]
fn what_cannot_be_embedded_is_refused_before_any_is() {
    let server = Server::start("--ctx 64");
    let late = [vec!["a".to_owned(); 30], vec!["#".repeat(99)]].concat();
    for (body, words) in [
        (json!({ "input": late }), "text 30"),
        (json!({ "input": "" }), "empty"),
        (json!({ "input": [] }), "from 1 to 2048"),
        (json!({ "input": [[1, 2]] }), "send text"),
        (json!({ "input": "a", "dimensions": 9999 }), "`dimensions`"),
        (json!({ "input": "a", "encoding_format": "hex" }), "`encoding_format`"),
    ] {
        server.post(PATH, &body).refusal(400, words);
    }
    server.wait_for_queue(0);
}
