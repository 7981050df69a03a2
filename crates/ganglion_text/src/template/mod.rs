//! Renders chat templates with `minijinja`, in an environment that matches that of `transformers`.
//!
//! Only the source is kept. Compiling takes under a millisecond and happens once for each prompt,
//! so between prompts a template holds no memory, and a broken one does not stop raw generation.

mod arguments;
mod captures;
mod filters;
mod growth;
mod limits;
mod markup;
mod measuring;
mod memory;
mod operands;
mod output;
mod printing;
mod python;
mod quoting;
mod strings;
mod tags;
mod tojson;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::time::SystemTime;

use jiff::tz::TimeZone;
use limits::{ChatSize, MAX_SOURCE_BYTES};
use memory::Meter;
use minijinja::value::Serde;
use minijinja::{Error, ErrorKind};
use output::Output;
pub(crate) use quoting::{Quoted, Quoter};
use serde_json::{Map, Value};

use crate::chat::THOUGHT_FIELDS;
use crate::reasoning::Reasoning;
use crate::{Chat, Message, TextError};

/// A field of a few bytes can be padded to hundreds.
const MAX_TIME_FORMAT_BYTES: usize = 256;

/// A last change to a template's variables, once their text has been quoted.
pub(crate) type Amend<'a> = &'a dyn Fn(&mut Map<String, Value>);

/// A source that is ready to compile, or a description of the limit that it exceeds.
type Source = Result<Box<str>, String>;

#[derive(Debug)]
pub(crate) struct Template {
    file: &'static str,
    default: Option<Source>,
    /// Used in its place for a chat with tools.
    tool_use: Option<Source>,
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
            .map(|source| source.filter(|source| !source.is_empty()).map(prepare));
        (default.is_some() || tool_use.is_some()).then_some(Self { file, default, tool_use })
    }

    /// Renders `chat` in at most `memory` bytes. The result records where `quoter` found control
    /// tokens in the chat's own text, so that they are encoded as plain text. Control tokens that
    /// `amend` adds to the template's variables are encoded as real ones.
    pub(crate) fn render(
        &self,
        chat: &Chat,
        named_tokens: &BTreeMap<String, String>,
        reasoning: &Reasoning,
        quoter: &Quoter,
        amend: Amend,
        memory: usize,
    ) -> Result<Quoted, TextError> {
        let source = chat.tools.as_ref().and(self.tool_use.as_ref()).or(self.default.as_ref());
        let source = source.ok_or(TextError::NoTemplate)?.as_ref();
        let source = source.map_err(|limit| self.fail(limit))?;

        let mut context = Map::from_iter([("documents".to_owned(), Value::Null)]);
        context.extend(chat.variables.clone());
        context.insert("tools".into(), chat.tools.clone().into());
        context.insert("add_generation_prompt".into(), chat.opens_turn().into());
        let mut size = ChatSize { messages: chat.messages.len(), ..ChatSize::default() };
        for (name, value) in &mut context {
            // A caller who overrides `eos_token` means the token.
            if !named_tokens.contains_key(name) {
                size.bytes += quoter.mark(value);
            }
        }
        let mut messages = Vec::new();
        for message in &chat.messages {
            let mut json = message_to_json(message, reasoning);
            size.bytes += quoter.mark(&mut json);
            size.text_bytes += json["content"].as_str().map_or(0, str::len);
            if let ("assistant", Some(Value::String(reply))) =
                (&*message.role, json.get_mut("content"))
            {
                quoter.unmark_brackets(reply);
            }
            messages.push(json);
        }
        context.insert("messages".into(), messages.into());
        amend(&mut context);
        for (name, token) in named_tokens {
            context.entry(name).or_insert_with(|| token.as_str().into());
        }

        // Quoting may have made it larger, and it is about to be copied once more.
        if size.bytes > memory / 2 {
            return Err(TextError::OutOfMemory { bytes: memory });
        }
        let variables = minijinja::Value::from(Serde(&context));
        drop(context);
        Ok(Quoted::unmark(&self.run(source, variables, chat.clock, &size, memory)?))
    }

    fn run(
        &self,
        source: &str,
        variables: minijinja::Value,
        clock: Option<SystemTime>,
        size: &ChatSize,
        memory: usize,
    ) -> Result<String, TextError> {
        let mut environment = python::environment().map_err(|error| self.fail(error))?;
        environment.set_fuel(Some(size.fuel()));
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", move |format: &str| strftime(clock, format));
        let (meter, limit) = (Meter::add_to(&mut environment, memory), size.output_bytes());
        let mut output = Output { bytes: Vec::new(), limit, is_past_limit: false, meter: &meter };
        let rendered = environment
            .template_from_named_str("template", source)
            .and_then(|template| template.render_captured_to(variables, &mut output).map(drop));
        match rendered {
            Ok(()) => String::from_utf8(output.bytes).map_err(|error| self.fail(error)),
            Err(_) if meter.is_exceeded() => Err(TextError::OutOfMemory { bytes: memory }),
            Err(_) if output.is_past_limit => {
                Err(self
                    .fail(format_args!("it wrote more than this chat's limit of {limit} bytes")))
            }
            Err(error) => Err(self.explain(&error, size)),
        }
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.sources().any(|source| source.contains(text))
    }

    pub(crate) fn source_bytes(&self) -> usize {
        self.sources().map(str::len).sum()
    }

    fn sources(&self) -> impl Iterator<Item = &str> {
        [&self.default, &self.tool_use].into_iter().flatten().flat_map(Result::as_deref)
    }

    fn explain(&self, error: &Error, size: &ChatSize) -> TextError {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        match causes.find_map(|cause| cause.downcast_ref()) {
            Some(Raised(reason)) => TextError::ChatRejected { reason: Quoted::unmark(reason).text },
            None if error.kind() == ErrorKind::OutOfFuel => {
                self.fail(format_args!("{error}, past this chat's limit of {} steps", size.fuel()))
            }
            None => self.fail(error),
        }
    }

    fn fail(&self, cause: impl ToString) -> TextError {
        TextError::Template { file: self.file, cause: cause.to_string() }
    }
}

fn prepare(source: &str) -> Source {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("it is over {} KiB long", MAX_SOURCE_BYTES >> 10));
    }
    limits::guard(&python::adapt_source(source))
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
    let reasoning = THOUGHT_FIELDS.iter().find_map(|&name| fields.get(name));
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
    let refuse = |cause| Error::new(ErrorKind::InvalidOperation, format!("strftime_now: {cause}"));
    if format.len() > MAX_TIME_FORMAT_BYTES {
        return Err(refuse(format!("its format is over {MAX_TIME_FORMAT_BYTES} bytes long")));
    }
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
        .map_err(|error| refuse(error.to_string()))
}
