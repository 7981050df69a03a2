//! Writes out the tools, calls and results that a template would ignore.
//!
//! This edits the template's variables after control tokens in the chat's own text have been marked
//! as plain text. Only the markup that is added here can therefore become a control token.

use serde_json::{Map, Value, json};

use super::Dialect;
use crate::calls::CallFormat;
use crate::calls::section::{DEEPSEEK, Section};

pub(super) const NO_THINK: &str = "/no_think";

/// Granite's template says how to call a tool only if the chat has no system message.
const GRANITE_ADVICE: &str = "You have access to the following tools. When a tool is needed to \
                              answer the user, respond with <|tool_call|> followed by a JSON list \
                              of the tools used.";

/// Which message describes the tools, if the template does not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    System,
    User,
}

pub(super) fn amend(context: &mut Map<String, Value>, dialect: &Dialect, place: Place) {
    let tools = context.get("tools").and_then(Value::as_array).cloned();
    let is_thinking_off = context.get(dialect.switch).is_some_and(|thinks| thinks == false);
    let Some(Value::Array(messages)) = context.get_mut("messages") else { return };
    if dialect.has_switch_in_text && is_thinking_off {
        match messages.first_mut().filter(|first| first["role"] == "system") {
            Some(first) => append(first, " ", NO_THINK),
            None => messages.insert(0, json!({"role": "system", "content": NO_THINK})),
        }
    }
    if tools.is_none() && messages.iter().all(|message| message["tool_calls"].is_null()) {
        return;
    }
    for message in messages.iter_mut() {
        match dialect.writes_calls {
            true => reshape_calls(message, dialect),
            false => spell_calls(message, dialect.format),
        }
    }
    if !dialect.writes_tools {
        if !dialect.writes_calls {
            results_as_user_turns(messages);
        }
        if let Some(tools) = tools {
            describe(&tools, messages, dialect.format, place);
        }
    } else if dialect.nests_results {
        nest_results(messages);
    } else if dialect.format == CallFormat::Granite {
        for message in messages.iter_mut().filter(|message| message["role"] == "tool") {
            message["role"] = "tool_response".into();
        }
        if let Some(first) = messages.first_mut().filter(|first| first["role"] == "system")
            && tools.is_some()
        {
            append(first, " ", GRANITE_ADVICE);
        }
    }
}

fn reshape_calls(message: &mut Value, dialect: &Dialect) {
    let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { return };
    if dialect.wants_arguments_as_text {
        for arguments in calls.iter_mut().filter_map(|it| it.pointer_mut("/function/arguments")) {
            *arguments = dumps(arguments).into();
        }
    }
    if dialect.wants_null_beside_calls && text_of(message).trim().is_empty() {
        message["content"] = Value::Null;
    }
}

fn spell_calls(message: &mut Value, format: CallFormat) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    let Some(Value::Array(calls)) = calls else { return };
    let joined = |spell: fn(&Value) -> String, separator| {
        calls.iter().map(|call| spell(&call["function"])).collect::<Vec<_>>().join(separator)
    };
    let (gap, text) = match format {
        CallFormat::Granite => ("", format!("<|tool_call|>[{}]", joined(dumps, ", "))),
        CallFormat::Python => {
            ("", format!("<|tool_call_start|>[{}]<|tool_call_end|>", joined(python, ", ")))
        }
        _ => ("\n", joined(hermes_call, "\n")),
    };
    append(message, gap, &text);
}

/// A run of results becomes one turn, so that roles still alternate.
fn results_as_user_turns(messages: &mut Vec<Value>) {
    for message in messages.iter_mut().filter(|message| message["role"] == "tool") {
        let result = format!("<tool_response>\n{}\n</tool_response>", text_of(message));
        message["content"] = result.into();
    }
    messages.dedup_by(|next, first| {
        let joins = first["role"] == "tool" && (next["role"] == "tool" || next["role"] == "user");
        if joins {
            append(first, "\n", text_of(next));
        }
        joins
    });
    for message in messages.iter_mut().filter(|message| message["role"] == "tool") {
        message["role"] = "user".into();
    }
}

fn nest_results(messages: &mut Vec<Value>) {
    messages.dedup_by(|next, caller| {
        let nests = next["role"] == "tool" && caller["role"] == "assistant";
        if nests {
            let mut results = caller["tool_responses"].as_array().cloned().unwrap_or_default();
            results.push(json!({"name": next["name"], "response": next["content"]}));
            caller["tool_responses"] = results.into();
        }
        nests
    });
}

fn describe(tools: &[Value], messages: &mut Vec<Value>, format: CallFormat, place: Place) {
    let tools = tools.iter().map(dumps).collect::<Vec<_>>().join("\n");
    let description = format!(
        "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n\
         To call one, write its name and arguments as JSON, in this form:\n{}",
        call_form(format)
    );
    let role = if place == Place::System { "system" } else { "user" };
    match messages.iter_mut().find(|message| message["role"] == role) {
        Some(message) if place == Place::System => append(message, "\n\n", &description),
        Some(message) => {
            message["content"] = format!("{description}\n\n{}", text_of(message)).into();
        }
        None => messages.insert(0, json!({"role": role, "content": description})),
    }
}

fn call_form(format: CallFormat) -> String {
    let (name, arguments) = ("<function-name>", "<args-json-object>");
    let Section { openers: [open, begin], closers: [close, end], separator } = &DEEPSEEK;
    let call = match format {
        CallFormat::DeepSeek => format!("{name}{separator}{arguments}"),
        CallFormat::DeepSeekFenced => {
            format!("function{separator}{name}\n```json\n{arguments}\n```")
        }
        _ => {
            return format!(
                "<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>"
            );
        }
    };
    format!("{open}{begin}{call}{end}{close}")
}

fn text_of(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn append(message: &mut Value, gap: &str, text: &str) {
    let before = text_of(message);
    message["content"] = [before, if before.is_empty() { "" } else { gap }, text].concat().into();
}

pub(super) fn hermes_call(function: &Value) -> String {
    format!("<tool_call>\n{}\n</tool_call>", dumps(function))
}

fn python(function: &Value) -> String {
    let keyword = |(key, value): (&String, &Value)| match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(true) => format!("{key}=True"),
        Value::Bool(false) => format!("{key}=False"),
        _ => format!("{key}={}", dumps(value)),
    };
    let arguments = function["arguments"].as_object().into_iter().flatten().map(keyword);
    let name = function["name"].as_str().unwrap_or_default();
    format!("{name}({})", arguments.collect::<Vec<_>>().join(", "))
}

/// JSON with Python's spaces, which is what models were trained on.
pub(super) fn dumps(value: &Value) -> String {
    let member = |(key, value): (&String, _)| format!("{}: {}", json!(key), dumps(value));
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(dumps)).join(", ")),
        Value::Object(map) => format!("{{{}}}", Vec::from_iter(map.iter().map(member)).join(", ")),
        _ => value.to_string(),
    }
}
