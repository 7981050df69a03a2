//! Chat templates, run by `minijinja` in the surroundings that `transformers` gives them.
//!
//! Only the source is kept. Compiling takes under a millisecond and happens once for each prompt,
//! so between prompts a template holds no memory, and a broken one does not stop raw generation.

mod arguments;
mod filters;
mod markup;
mod printing;
mod python;
mod quoting;
mod strings;
mod tojson;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::time::SystemTime;

use jiff::tz::TimeZone;
use minijinja::value::Serde;
use minijinja::{Error, ErrorKind};
pub(crate) use quoting::{Quoted, Quoter};
use serde_json::{Map, Value};

use crate::reasoning::Reasoning;
use crate::{Chat, Message, TextError};

/// A unit of fuel is an instruction, or 64 bytes made or scanned.
const BASE_FUEL: u64 = 200_000;
/// Templates that append to one string copy the whole of it for each message.
const FUEL_PER_INPUT_BYTE: u64 = 64;
/// Others look through all the messages for each of them.
const FUEL_PER_MESSAGE_PAIR: u64 = 32;

/// A last change to a template's variables, once their text has been quoted.
pub(crate) type Amend<'a> = &'a dyn Fn(&mut Map<String, Value>);

#[derive(Debug)]
pub(crate) struct Template {
    file: &'static str,
    default: Option<Box<str>>,
    /// Used in its place for a chat with tools.
    tool_use: Option<Box<str>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl Template {
    pub(crate) fn new(
        file: &'static str,
        default: Option<&str>,
        tool_use: Option<&str>,
    ) -> Option<Self> {
        let [default, tool_use] = [default, tool_use]
            .map(|source| source.filter(|source| !source.is_empty()).map(python::adapt_source));
        (default.is_some() || tool_use.is_some()).then_some(Self { file, default, tool_use })
    }

    /// Renders `chat`, and reports where `quoter` found control tokens in what the chat supplied.
    /// Those that `amend` then adds to the template's variables are real.
    pub(crate) fn render(
        &self,
        chat: &Chat,
        named_tokens: &BTreeMap<String, String>,
        reasoning: &Reasoning,
        quoter: &Quoter,
        amend: Amend,
    ) -> Result<Quoted, TextError> {
        let source = chat.tools.as_ref().and(self.tool_use.as_ref()).or(self.default.as_ref());
        let source = source.ok_or(TextError::NoTemplate)?;

        let mut context = Map::from_iter([("documents".to_owned(), Value::Null)]);
        context.extend(chat.variables.clone());
        context.insert("tools".into(), chat.tools.clone().into());
        context.insert("add_generation_prompt".into(), chat.add_generation_prompt.into());
        let mut input_bytes = 0;
        for (name, value) in &mut context {
            // A caller who overrides `eos_token` means the token.
            if !named_tokens.contains_key(name) {
                input_bytes += quoter.mark(value);
            }
        }
        let mut messages = Vec::new();
        for message in &chat.messages {
            let mut json = message_to_json(message, reasoning);
            input_bytes += quoter.mark(&mut json);
            if let ("assistant", Some(Value::String(reply))) =
                (&*message.role, json.get_mut("content"))
            {
                quoter.unmark_brackets(reply);
            }
            messages.push(json);
        }
        let pairs = (messages.len() as u64).saturating_pow(2);
        let fuel = (BASE_FUEL + FUEL_PER_INPUT_BYTE * input_bytes as u64)
            .saturating_add(FUEL_PER_MESSAGE_PAIR.saturating_mul(pairs));
        context.insert("messages".into(), messages.into());
        amend(&mut context);
        for (name, token) in named_tokens {
            context.entry(name).or_insert_with(|| token.as_str().into());
        }

        let clock = chat.clock;
        let rendered = python::environment().and_then(|mut environment| {
            environment.set_fuel(Some(fuel));
            environment.add_function("raise_exception", raise_exception);
            environment.add_function("strftime_now", move |format: &str| strftime(clock, format));
            environment.render_named_str("template", source, Serde(&context))
        });
        rendered.map(|text| Quoted::unmark(&text)).map_err(|error| self.explain(&error))
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        [&self.default, &self.tool_use].into_iter().flatten().any(|source| source.contains(text))
    }

    pub(crate) fn source_bytes(&self) -> usize {
        [&self.default, &self.tool_use].into_iter().flatten().map(|source| source.len()).sum()
    }

    fn explain(&self, error: &Error) -> TextError {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        match causes.find_map(|cause| cause.downcast_ref()) {
            Some(Raised(reason)) => TextError::ChatRejected { reason: Quoted::unmark(reason).text },
            None => TextError::Template { file: self.file, cause: error.to_string() },
        }
    }
}

/// As `transformers` does, drops null fields and offers reasoning under both of its usual names.
fn message_to_json(message: &Message, reasoning: &Reasoning) -> Value {
    let mut fields = Map::from_iter([("role".to_owned(), message.role.as_str().into())]);
    fields.insert("content".into(), message.content.clone().into());
    fields.extend(message.fields.clone());
    fields.retain(|_, value| !value.is_null());
    if message.role == "assistant" {
        reasoning.separate(&mut fields);
    }
    let reasoning =
        ["reasoning_content", "thinking", "reasoning"].iter().find_map(|&name| fields.get(name));
    if let Some(reasoning) = reasoning.cloned() {
        fields.entry("thinking").or_insert_with(|| reasoning.clone());
        fields.insert("reasoning_content".into(), reasoning);
    }
    fields.into()
}

fn raise_exception(reason: String) -> Result<String, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(reason)))
}

fn strftime(clock: Option<SystemTime>, format: &str) -> Result<String, Error> {
    let (time, zone) = match clock {
        Some(time) => (time, TimeZone::UTC),
        None => (SystemTime::now(), TimeZone::system()),
    };
    // Python's clock has no zone to show.
    let parts: Vec<_> =
        format.split("%%").map(|it| it.replace("%Z", "").replace("%z", "")).collect();
    let format = parts.join("%%");
    jiff::Timestamp::try_from(time)
        .and_then(|time| jiff::fmt::strtime::format(&format, &time.to_zoned_datetime(zone)))
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, format!("strftime_now: {error}")))
}
