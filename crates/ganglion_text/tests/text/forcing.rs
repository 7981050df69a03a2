//! The grammars that hold a reply to its tools, or let it think before an answer of a set form.

use ganglion_text::{
    Chat, Grammar, GrammarError, Matcher, ReplyParser, TextModel, TokenIndex, ToolCall, ToolChoice,
};
use serde_json::{Value, json};

use crate::families::*;

/// What the server has to compile a grammar in, by default.
const SERVER_BYTES: usize = 24 << 20;

/// A request's grammar and parser.
struct Held {
    model: TextModel,
    index: TokenIndex,
    matcher: Matcher,
    parser: ReplyParser,
}

impl Held {
    fn new(model: TextModel, chat: &Chat, choice: ToolChoice, own: Option<Grammar>) -> Self {
        let mut parser = parser(&model, chat, &steering(|it| it.tool_choice = choice.clone()));
        let grammar = model.reply_grammar(&mut parser, &choice, own.as_ref()).unwrap().unwrap();
        let matcher = Matcher::for_reply(&grammar, &parser, &model, SERVER_BYTES)
            .unwrap_or_else(|it| panic!("{it}: {grammar:?}"));
        Self { index: TokenIndex::new(&model), model, matcher, parser }
    }

    fn allowed(&self, matcher: &mut Matcher) -> Vec<u32> {
        let mask = matcher.allowed(&self.index, true).unwrap();
        let tokens = 0..self.model.vocab_len() as u32;
        tokens.filter(|&token| mask[token as usize / 32] >> (token % 32) & 1 == 1).collect()
    }

    /// Whether the model could write `reply`, and end there.
    fn allows(&self, reply: &str) -> bool {
        let mut matcher = self.matcher.clone();
        let tokens = self.model.encode_raw(reply).unwrap();
        let takes = |token| {
            self.allowed(&mut matcher).contains(&token)
                && matcher.advance(&self.model, token).is_ok()
        };
        tokens.into_iter().chain([self.model.end_tokens()[0]]).all(takes)
    }

    /// What is read of a reply whose tokens are picked at random, with a liking for those that close.
    fn ramble(&self, mut seed: u64) -> Value {
        let (mut matcher, mut reply) = (self.matcher.clone(), Vec::new());
        let closing = ["</think>", "</parameter>", "</arg_value>"]
            .map(|it| self.model.encode_raw(it).unwrap());
        let mut planned = Vec::new();
        loop {
            let allowed = self.allowed(&mut matcher);
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let pick = (seed >> 33) as usize;
            let is_free = allowed.len() > 200;
            if is_free && planned.is_empty() {
                planned = match pick % 5 {
                    at @ 0..3 => closing[at].iter().rev().copied().collect(),
                    3 => self.model.encode_raw("\"").unwrap(),
                    _ => allowed.iter().copied().filter(|&it| self.model.is_control(it)).collect(),
                };
            }
            let token = planned.pop().filter(|it| allowed.contains(it));
            let token = token.unwrap_or(allowed[pick % allowed.len()]);
            reply.extend((!self.model.is_end(token)).then_some(token));
            if matcher.advance(&self.model, token).unwrap() {
                let (text, extras) =
                    read_chunks(self.parser.clone(), [&*self.model.decode(&reply)]);
                let calls = extras.tool_calls.iter().map(|call| json!([call.name, call.arguments]));
                return json!([text, calls.collect::<Value>()]);
            }
        }
    }
}

/// A call as each family writes it. `DAYS` stands for the value of `days`.
const CALLS: [(&str, &str); 15] = [
    (
        "glm",
        "\n<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>A</arg_value>\n\
         <arg_key>days</arg_key>\n<arg_value>DAYS</arg_value>\n</tool_call>",
    ),
    (
        "glm with tokens",
        "\n<think>Hm.</think><tool_call>weather<arg_key>city</arg_key><arg_value>A</arg_value>\
         <arg_key>days</arg_key><arg_value>DAYS</arg_value></tool_call>",
    ),
    (
        "deepseek",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{\"city\": \"A\", \"days\": DAYS}\
         <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek r1",
        "<think>Hm.</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n\
         ```json\n{\"city\": \"A\", \"days\": DAYS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "kimi",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:12<|tool_call_argument_begin|>\
         {\"city\": \"A\", \"days\": DAYS}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "nemotron",
        r#"<TOOLCALL>[{"name": "weather", "arguments": {"city": "A", "days": DAYS}}]</TOOLCALL>"#,
    ),
    (
        "qwen",
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"A\", \"days\": DAYS}}\n</tool_call>",
    ),
    ("llama", r#"{"name": "weather", "parameters": {"city": "A", "days": DAYS}}"#),
    ("granite", r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "A", "days": DAYS}}]"#),
    (
        "old mistral",
        r#"[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "A", "days": DAYS}}]"#,
    ),
    ("mistral", r#"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "A", "days": DAYS}"#),
    (
        "xml",
        "<think>Hm.</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nA\n</parameter>\n\
         <parameter=days>\nDAYS\n</parameter>\n</function>\n</tool_call>",
    ),
    ("gemma", r#"<|tool_call>call:weather{city:<|"|>A<|"|>,days:DAYS}<tool_call|>"#),
    ("lfm2", r#"<|tool_call_start|>[weather(city="A", days=DAYS)]<|tool_call_end|>"#),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary \
         to=functions.weather <|constrain|>json<|message|>{\"city\":\"A\",\"days\":DAYS}",
    ),
];

fn answer(family: &str, text: &str) -> String {
    if family == "harmony" { format!("<|channel|>final<|message|>{text}") } else { text.into() }
}

#[test]
fn each_choice_allows_what_it_should() {
    let mut strict = question();
    strict.tools.as_mut().unwrap()[0]["function"]["strict"] = true.into();
    for (name, call) in CALLS {
        let replies = [
            call.replace("DAYS", "3"),
            call.replace("DAYS", "true"),
            answer(name, "It is < 0."),
            answer(name, r#"{"cold": true}"#),
        ];
        let allowed = |chat, choice, own| {
            let held = Held::new(speaker(name), chat, choice, own);
            replies.each_ref().map(|reply| held.allows(reply))
        };
        let (chat, own) = (question(), Some(Grammar::json_object()));
        assert_eq!(
            allowed(&chat, ToolChoice::Required, None),
            [true, false, false, false],
            "{name}"
        );
        assert_eq!(allowed(&chat, ToolChoice::Named("now".into()), None), [false; 4], "{name}");
        assert_eq!(allowed(&strict, ToolChoice::Auto, None)[..3], [true, false, true], "{name}");
        // Llama's calls are JSON objects like any other.
        assert_eq!(
            allowed(&chat, ToolChoice::Auto, own),
            [true, name == "llama", false, true],
            "{name}"
        );
    }
}

#[test]
fn whatever_a_forced_reply_says_is_read_as_a_call_that_fits() {
    for (name, _) in CALLS {
        let held = Held::new(speaker(name), &question(), ToolChoice::Named("weather".into()), None);
        for seed in 0..4 {
            let read = held.ramble(seed);
            assert_eq!(
                (&read[0], &read[1][0][0], &read[1][1]),
                (&json!(""), &json!("weather"), &Value::Null),
                "{name}: {read}"
            );
            let arguments = read[1][0][1].as_object().unwrap();
            let fits = |(key, value): (&String, &Value)| match key.as_str() {
                "city" => value.is_string(),
                "days" => value.is_number(),
                "metric" => value.is_boolean(),
                "note" => value.is_string() || value.is_null(),
                key => key == "hours" && value.is_array(),
            };
            assert!(arguments.contains_key("city") && arguments.iter().all(fits), "{name}: {read}");
        }
    }
}

#[test]
fn an_answer_of_a_set_form_can_follow_a_thought() {
    let mut chat = question();
    chat.tools = None;
    let held = |name, end: &str| {
        let own = Grammar::regex("yes|no").ok();
        Held::new(family(name, &format!("{PLAIN}{end}")), &chat, ToolChoice::Auto, own)
    };
    let (free, open, closed) =
        (held("qwen", ""), held("qwen", "<think>"), held("qwen", "<think></think>"));
    let replies = ["<think>Hm.</think>\n\nyes", "Hm.</think>no", "yes", "maybe"];
    assert_eq!(replies.map(|it| free.allows(it)), [true, false, true, false]);
    assert_eq!(replies.map(|it| open.allows(it)), [true, true, false, false]);
    assert_eq!(replies.map(|it| closed.allows(it)), [false, false, true, false]);
    assert!(held("gemma", "").allows("<|channel>thought\nHm.<channel|>no"));
    let harmony = held("harmony", "");
    assert!(harmony.allows(&answer("harmony", "no")) && !harmony.allows("no"));
}

#[test]
fn an_answer_in_json_is_not_taken_for_a_call() {
    let held =
        Held::new(speaker("qwen"), &question(), ToolChoice::Auto, Some(Grammar::json_object()));
    let answer = r#"{"name": "now"}"#;
    assert_eq!(read(&held.model, &held.parser, answer), json!(["", answer, []]));
}

#[test]
fn a_call_is_checked_against_all_of_its_schema_only_if_its_tool_is_strict() {
    for (name, call) in CALLS {
        for is_strict in [false, true] {
            let mut chat = question();
            let tool = &mut chat.tools.as_mut().unwrap()[0]["function"];
            tool["strict"] = is_strict.into();
            tool["parameters"]["properties"]["days"]["not"] = json!({"const": 13});
            let held = Held::new(speaker(name), &chat, ToolChoice::Required, None);
            assert!(held.allows(&call.replace("DAYS", "13")), "{name}");
            let check = |days| {
                let arguments = json!({"city": "A", "days": days});
                held.matcher.check_call(&ToolCall::new("id", "weather", arguments))
            };
            assert_eq!(check(3), Ok(()));
            let names_it = |cause: &str| cause.contains("`weather`") && cause.contains("/days");
            let is_broken = matches!(check(13), Err(GrammarError::Broken(it)) if names_it(&it));
            assert_eq!(is_broken, is_strict, "{name}");
        }
    }
}

#[test]
fn a_large_integer_in_a_tools_schema_is_kept_whole() {
    for (name, call) in CALLS {
        let mut chat = question();
        let days = json!({"type": "integer", "enum": [9_007_199_254_740_993_u64]});
        chat.tools.as_mut().unwrap()[0]["function"]["parameters"]["properties"]["days"] = days;
        let held = Held::new(speaker(name), &chat, ToolChoice::Required, None);
        let allows = |days| held.allows(&call.replace("DAYS", days));
        assert!(allows("9007199254740993") && !allows("9007199254740992"), "{name}");
    }
}

#[test]
fn sixty_ordinary_tools_compile_in_the_servers_memory() {
    let tool = |number| {
        let kinds = [
            json!({"type": "string"}),
            json!({"type": "integer", "minimum": 1, "maximum": 100 + number}),
            json!({"type": "string", "enum": ["open", "closed", "all"]}),
            json!({"type": "array", "items": {"type": "string"}}),
            json!({"type": "boolean"}),
            json!({"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}),
            json!({"type": "string"}),
            json!({"type": "number"}),
        ];
        let properties = kinds.into_iter().enumerate().map(|(place, mut schema)| {
            schema["description"] = "What this parameter is for. ".repeat(20).into();
            (format!("parameter_{number}_{place}"), schema)
        });
        let parameters = json!({"type": "object", "properties": properties.collect::<Value>()});
        let name = format!("tool_{number}");
        json!({"type": "function", "function": {"name": name, "parameters": parameters, "strict": number % 2 == 0}})
    };
    for (name, call) in CALLS {
        let mut chat = question();
        chat.tools.as_mut().unwrap().extend((0..60).map(tool));
        let held = Held::new(speaker(name), &chat, ToolChoice::Required, None);
        assert!(held.allows(&call.replace("DAYS", "3")), "{name}");
    }
}
