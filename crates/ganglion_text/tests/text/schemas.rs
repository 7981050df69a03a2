//! What a schema lets through, whether by its grammar or by the check on the finished value.

use ganglion_text::GrammarError;
use serde_json::{Value, json};

use crate::{
    fixtures::parse,
    grammars::{Case, lark, schema},
};

/// What becomes of a reply.
#[derive(Clone, Copy)]
enum Outcome {
    Stands,
    /// The grammar rules it out.
    Masked,
    /// It fails at its end, with these words.
    Fails(&'static str),
}
use Outcome::*;

#[track_caller]
fn assert_outcomes(source: Value, replies: &[(&str, Outcome)]) {
    let (case, grammar) = (Case::new("gpt-2"), schema(source));
    for &(reply, expected) in replies {
        match (expected, case.outcome(&grammar, reply)) {
            (Stands, Some(Ok(()))) | (Masked, None) => {}
            (Fails(words), Some(Err(GrammarError::Broken(cause)))) if cause.contains(words) => {}
            (_, outcome) => panic!("{reply}: {outcome:?}"),
        }
    }
}

#[test]
fn a_set_is_checked_once_it_is_finished() {
    let set = json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true});
    let optional = json!({"properties": {"tags": {"anyOf": [set, {"type": "null"}]}}});
    assert_outcomes(
        optional,
        &[
            (r#"{"tags": ["a", "b"]}"#, Stands),
            (r#"{"tags": null}"#, Stands),
            (r#"{"tags": [1]}"#, Masked),
            (r#"{"tags": ["a", "a"]}"#, Fails("/tags has non-unique elements (`uniqueItems`)")),
        ],
    );
}

#[test]
fn an_unknown_format_is_an_annotation_and_a_known_one_is_enforced() {
    assert_outcomes(json!({"type": "string", "format": "uuid4"}), &[(r#""a""#, Stands)]);
    assert_outcomes(json!({"type": "integer", "format": "uint8"}), &[("300", Stands)]);
    assert_outcomes(json!({"format": "date"}), &[(r#""2020-01-31""#, Stands), (r#""a""#, Masked)]);
}

#[test]
fn a_pattern_with_a_look_ahead_guides_the_reply_and_is_checked() {
    let decimal = json!({"type": "string", "pattern": r"^(?!\.$)\d*\.?\d*$"});
    assert_outcomes(
        decimal,
        &[(r#""1.5""#, Stands), (r#""x""#, Masked), (r#"".""#, Fails("pattern"))],
    );
    let backtracks = json!({"type": "string", "pattern": r"^(a|aa|(?=a)a)+\1b$"});
    assert_outcomes(backtracks, &[(&format!("\"{}\"", "a".repeat(60)), Fails("the value"))]);
}

#[test]
fn patterns_are_checked_together_in_the_syntax_of_ecmascript_or_else_of_rust() {
    for other in [r"^\S+:\S+$", r"(?i)\Aa:b\z"] {
        let pair = json!({"prefixItems": [{"pattern": r"^\$\w+$"}, {"pattern": other}], "uniqueItems": true});
        assert_outcomes(pair, &[(r#"["$a", "a:b"]"#, Stands), (r#"["a"]"#, Masked)]);
    }
}

#[test]
fn the_keys_of_a_map_are_held_to_their_schema() {
    let map = |keys| json!({"propertyNames": keys, "additionalProperties": {"type": "integer"}});
    let (short, long) = (r#"{"a": 1}"#, r#"{"abc": 1}"#);
    assert_outcomes(map(json!({"type": "string"})), &[(long, Stands), (r#"{"a": ""}"#, Masked)]);
    assert_outcomes(map(json!({"enum": ["a", "b"]})), &[(short, Stands), (long, Masked)]);
    assert_outcomes(map(json!({"pattern": "^.$"})), &[(short, Stands), (long, Masked)]);
    assert_outcomes(map(json!({"maxLength": 1})), &[(short, Stands), (long, Fails("longer"))]);
}

#[test]
fn a_value_that_fits_two_branches_of_one_of_fails() {
    let pet = |kind| json!({"type": "object", "properties": {"kind": {"const": kind}}});
    let union = json!({"oneOf": [{"$ref": "#cat"}, {"$ref": "#/$defs/a%20dog"}], "$defs": {
        "cat": {"$anchor": "cat", "allOf": [pet("cat")]},
        "a dog": pet("dog"),
    }});
    let replies =
        [(r#"{"kind": "dog"}"#, Stands), (r#"{"kind": 1}"#, Masked), ("{}", Fails("oneOf"))];
    assert_outcomes(union, &replies);
}

#[test]
fn choices_that_multiply_out_to_too_many_are_left_to_the_check() {
    let either = |rule| json!({"anyOf": [{"required": [format!("a{rule}")]}, {"required": [format!("b{rule}")]}]});
    let form = json!({"type": "object", "allOf": (0..20).map(either).collect::<Value>()});
    let reply =
        |rules| (0..rules).map(|rule| (format!("b{rule}"), 0)).collect::<Value>().to_string();
    assert_outcomes(
        form,
        &[(&reply(20), Stands), (&reply(1), Masked), (&reply(19), Fails("anyOf"))],
    );
}

#[test]
fn the_keywords_of_older_drafts_keep_their_meaning() {
    let tuple = json!({
        "items": [{"type": "number", "minimum": 0, "exclusiveMinimum": true}, {"type": "string", "required": true}],
        "additionalItems": false,
        "uniqueItems": true,
    });
    assert_outcomes(tuple, &[(r#"[1, "a"]"#, Stands), ("[0]", Masked), (r#"[1, "a", 2]"#, Masked)]);
    let draft_4 = "http://json-schema.org/draft-04/schema#";
    let card =
        json!({"$schema": draft_4, "dependencies": {"card": ["name"]}, "propertyNames": false});
    assert_outcomes(card, &[(r#"{"name": 1}"#, Stands), (r#"{"card": 1}"#, Fails("\"name\""))]);
}

#[test]
fn references_that_recurse_are_followed_and_checked() {
    let node = json!({"type": "array", "items": {"$ref": "#", "maxItems": 2}, "uniqueItems": true});
    let deep = format!("{}{}", "[".repeat(40), "]".repeat(40));
    assert_outcomes(node, &[(&deep, Stands), ("[[[],[[]],[", Masked), ("[[[],[]]]", Fails("/0"))]);
    assert_outcomes(
        json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        &[("null", Stands), ("1", Masked)],
    );
}

#[test]
fn a_schema_inside_lark_is_checked_wherever_it_ends() {
    let (case, odd) = (Case::new("gpt-2"), json!({"type": "integer", "not": {"multipleOf": 2}}));
    let within = schema(odd.clone()).within(r#"start: "<" @answer ("," @answer)*"#).unwrap();
    for grammar in [within, lark(&format!("start: \"<\" odd (\",\" odd)*\nodd: %json {odd:#}"))] {
        let is_ok = |reply| case.outcome(&grammar, reply).unwrap().is_ok();
        assert_eq!(["<21,43", "<12,3", "<3,12"].map(is_ok), [true, false, false]);
    }
    let either = lark(&format!("start: %json {odd} | %json {{\"enum\": [2]}}"));
    assert_eq!(["2", "4"].map(|it| case.outcome(&either, it).unwrap().is_ok()), [true, false]);
}

#[test]
fn large_constants_come_out_with_every_digit() {
    let case = Case::new("gpt-2");
    for text in ["9007199254740993", "-9223372036854775807", "18446744073709551615"] {
        let number = parse(text);
        let sources = [
            json!({"enum": [number]}),
            json!({"type": "integer", "minimum": number, "maximum": number}),
        ];
        for source in sources {
            assert_eq!(case.babble(&schema(source), 0).trim_end_matches("</s>"), text);
        }
        let nested = json!({"id": [number, 1]});
        let reply = case.babble(&schema(json!({"const": nested})), 0);
        assert_eq!(parse(&reply), nested);
    }
}

#[test]
fn large_bounds_and_multiples_allow_exactly_the_integers_that_they_should() {
    let (case, edge) = (Case::new("gpt-2"), 1_i128 << 53);
    let (signed, unsigned) = (i128::from(i64::MAX), i128::from(u64::MAX));
    let ranges = [
        (edge + 1, edge + 1001, 1),
        (-signed - 1, signed, 1),
        (0, unsigned, 1),
        (-edge - 3, -edge + 3, 1),
        (edge, unsigned, 7),
        (-signed, signed, 3000),
        (1, unsigned, edge * 64 + 1),
        (0, signed, 1_000_000_007),
    ];
    for (least, most, step) in ranges {
        let source = format!(
            r#"{{"type": "integer", "minimum": {least}, "maximum": {most}, "multipleOf": {step}}}"#
        );
        let grammar = schema(parse(&source));
        for near in [least, most, most / step * step, (least + most) / 2 / step * step] {
            for number in near - 1..=near + 1 {
                let stands = case.outcome(&grammar, &number.to_string()) == Some(Ok(()));
                let fits = (least..=most).contains(&number) && number % step == 0;
                assert_eq!(stands, fits, "{number} for {source}");
            }
        }
    }
}

#[test]
fn a_bound_past_64_bits_is_never_crossed() {
    let long = parse(
        r#"{"type": "integer", "minimum": 100000000000000000001, "maximum": 299999999999999999999}"#,
    );
    let replies = [
        ("100000000000000000000", Masked),
        ("200000000000000000001", Stands),
        ("300000000000000000000", Masked),
    ];
    assert_outcomes(long, &replies);
    let float = json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX});
    assert_outcomes(
        float,
        &[("6.02e23", Stands), ("-0.5", Stands), ("1e999", Fails("out of range"))],
    );
    let wide =
        json!({"type": "number", "exclusiveMinimum": 0, "maximum": 9_007_199_254_740_993_u64});
    assert_outcomes(
        wide,
        &[("0.5", Stands), ("9007199254740993", Stands), ("9007199254740994", Masked)],
    );
}
