//! `continue_final_message`. The prompts are what `transformers` documents: all up to the end of the
//! last message's text.

use ganglion_text::{Chat, ReplyParser, Steering, TextModel};
use serde_json::{Value, json};

use super::prompt;
use crate::families::*;
use crate::fixtures::*;

const THINKING: &str = "{% for m in messages %}{{ m.role }}:\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}\
    {{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:<think>{% endif %}";

fn ending_with(last: Value) -> Chat {
    let last = patched(json!({"role": "assistant"}), &last);
    let messages = json!([{"role": "user", "content": "Hi"}, last]);
    typed(&json!({"messages": messages, "continue_final_message": true}))
}

fn resumed(model: &TextModel, chat: &Chat) -> ReplyParser {
    let prompt = model.encode_request(chat, &Steering::default()).unwrap().tokens;
    let mut parser = parser(model, chat, &Steering::default());
    model.resume_reply(&mut parser, chat, &prompt);
    parser
}

#[test]
fn the_prompt_ends_where_the_last_message_does() {
    let (model, chat) = (family("qwen", THINKING), ending_with(json!({"content": "1. "})));
    assert_eq!(prompt(&model, &chat), "user:Hi<|im_end|>assistant:1. ");
    assert_eq!(model.encode_chat(&chat).unwrap().text, "user:Hi<|im_end|>assistant:1. ");
    let trimming = family("qwen", &THINKING.replace("m.content", "m.content | trim"));
    assert_eq!(prompt(&trimming, &chat), "user:Hi<|im_end|>assistant:1.");
    let thought = ending_with(json!({"reasoning_content": "So"}));
    assert_eq!(prompt(&model, &thought), "user:Hi<|im_end|>assistant:<think>So");
}

#[test]
fn the_reply_carries_on_in_the_thought_or_the_answer_that_was_left_open() {
    let model = family("qwen", THINKING);
    let after = |last| read(&model, &resumed(&model, &ending_with(last)), " on</think>Yes.");
    assert_eq!(after(json!({"reasoning_content": "So"})), json!([" on", "Yes.", []]));
    assert_eq!(after(json!({"content": "<think>So"})), json!([" on", "Yes.", []]));
    assert_eq!(after(json!({"content": "The <think> tag"})), json!(["", " on</think>Yes.", []]));

    let harmony = family("harmony", &PLAIN.replace(":", "<|channel|>final<|message|>"));
    let parser = resumed(&harmony, &ending_with(json!({"content": "Go"})));
    assert_eq!(read(&harmony, &parser, " to=x"), json!(["", " to=x", []]));
}

#[test]
fn a_continued_reply_keeps_the_space_before_its_first_word() {
    let model = chat_model("llama2", PLAIN);
    let mut decoder = resumed(&model, &ending_with(json!({"content": "In"}))).decoder();
    let tokens = model.encode_raw("the").unwrap();
    let text: String = tokens.iter().map(|&token| decoder.push(&model, token).to_owned()).collect();
    assert_eq!(text, " the");
}

#[test]
fn what_cannot_be_continued_is_refused_by_name() {
    let calls = json!({"content": "a", "tool_calls": [{"name": "now"}]});
    for last in [calls, json!({}), json!({"reasoning_content": "The template drops this"})] {
        let error = speaker("qwen").encode_chat(&ending_with(last)).unwrap_err().to_string();
        assert!(error.contains("`continue_final_message`"), "{error}");
    }
    let both =
        br#"{"messages": [], "continue_final_message": true, "add_generation_prompt": true}"#;
    assert!(Chat::from_json(both).unwrap_err().to_string().contains("cannot both be true"));
}

#[cfg(feature = "grammar")]
#[test]
fn a_continued_answer_can_still_be_made_to_end_in_a_call() {
    use ganglion_text::{Matcher, ToolChoice};

    let header = "<|end|><|start|>assistant<|channel|>commentary to=functions.now json<|message|>";
    for (name, call) in [
        ("qwen", r#"<tool_call>{"name": "now", "arguments": {}}</tool_call>"#.to_owned()),
        ("harmony", format!("{header}{{}}")),
    ] {
        let (model, mut chat) = (speaker(name), ending_with(json!({"content": "I will look."})));
        chat.tools = Some(tools());
        let mut parser = resumed(&model, &chat);
        let grammar = model.reply_grammar(&mut parser, &ToolChoice::Required, None).unwrap();
        let mut matcher = Matcher::new(&grammar.unwrap(), &model).unwrap();
        for token in model.encode_raw(&call).unwrap() {
            matcher.advance(&model, token).unwrap();
        }
        assert_eq!(read(&model, &parser, &call), json!(["", "", [["now", {}]]]));
    }
}
