//! Short sources that would take a great deal to compile.

use ganglion_text::{Grammar, GrammarError};
use serde_json::{Value, json};

use crate::{compile_measured, take_turn};

const MOST: usize = 16 << 20;

/// Definitions of which each is made from a reference to the next.
fn chain(links: usize, link: fn(Value) -> Value) -> Value {
    let links = (1..=links).map(|next| link(json!({"$ref": format!("#/d/{next}")})));
    json!({"$ref": "#/d/0", "d": links.chain([json!({"type": "object"})]).collect::<Value>()})
}

/// A form with rules of the kind "a or b is required".
fn form(rules: usize) -> Value {
    let field = |number| format!("field_{number}");
    let either = |rule| json!({"anyOf": [{"required": [field(2 * rule)]}, {"required": [field(2 * rule + 1)]}]});
    json!({
        "type": "object",
        "properties": (0..40).map(|number| (field(number), json!({"type": "string"}))).collect::<Value>(),
        "additionalProperties": false,
        "allOf": (0..rules).map(either).collect::<Value>(),
    })
}

#[test]
fn products_of_subschemas_are_accepted_in_little_memory() {
    let _turn = take_turn();
    let doubling =
        chain(30, |next| json!({"allOf": [next, next], "properties": {"a": next, "b": next}}));
    let grammars = [
        ("eight rules", Grammar::json_schema(&form(8))),
        ("twenty rules", Grammar::json_schema(&form(20))),
        ("the rules in Lark", Grammar::lark(&format!("start: \"a\" %json {}", form(8)))),
        ("doubling references", Grammar::json_schema(&doubling)),
    ];
    for (name, grammar) in grammars {
        compile_measured(name, &grammar.unwrap(), MOST).expect(name);
    }
}

#[test]
fn what_needs_more_memory_than_there_is_is_refused_before_it_takes_it() {
    let _turn = take_turn();
    let words = |count: u64| (0..count).map(|it| format!("{:x}", it * 0x9E37_79B9));
    let terminals: String = (0..40).map(|it| format!("T{it}: T{0} T{0} T{0}\n", it + 1)).collect();
    let long_paths = (0..28).fold(
        json!({"properties": words(4000).map(|it| (it, json!({"minimum": 1}))).collect::<Value>()}),
        |inner, _| json!({"properties": {"name".repeat(700): inner}, "uniqueItems": true}),
    );
    let grammars = [
        ("a long enum", Grammar::json_schema(&json!({"enum": words(15_000).collect::<Value>()}))),
        ("a long constant", Grammar::json_schema(&json!({"const": vec![0; 30_000]}))),
        ("long paths", Grammar::json_schema(&long_paths)),
        ("a long chain", Grammar::json_schema(&chain(4000, |next| json!({"contains": next})))),
        ("tripling terminals", Grammar::lark(&format!("start: T0\n{terminals}T40: \"ab\""))),
        ("optional rules", Grammar::lark(&format!("start: {}\na: \"a\"", "a? ".repeat(20_000)))),
        (
            "substrings",
            Grammar::lark(&format!(
                "start: A\nA: %regex {}",
                json!({"substring_chars": words(5000).collect::<String>()})
            )),
        ),
        ("Unicode classes", Grammar::regex(&r"\pL".repeat(20_000))),
        ("optional letters", Grammar::regex(&"a*b*c*".repeat(2000))),
    ];
    for (name, grammar) in grammars {
        let outcome = compile_measured(name, &grammar.unwrap(), MOST);
        assert_eq!(outcome, Err(GrammarError::NoRoom { allowed: MOST }), "{name}");
    }
}

#[test]
fn a_validator_for_a_long_chain_of_references_is_built_and_dropped() {
    let _turn = take_turn();
    let grammar = Grammar::json_schema(&chain(2000, |next| json!({"contains": next}))).unwrap();
    compile_measured("a chain", &grammar, usize::MAX).unwrap();
}
