//! What a grammar allows, against `serde_json` and against rules that are written out here.

use ganglion_text::{
    Adjustments, Grammar, GrammarError, Matcher, Sampler, Sampling, TextModel, TokenIndex,
};
use serde_json::{Value, json};

use crate::fixtures::*;

/// Tokens for each slice of the index, and some that straddle two lexemes.
const WORDS: [&str; 5] =
    ["abcdefghij", "abcdefghijk", "abcdefghijklmnopqrstuvwxyzabcde", "a\"", "\":"];

pub struct Case {
    text: TextModel,
    index: TokenIndex,
}

impl Case {
    pub fn new(vocabulary: &str) -> Self {
        let mut keys = gguf_with_tokens(vocabulary, &WORDS, 1);
        if let Some(Value::Array(scores)) = keys.get_mut("tokenizer.ggml.scores") {
            scores.extend(WORDS.map(|_| json!(0.0)));
        }
        let text = TextModel::from_files(&files([("gguf_tokenizer.json", keys)])).unwrap();
        Self { index: TokenIndex::new(&text), text }
    }

    fn bytes(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.text.append_token_bytes(token, &mut bytes);
        bytes
    }

    fn tokens(&self) -> impl Iterator<Item = u32> + use<> {
        0..self.text.vocab_len() as u32
    }

    fn token(&self, text: &[u8]) -> u32 {
        self.tokens().find(|&token| self.bytes(token) == text).unwrap()
    }

    fn allowed(&self, matcher: &mut Matcher) -> Vec<u32> {
        let words = matcher.allowed(&self.index, true).unwrap();
        self.tokens().filter(|token| words[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
    }

    /// The matcher after `text`, a byte at a time, if each is allowed.
    fn after(&self, grammar: &Grammar, text: &str) -> Option<Matcher> {
        let mut matcher = Matcher::new(grammar, &self.text).unwrap();
        self.feed(&mut matcher, text).map(|_| matcher)
    }

    /// Whether `text` completes the reply, if it is allowed.
    fn feed(&self, matcher: &mut Matcher, text: &str) -> Option<bool> {
        text.bytes().map(|byte| self.token(&[byte])).try_fold(false, |_, token| {
            let is_allowed = self.allowed(matcher).contains(&token);
            is_allowed.then(|| matcher.advance(&self.text, token).unwrap())
        })
    }

    /// What comes of a reply of `text`, if the grammar lets it be written and end there.
    pub fn outcome(&self, grammar: &Grammar, text: &str) -> Option<Result<(), GrammarError>> {
        let mut matcher = Matcher::new(grammar, &self.text).unwrap();
        let bytes = text.bytes().map(|byte| self.token(&[byte]));
        for (place, token) in bytes.chain([EOS]).enumerate() {
            self.allowed(&mut matcher).contains(&token).then_some(())?;
            match matcher.advance(&self.text, token) {
                Ok(false) => {}
                Ok(true) => return (place + 1 >= text.len()).then_some(Ok(())),
                Err(error) => return Some(Err(error)),
            }
        }
        None
    }

    /// The reply of a model to which every token is as likely as any other.
    pub fn babble(&self, grammar: &Grammar, seed: u64) -> String {
        let mut matcher = Matcher::new(grammar, &self.text).unwrap();
        let mut sampler = Sampler::new(Sampling::default().with_top_k(0).with_seed(seed));
        let (logits, mut tokens) = (vec![0.0; self.text.vocab_len()], Vec::new());
        loop {
            let allowed = Some(matcher.allowed(&self.index, true).unwrap());
            let adjustments = Adjustments { allowed, ..Adjustments::default() };
            let token = sampler.sample(adjustments, &logits, &tokens).unwrap();
            tokens.push(token);
            if matcher.advance(&self.text, token).unwrap() {
                let bytes = tokens.into_iter().flat_map(|token| self.bytes(token));
                return String::from_utf8(bytes.collect()).unwrap();
            }
        }
    }
}

pub fn schema(schema: Value) -> Grammar {
    Grammar::json_schema(&schema).unwrap()
}

pub fn lark(source: &str) -> Grammar {
    Grammar::lark(source).unwrap()
}

#[test]
fn random_tokens_come_out_as_json_that_fits_the_schema() {
    let grammar = schema(json!({
        "type": "object",
        "properties": {
            "name": {"type": "string", "minLength": 2, "maxLength": 12},
            "level": {"type": "integer", "minimum": -3, "maximum": 40},
            "moods": {"type": "array", "items": {"$ref": "#/$defs/mood"}, "maxItems": 2},
        },
        "required": ["name", "level", "moods"],
        "additionalProperties": false,
        "$defs": {"mood": {"enum": ["calm", "fâché", null]}},
    }));
    for case in ["gpt-2", "spm"].map(Case::new) {
        for seed in 0..10 {
            let reply = parse(&case.babble(&grammar, seed));
            // `-0` is an integer to JSON Schema, and a float to `serde_json`.
            let (name, level): (String, f64) = (typed(&reply["name"]), typed(&reply["level"]));
            let moods: Vec<Option<String>> = typed(&reply["moods"]);
            assert_eq!(reply.as_object().unwrap().len(), 3, "{reply}");
            assert!((2..=12).contains(&name.chars().count()), "{reply}");
            assert!((-3..=40).any(|whole| f64::from(whole) == level), "{reply}");
            assert!(moods.len() <= 2, "{reply}");
            assert!(moods.iter().flatten().all(|mood| mood == "calm" || mood == "fâché"));
        }
    }
}

#[test]
fn exactly_the_tokens_that_fit_are_allowed_whichever_slices_are_taken_whole() {
    for case in ["gpt-2", "spm"].map(Case::new) {
        for room in [0, 9, 10, 11, 30, 31, 1000] {
            let grammar = Grammar::regex(&format!(r#"-[^"]{{0,{room}}}""#)).unwrap();
            let fits = |&token: &u32| {
                let bytes = case.bytes(token);
                let body = bytes.strip_suffix(b"\"").unwrap_or(&bytes);
                let is_text = match str::from_utf8(&bytes) {
                    Ok(_) => !case.text.is_control(token) && !bytes.is_empty(),
                    Err(error) => error.error_len().is_none(),
                };
                let length = String::from_utf8_lossy(body).chars().count();
                is_text && !body.contains(&b'"') && length <= room
            };
            let expected: Vec<_> = case.tokens().filter(fits).collect();
            assert_eq!(case.allowed(&mut case.after(&grammar, "-").unwrap()), expected, "{room}");
        }
    }
}

#[test]
fn json_has_room_for_a_layout_and_none_for_rambling() {
    let case = Case::new("gpt-2");
    let embedded = lark("start: %json {\n\"type\": \"object\"\n} # or <nothing>");
    for grammar in [Grammar::json_object(), embedded] {
        for text in ["{\"a\":1}", "{\"a\": [1, 2]}", "{\n    \"a\": 1\n}"] {
            let mut matcher = case.after(&grammar, "").unwrap();
            assert_eq!(case.feed(&mut matcher, text), Some(true), "{text}");
        }
        for text in ["{  ", "{\n\n", "{\"a\": \n", &format!("{{\n{:33}", ""), "["] {
            assert!(case.after(&grammar, text).is_none(), "{text:?}");
        }
    }
}

#[test]
fn a_reply_may_end_only_where_its_grammar_is_satisfied() {
    let (case, grammar) = (Case::new("gpt-2"), Grammar::regex("x{2,3}").unwrap());
    let (mut matcher, x) = (case.after(&grammar, "x").unwrap(), case.token(b"x"));
    assert_eq!(case.allowed(&mut matcher), [x]);
    assert_eq!(case.feed(&mut matcher, "x"), Some(false));
    assert_eq!(case.allowed(&mut matcher), [case.text.end_tokens(), &[x]].concat());
    assert_eq!(matcher.allowed(&case.index, false).unwrap()[0] >> EOS & 1, 0);
    assert_eq!(matcher.clone().advance(&case.text, EOS), Ok(true));
    assert_eq!(matcher.advance(&case.text, x), Ok(true));
}

#[test]
fn a_grammar_within_another_follows_the_tokens_that_it_names() {
    let case = Case::new("gpt-2");
    let (think, answer) = (case.token(b"<think>"), schema(json!({"enum": ["yes"]})));
    for (name, token) in [("<think>", think), ("<s>", BOS), ("<[1]>", BOS), ("</s>", EOS)] {
        let inner = answer.within(r#"start: "@answer<a>" /\/<b>/ @answer"#).unwrap();
        let grammar = inner.within(&format!(r"start: /(.|\n)*/ {name} @answer")).unwrap();
        let mut matcher = case.after(&grammar, "Hm.\n").unwrap();
        let allowed = case.allowed(&mut matcher);
        let controls = allowed.iter().filter(|&&it| case.text.is_control(it) || it == token);
        assert_eq!(controls.collect::<Vec<_>>(), [&token]);
        assert_eq!(matcher.advance(&case.text, token), Ok(false));
        assert_eq!(case.allowed(&mut matcher), [case.token(b"@")]);
        assert_eq!(case.feed(&mut matcher, "@answer<a>/<b>\"yes\""), Some(true));
    }
}

#[test]
fn a_lazy_rule_ends_at_its_text_whether_that_is_one_token_or_several() {
    let case = Case::new("gpt-2");
    for rule in [r#"[lazy]: /.*/ "<think>""#, r#"[suffix="<think>"]: /.*/"#] {
        let grammar = lark(&format!("start: thought \"!\"\nthought{rule}"));
        let mut whole = case.after(&grammar, "so").unwrap();
        whole.advance(&case.text, case.token(b"<think>")).unwrap();
        for mut matcher in [whole, case.after(&grammar, "so<think>").unwrap()] {
            assert_eq!(case.feed(&mut matcher, "!"), Some(true));
        }
    }
}

#[test]
fn what_cannot_be_followed_is_refused_with_its_cause() {
    let text = Case::new("gpt-2").text;
    let cases = [
        (schema(json!({"dependentRequired": true})), "`dependentRequired` must be an object"),
        (schema(json!({"pattern": "(a"})), "the pattern (a is malformed"),
        (schema(json!({"not": {"$ref": "#"}})), "in a circle"),
        (schema(json!({"const": 1e20})), "64 bits"),
        (schema(json!({"$ref": "file:///schema.json"})), "not in the schema"),
        (schema(json!({"type": "strnig"})), "strnig"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "nsatisfiable"),
        (schema(json!({"$ref": "other.json"})), "other.json"),
        (schema(json!(false)), "no value fits"),
        (schema(json!([])), "is an object"),
        (Grammar::regex("a\\").unwrap(), "incomplete escape"),
        (lark(""), "start"),
        (lark("start: missing"), "missing"),
        (lark("start: a\na: <nothing>"), "line 2: the model has no token <nothing>"),
        (lark("start: <[99999]>"), "99999"),
        (lark("start: @answer"), "@answer"),
        (lark("start: %json {"), "not JSON"),
        (lark("start: \"é"), "1("),
        (lark("start: a\na[stop=\"x\"]: /.*/"), "suffix="),
        (lark(&"\n".repeat(9000)), "the maximum is 8192"),
    ];
    for (grammar, cause) in cases {
        let error = Matcher::new(&grammar, &text).unwrap_err();
        let is_named = matches!(&error, GrammarError::Invalid(message) if message.contains(cause));
        assert!(is_named, "{cause}: {error}");
    }
    let deep = (0..64).fold(json!({}), |inner, _| json!({"items": inner}));
    assert!(Grammar::json_schema(&deep).unwrap_err().to_string().contains("64 deep"));
    let half = format!("start: \"{}\"", "a".repeat(Grammar::MAX_BYTES / 2));
    assert!(lark(&half).within(&half).unwrap_err().to_string().contains("the maximum is 262144"));
}

#[test]
fn the_longest_chains_and_the_largest_counts_take_neither_the_stack_nor_the_heap() {
    let rules: String = (0..8000).map(|link| format!("r{link}: r{}\n", link + 1)).collect();
    lark(&format!("start: r0\n{rules}r8000: \"a\"")).validate_within(usize::MAX).unwrap();
    let link = |next| json!({"items": {"$ref": format!("#/d/{next}")}, "type": "array"});
    let links: Vec<_> = (1..=4000).map(link).chain([json!({"type": "null"})]).collect();
    schema(json!({"$ref": "#/d/0", "d": links})).validate_within(usize::MAX).unwrap();
    schema(json!({"minItems": 1_000_000_000, "maxLength": 1_000_000_000}))
        .validate_within(usize::MAX)
        .unwrap();
    lark("start: a{1000000000}\na: \"a\"").validate_within(usize::MAX).unwrap();
}

#[test]
fn a_row_with_too_many_choices_fails_the_reply() {
    let case = Case::new("gpt-2");
    let choices: Vec<_> = (0..2100).map(|number| format!("\"{number}\" \"!\"")).collect();
    let grammar = lark(&format!("start: \"a\" ({})", choices.join(" | ")));
    let error = case.after(&grammar, "").unwrap().advance(&case.text, case.token(b"a"));
    assert!(matches!(error, Err(GrammarError::TooCostly(_))), "{error:?}");
}
