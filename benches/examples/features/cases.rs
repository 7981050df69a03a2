//! What is asked of every interface.

use bevy_ganglion::{PreparedEngine, prelude::*};
use ganglion_benches::{Outcome, prose};
use serde_json::{Map, Value, json};

/// The length of a short prompt, and of a reply that is timed.
const SHORT: usize = 32;
const REPLY: usize = 128;

pub struct Case {
    pub name: String,
    /// One for each of the replies that are asked for at once. No two begin alike.
    pub prompts: Vec<String>,
    /// The length of each reply.
    pub tokens: usize,
    pub feature: Feature,
}

pub enum Feature {
    Plain,
    Schema(Value),
    /// The model is told of these, and decides.
    Tools(Vec<Value>),
    /// It has to call one.
    Call(Vec<Value>),
    Logprobs(usize),
    /// The conversation is saved after its reply, and restored.
    Saving,
}

impl Case {
    /// The conversation for one of its prompts, with the settings that a conversation can hold.
    pub fn conversation(&self, prompt: &str) -> Outcome<Conversation> {
        let mut conversation = Conversation::new([Turn::user(prompt)])
            .with_sampling(Sampling::default().with_seed(0))
            .with_max_tokens(self.tokens)
            .with_thinking(false)
            .with_ignore_end(true);
        match &self.feature {
            Feature::Schema(schema) => conversation.grammar = Some(Grammar::json_schema(schema)?),
            Feature::Tools(tools) | Feature::Call(tools) => conversation.tools.clone_from(tools),
            _ => {}
        }
        Ok(conversation)
    }
}

/// The cases that fit the context of the `engine`.
pub fn all(engine: &PreparedEngine) -> Outcome<Vec<Case>> {
    use Feature::*;

    let sample = prose(1 << 14);
    let bytes_a_token = sample.len() as f64 / engine.tokenizer().encode(&sample)?.len() as f64;
    let (mut cases, mut serial) = (Vec::new(), 0);
    let mut add = |name: String, (replies, prompt, tokens): (usize, usize, usize), feature| {
        let text = prose((prompt as f64 * bytes_a_token) as usize);
        let prompts =
            (serial..serial + replies).map(|number| format!("{number}. {text}")).collect();
        serial += replies;
        if prompt + tokens + SHORT < engine.context() {
            cases.push(Case { name, prompts, tokens, feature });
        }
    };
    add("First token".into(), (1, SHORT, 1), Plain);
    for prompt in [256, 2048] {
        add(format!("Prefill of {prompt}"), (1, prompt, 1), Plain);
    }
    for replies in [1, 2, 4, 16] {
        add(format!("Decode, {replies} at once"), (replies, SHORT, REPLY), Plain);
    }
    add("Decode after 16,000".into(), (1, 16_000, REPLY), Plain);
    for fields in [2, 200] {
        add(format!("Schema of {fields} fields"), (1, SHORT, REPLY), Schema(records(fields)));
    }
    for count in [1, 16] {
        add(format!("Tools, {count} offered"), (1, SHORT, REPLY), Tools(tools(count)));
        add(format!("Tools, a call of one in {count}"), (1, SHORT, REPLY), Call(tools(count)));
    }
    for top in [1, 20] {
        add(format!("Logprobs, top {top}"), (1, SHORT, REPLY), Logprobs(top));
    }
    for prompt in [SHORT, 2048] {
        add(format!("Save and restore {prompt}"), (1, prompt, 1), Saving);
    }
    Ok(cases)
}

/// A schema that no reply is long enough to finish, so that all have the same length.
fn records(fields: usize) -> Value {
    let kinds = ["string", "integer", "boolean"].iter().cycle();
    let field = |(index, kind)| (format!("field_{index}"), json!({"type": kind}));
    let properties: Map<_, _> = kinds.take(fields).enumerate().map(field).collect();
    let required: Vec<_> = properties.keys().collect();
    let record = json!({
        "type": "object", "properties": properties, "required": required, "additionalProperties": false,
    });
    json!({
        "type": "object",
        "properties": {"records": {"type": "array", "items": record, "minItems": REPLY}},
        "required": ["records"],
        "additionalProperties": false,
    })
}

fn tools(count: usize) -> Vec<Value> {
    let tool = |index| {
        let (name, description) = (format!("file_{index}"), "Files some records.");
        let function = json!({"name": name, "description": description, "parameters": records(2), "strict": true});
        json!({"type": "function", "function": function})
    };
    (0..count).map(tool).collect()
}
