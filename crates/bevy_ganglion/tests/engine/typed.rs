use std::collections::BTreeMap;

use bevy_ganglion::{ErrorKind, prelude::*};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::{calling::CALLER, support::*};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
pub enum Drink {
    /// With a doc comment, a variant has a schema of its own.
    Ale,
    Mead,
}

/// Sells a drink.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct Buy {
    /// Which one.
    pub drink: Drink,
    pub mugs: u32,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[expect(dead_code, reason = "reading it is the check")]
struct Awkward {
    signed: i32,
    wide: u64,
    inner: Option<Buy>,
    #[schemars(length(max = 2))]
    pairs: Vec<(u8, bool)>,
    flattened: Flattened,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[expect(dead_code, reason = "reading it is the check")]
struct Flattened {
    level: u8,
    #[serde(flatten)]
    kind: Kind,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(tag = "kind")]
#[expect(dead_code, reason = "reading it is the check")]
enum Kind {
    Fetch { far: bool },
    Wait,
}

/// A random model would fill an object that is open for ever, so this has it close each when it may.
fn eager_to_close(engine: &Engine, seed: u64) -> Request {
    let brace = engine.tokenizer().encode("}").unwrap()[0];
    let sampling = Sampling::default().with_temperature(2.0).with_seed(seed);
    Request::user("Order").sampling(sampling).max_tokens(800).logit_bias(brace, 30.0)
}

#[test]
fn whatever_a_random_model_writes_reads_as_the_type() {
    let engine = Cache::new().builder("tiny-granite.gguf").build().unwrap();
    for seed in 0..6 {
        let sampling = Sampling::default().with_seed(seed);
        engine.ask_for::<Buy>(Request::user("Order").sampling(sampling)).unwrap();
        engine.ask_for::<Awkward>(eager_to_close(&engine, seed)).unwrap();
        assert!(
            engine
                .ask_for::<BTreeMap<String, bool>>(eager_to_close(&engine, seed))
                .unwrap()
                .is_empty()
        );
    }
}

#[test]
fn a_value_that_is_cut_off_is_an_error_even_if_it_would_parse() {
    let engine = Cache::new().builder("tiny-granite.gguf").build().unwrap();
    let digit = engine.tokenizer().encode("7").unwrap()[0];
    let request = Request::user("How many?").logit_bias(digit, 100.0).max_tokens(2);
    let error = engine.ask_for::<u64>(request).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("cut off"),
        "{error}"
    );
}

#[test]
fn a_tool_is_described_by_its_type() {
    let function = Conversation::default().with_typed_tool::<Buy>().tools[0]["function"].clone();
    assert_eq!([&function["name"], &function["description"]], ["Buy", "Sells a drink."]);
    let parameters = &function["parameters"];
    assert_eq!(parameters["properties"]["drink"]["description"], "Which one.");
    assert_eq!(parameters["properties"]["mugs"]["maximum"], u32::MAX);
    assert_eq!(
        (&parameters["required"], &parameters["additionalProperties"]),
        (&json!(["drink", "mugs"]), &json!(false))
    );
}

#[derive(Deserialize, JsonSchema)]
struct Knock;

#[test]
fn a_model_that_only_ever_calls_has_its_calls_run_and_is_then_made_to_answer() {
    const CALL: &str = r#"<tool_call>{"name": "Knock", "arguments": {}}</tool_call>"#;
    let cache = Cache::new();
    let engine = cache.with_template(Some(CALLER)).context(1024).build().unwrap();
    let round = |number: usize| {
        let call = ToolCall::new(number.to_string(), "Knock", json!({}));
        [Turn::assistant("").with_tool_calls(&[call]), Turn::tool(number.to_string(), "0")]
    };
    // This leaves the model a choice between calling and answering with a call.
    let grammar = Grammar::regex(&CALL.replace('{', "\\{").replace('}', "\\}")).unwrap();
    let history = [Turn::user("Go")].into_iter().chain((0..7).flat_map(round));
    let mut conversation = Conversation::new(history)
        .with_typed_tool::<Knock>()
        .with_grammar(grammar)
        .with_max_tokens(200);
    let mut knocks = 0;
    let mut tools = Tools::new().with(|Knock| {
        knocks += 1;
        knocks
    });
    let reply = engine.reply_with_tools(&mut conversation, &mut tools).unwrap();
    drop(tools);

    let [caller, results @ .., answer] = &conversation.messages()[15..] else { panic!() };
    assert!(knocks > 0 && caller.tool_calls().len() == knocks);
    assert!(results.iter().map(|it| it.text().unwrap()).eq((1..=knocks).map(|it| it.to_string())));
    assert_eq!((&*reply.text, answer), (CALL, &reply.turn()));
}
