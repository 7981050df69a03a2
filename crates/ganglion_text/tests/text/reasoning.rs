use ganglion_text::{Chat, Message, StreamDecoder, TextModel};
use serde_json::json;

use crate::fixtures::*;

const HARMONY: [&str; 6] =
    ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"];
const HARMONY_REPLY: &str = "<|channel|>analysis<|message|>Hm.<|end|>\
                             <|start|>assistant<|channel|>final<|message|>Blue.";

fn shown(model: &TextModel, text: &str) -> String {
    let mut decoder = StreamDecoder::new();
    let tokens = model.encode_raw(text).unwrap();
    tokens.iter().map(|&token| decoder.push(model, token).to_owned()).collect()
}

#[test]
fn a_reply_shows_the_control_tokens_that_set_its_reasoning_apart() {
    assert_eq!(shown(&with_controls(&HARMONY, ""), &format!("<s>{HARMONY_REPLY}")), HARMONY_REPLY);
    let model = with_controls(&["[THINK]", "[/THINK]", "<|end|>"], "");
    assert_eq!(shown(&model, "[THINK]Hm.[/THINK]Blue.<|end|>"), "[THINK]Hm.[/THINK]Blue.");
}

#[test]
fn in_harmony_the_end_of_a_message_is_not_the_end_of_the_reply() {
    let model =
        with_controls(&HARMONY, "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}");
    assert_eq!(model.decode(model.end_tokens()), "</s><|im_end|><|return|><|call|>");
}

#[test]
fn a_reply_in_harmony_comes_back_as_thinking_and_content() {
    let model = with_controls(&HARMONY, "{{ messages[0].thinking }}|{{ messages[0].content }}");
    let render = |message| model.encode_chat(&Chat::new([message])).unwrap().text;
    assert_eq!(render(Message::assistant(HARMONY_REPLY)), "Hm.|Blue.");
    assert_eq!(render(Message::assistant("<|channel|>analysis<|message|>Cut o")), "Cut o|");
    assert_eq!(render(Message::user(HARMONY_REPLY)), format!("|{HARMONY_REPLY}"));
}

#[test]
fn a_template_finds_brackets_in_a_reply_and_not_in_a_question() {
    let template = "{% for m in messages %}{{ m.content.split('<channel|>')[-1] }};{% endfor %}";
    let model = with_controls(&["<|channel>", "<channel|>"], template);
    let text = "<|channel>Hm.<channel|>Blue.";
    let chat = json!({"messages": [Message::user(text), Message::assistant(text)]});
    let encoded = model.encode_chat(&typed(&chat)).unwrap();
    assert_eq!(encoded.text, format!("{text};Blue.;"));
    assert!(!encoded.tokens.iter().any(|&token| model.is_control(token)));
}
