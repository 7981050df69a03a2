//! Schemas from a seed, and replies to them from a model that picks at random. `boon`, which the
//! product does not use, judges each against the schema as it was written.

use ganglion_text::{Grammar, GrammarError, Matcher, TextModel, TokenIndex};
use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::{select, subsequence},
    strategy::ValueTree,
    test_runner::TestRunner,
};
use serde_json::{Value, json};

use crate::{compile_measured, fixtures::gguf_model, take_turn};

const SCHEMAS: usize = 300;
const REPLIES_EACH: usize = 3;
const MAX_TOKENS: usize = 120;
const NAMES: [&str; 3] = ["a", "b", "c"];
const PATTERNS: [&str; 6] = ["^[a-c]{1,3}$", "^a", "b$", r"^\d+$", "^(ab|c)*$", "[0-9a]"];

fn scalar() -> impl Strategy<Value = Value> {
    let kinds = ["null", "boolean", "integer", "number", "string", "array", "object"];
    let constants = json!([null, true, 0, 3, -7, 2.5, "a", "abc", "12", [1, "a"], {"a": 1}]);
    let bounds = ["minimum", "exclusiveMinimum"]
        .map(|low| ["maximum", "exclusiveMaximum"].map(|high| (low, high)));
    prop_oneof![
        subsequence(kinds.to_vec(), 1..5).prop_map(|kinds| json!({"type": kinds})),
        subsequence(constants.as_array().unwrap().clone(), 1..8).prop_map(|all| json!({"enum": all})),
        (select(bounds.concat()), -40..40, 0..80, select(vec![json!("integer"), json!("number"), json!(["number", "string"])]))
            .prop_map(|((low, high), from, width, kind)| {
                json!({"type": kind, low: f64::from(from) / 4.0, high: f64::from(from + width) / 4.0})
            }),
        (1..7).prop_map(|step| json!({"multipleOf": step, "minimum": -50, "maximum": 50})),
        (0..3, 0..4).prop_map(|(least, more)| json!({"minLength": least, "maxLength": least + more})),
        select(&PATTERNS[..]).prop_map(|it| json!({"type": "string", "pattern": it, "maxLength": 5})),
        subsequence(&NAMES[..], 1..3).prop_map(|names| json!({"required": names})),
    ]
}

fn schema() -> impl Strategy<Value = Value> {
    let tree = scalar().prop_recursive(4, 40, 4, |inner| {
        let properties = || btree_map(select(&NAMES[..]), inner.clone(), 1..4);
        let branches = || vec(inner.clone(), 2..4);
        // Only inside a value, so that no reference leads in a circle.
        let member = prop_oneof![5 => inner.clone(), 1 => Just(json!({"$ref": "#/$defs/shared"}))];
        prop_oneof![
            4 => branches().prop_map(|all| json!({"allOf": all})),
            4 => branches().prop_map(|all| json!({"anyOf": all})),
            2 => vec(branches(), 2..5).prop_map(|all| json!({"allOf": Value::from_iter(all.iter().map(|it| json!({"anyOf": it})))})),
            1 => branches().prop_map(|all| json!({"oneOf": all})),
            1 => (inner.clone(), scalar()).prop_map(|(it, not)| json!({"allOf": [it], "not": not})),
            4 => (properties(), subsequence(&NAMES[..], 0..2), any::<bool>()).prop_map(|(all, required, is_open)| {
                json!({"type": "object", "properties": all, "required": required, "additionalProperties": is_open})
            }),
            1 => (properties(), select(&PATTERNS[..]), member.clone(), 0..3).prop_map(|(all, name, it, least)| {
                json!({"properties": all, "patternProperties": {name: it}, "additionalProperties": false, "minProperties": least})
            }),
            3 => (vec(inner.clone(), 1..3), member, 0..3, any::<bool>()).prop_map(|(first, rest, least, is_set)| {
                json!({"type": "array", "prefixItems": first, "items": rest, "minItems": least, "maxItems": 3, "uniqueItems": is_set})
            }),
        ]
    });
    let tree = tree.boxed();
    (tree.clone(), tree).prop_map(|(mut root, shared)| {
        root["$defs"] = json!({"shared": shared});
        root
    })
}

/// A reply that has ended, or `None` if it has not in time. It likes to close what it has opened.
fn reply(
    mut matcher: Matcher,
    (model, index): (&TextModel, &TokenIndex),
    runner: &mut TestRunner,
) -> Result<Option<Vec<u8>>, GrammarError> {
    let liked = ["\"", "]", "}"].map(|text| model.encode_raw(text).unwrap()[0]);
    let mut text = Vec::new();
    for _ in 0..MAX_TOKENS {
        let mask = matcher.allowed(index, true)?;
        let is_allowed = |token: &u32| mask[*token as usize / 32] >> (token % 32) & 1 == 1;
        let mut choices: Vec<_> = (0..model.vocab_len() as u32).filter(is_allowed).collect();
        let closers = liked.iter().chain(model.end_tokens()).copied().filter(is_allowed);
        choices.extend(closers.collect::<Vec<_>>().repeat(choices.len() / 3));
        let token = select(choices).new_tree(runner).unwrap().current();
        if !model.is_end(token) {
            model.append_token_bytes(token, &mut text);
        }
        if matcher.advance(model, token)? {
            return Ok(Some(text));
        }
    }
    Ok(None)
}

#[test]
fn generated_schemas_keep_to_their_memory_and_every_reply_that_stops_is_valid() {
    let _turn = take_turn();
    let model = gguf_model("gpt-2", &json!({}));
    let (index, schemas) = (TokenIndex::new(&model), schema());
    let mut runner = TestRunner::deterministic();
    let (mut accepted, mut valid, mut broken) = (0, 0, 0);
    for _ in 0..SCHEMAS {
        let schema = schemas.new_tree(&mut runner).unwrap().current();
        let grammar = Grammar::json_schema(&schema).unwrap();
        if let Err(error) = compile_measured(&schema.to_string(), &grammar, 64 << 20) {
            assert!(error.to_string().contains("unsatisfiable"), "{error}: {schema}");
            continue;
        }
        accepted += 1;
        let (mut compiler, mut judges) = (boon::Compiler::new(), boon::Schemas::new());
        compiler.add_resource("urn:schema", schema.clone()).unwrap();
        let judge = compiler.compile("urn:schema", &mut judges).unwrap();
        let matcher = Matcher::new(&grammar, &model).unwrap();
        for _ in 0..REPLIES_EACH {
            match reply(matcher.clone(), (&model, &index), &mut runner) {
                // JSON has numbers, such as 1e999, that `serde_json` cannot read.
                Ok(Some(text)) => match serde_json::from_slice::<Value>(&text) {
                    Ok(value) => {
                        assert!(judges.validate(&value, judge).is_ok(), "{value} for {schema}");
                        valid += 1;
                    }
                    Err(error) => assert!(error.to_string().contains("out of range"), "{error}"),
                },
                Ok(None) => {}
                Err(GrammarError::Broken(_)) => broken += 1,
                Err(error) => panic!("{error}: {schema}"),
            }
        }
    }
    let counts = format!("{accepted} schemas, {valid} valid replies and {broken} that failed");
    eprintln!("{counts}");
    assert!(accepted > SCHEMAS / 2 && valid > accepted * 2 && broken > 0, "{counts}");
}
