//! The tool call syntax of each model family, and its parser.

use serde_json::{Map, Value};

use super::section::{self, DEEPSEEK, KIMI};
use super::{Cursor, Fault, GEMMA_QUOTE, Reading, Tool, glm, xml};

/// A call's name and arguments.
pub(crate) type Call = (String, Map<String, Value>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`
    Hermes,
    /// `{"name": "f", "parameters": {"x": 1}}`
    Llama,
    /// `<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]`
    Granite,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{"x": 1}`
    Mistral,
    /// `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`
    Xml,
    /// `<|tool_call>call:f{x:1}<tool_call|>`
    Gemma,
    /// `<|tool_call_start|>[f(x=1)]<|tool_call_end|>`
    Python,
    /// `<|channel|>commentary to=functions.f<|message|>{"x": 1}`
    Harmony,
    /// `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`
    Glm,
    /// `<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": 1}<｜tool▁call▁end｜>`, in a section
    DeepSeek,
    /// The same with `function<｜tool▁sep｜>f`, and then the arguments in a code block
    DeepSeekFenced,
    /// `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"x": 1}<|tool_call_end|>`, in a
    /// section
    Kimi,
    /// `<TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>`
    Nemotron,
}

impl CallFormat {
    /// Detects the format from the markers that appear in a chat template.
    pub(crate) fn of(mentions: impl Fn(&str) -> bool) -> Self {
        let signs: [(&[&str], Self); 15] = [
            (&["<|channel|>", "<|message|>"], Self::Harmony),
            (&["<|tool_call>"], Self::Gemma),
            (&["<function=", "<parameter="], Self::Xml),
            (&["<tool_call>", glm::KEY], Self::Glm),
            (&[DEEPSEEK.separator, "```json"], Self::DeepSeekFenced),
            (&[DEEPSEEK.separator], Self::DeepSeek),
            (&[KIMI.separator], Self::Kimi),
            (&["<TOOLCALL>"], Self::Nemotron),
            (&["[TOOL_CALLS]", "[ARGS]"], Self::Mistral),
            (&["[TOOL_CALLS]"], Self::MistralList),
            (&["<|tool_call_start|>"], Self::Python),
            (&["<|tool_list_start|>"], Self::Python),
            (&["List of tools: ["], Self::Python),
            (&["<|tool_call|>"], Self::Granite),
            (&["<|start_header_id|>", "ipython"], Self::Llama),
        ];
        let found = signs.into_iter().find(|(texts, _)| texts.iter().all(|text| mentions(text)));
        found.map_or(Self::Hermes, |(_, format)| format)
    }

    pub(crate) fn is_deepseek(self) -> bool {
        matches!(self, Self::DeepSeek | Self::DeepSeekFenced)
    }

    /// The markers that open a call. The first is canonical, but models write the others too.
    pub(crate) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Glm => &["<tool_call>"],
            Self::Llama => &["<|python_tag|>"],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::MistralList | Self::Mistral => &["[TOOL_CALLS]"],
            Self::Xml => &["<tool_call>", "<function="],
            Self::Gemma => &["<|tool_call>"],
            Self::Python => &["<|tool_call_start|>"],
            Self::DeepSeek | Self::DeepSeekFenced => &DEEPSEEK.openers,
            Self::Kimi => &KIMI.openers,
            Self::Nemotron => &["<TOOLCALL>"],
            Self::Harmony => &[],
        }
    }

    /// The markers that may follow a call, which the parser skips.
    pub(crate) fn closers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Granite | Self::Xml => &["</tool_call>", "]"],
            Self::Llama | Self::MistralList | Self::Mistral => &["]"],
            Self::Gemma => &["<tool_call|>"],
            Self::Python => &["<|tool_call_end|>", "]"],
            Self::Glm => &["</tool_call>"],
            Self::DeepSeek | Self::DeepSeekFenced => &DEEPSEEK.closers,
            Self::Kimi => &KIMI.closers,
            Self::Nemotron => &["</TOOLCALL>", "]"],
            Self::Harmony => &[],
        }
    }

    /// All the format's markers that may be control tokens.
    pub(crate) fn markers(self) -> impl Iterator<Item = &'static str> {
        let inner: &[_] = match self {
            Self::MistralList | Self::Mistral => &["[CALL_ID]", "[ARGS]"],
            Self::Gemma => &[GEMMA_QUOTE],
            Self::Glm => &[glm::KEY, glm::KEY_END, glm::VALUE, glm::VALUE_END],
            Self::DeepSeek | Self::DeepSeekFenced => std::slice::from_ref(&DEEPSEEK.separator),
            Self::Kimi => std::slice::from_ref(&KIMI.separator),
            _ => &[],
        };
        [self.openers(), self.closers(), inner].into_iter().flatten().copied()
    }

    /// Reads the call that follows an opener. Of a list, that is the first. `is_last` says that the
    /// reply ends where the cursor's text does.
    pub(crate) fn read(self, cursor: &mut Cursor, tools: &[Tool], is_last: bool) -> Reading<Call> {
        cursor.eat("[")?;
        self.read_item(cursor, tools, is_last)
    }

    /// Reads a call without an opener that follows another call.
    pub(crate) fn read_next(
        self,
        cursor: &mut Cursor,
        tools: &[Tool],
        is_last: bool,
    ) -> Reading<Call> {
        if cursor.eat_any(&[",", ";"])? {
            self.read_item(cursor, tools, is_last)
        } else {
            json(cursor)
        }
    }

    /// Reads `text` from its first opener, if it is nothing but calls up to the end of the reply.
    pub(crate) fn read_to_end(
        self,
        text: &str,
        tools: &[Tool],
        is_last: bool,
    ) -> Reading<Vec<Call>> {
        let (mut cursor, mut calls) = (Cursor(text), Vec::new());
        while !(is_last && cursor.0.trim().is_empty()) {
            if cursor.eat_any(self.openers())? {
                calls.push(self.read(&mut cursor, tools, is_last)?);
            } else if !cursor.eat_any(self.closers())? {
                calls.push(self.read_next(&mut cursor, tools, is_last)?);
            }
        }
        Ok(calls)
    }

    /// Reads an unmarked JSON call, which counts as a call only if it names one of `tools`.
    pub(crate) fn read_bare(cursor: &mut Cursor, tools: &[Tool]) -> Reading<Call> {
        cursor.eat("[")?;
        // An answer in JSON is held back no further than its first key.
        let mut ahead = *cursor;
        ahead.expect("{")?;
        let keys = ["\"name\"", "\"arguments\"", "\"parameters\"", "\"type\"", "\"function\""];
        let call = if ahead.sees(&keys)? { json(cursor)? } else { return Err(Fault::Wrong) };
        if tools.iter().any(|tool| tool.name == call.0) { Ok(call) } else { Err(Fault::Wrong) }
    }

    fn read_item(self, cursor: &mut Cursor, tools: &[Tool], is_last: bool) -> Reading<Call> {
        if cursor.sees(&["{"])? {
            return json(cursor);
        }
        match self {
            Self::MistralList | Self::Mistral => {
                let name = cursor.word()?;
                if cursor.eat("[CALL_ID]")? {
                    cursor.word()?;
                }
                cursor.eat("[ARGS]")?;
                Ok((name.into(), cursor.object()?))
            }
            Self::Xml => xml::read(cursor, tools, is_last),
            Self::Gemma => {
                cursor.expect("call:")?;
                Ok((cursor.word()?.into(), cursor.object()?))
            }
            Self::Python => Ok((cursor.word()?.into(), cursor.keywords()?)),
            Self::Glm => glm::read(cursor, tools),
            Self::DeepSeek | Self::DeepSeekFenced => section::read_deepseek(cursor, is_last),
            Self::Kimi => section::read_kimi(cursor),
            Self::Hermes | Self::Llama | Self::Granite | Self::Harmony | Self::Nemotron => {
                Err(Fault::Wrong)
            }
        }
    }
}

fn json(cursor: &mut Cursor) -> Reading<Call> {
    let mut call = cursor.object()?;
    if let Some(Value::Object(function)) = call.get_mut("function") {
        call = std::mem::take(function);
    }
    let Some(Value::String(name)) = call.remove("name") else { return Err(Fault::Wrong) };
    let arguments = match call.remove("arguments").or_else(|| call.remove("parameters")) {
        Some(Value::Object(arguments)) => arguments,
        Some(Value::String(text)) => serde_json::from_str(&text).map_err(|_| Fault::Wrong)?,
        // Any other key may be a misplaced argument.
        None | Some(Value::Null) if call.keys().all(|key| key == "id" || key == "type") => {
            Map::new()
        }
        _ => return Err(Fault::Wrong),
    };
    Ok((name, arguments))
}
