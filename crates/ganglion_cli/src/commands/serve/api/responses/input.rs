//! A request's items, and those that it names in the store, as messages.

use bevy_ganglion::Message;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{functions::qualified, store::Stored};
use crate::commands::serve::{
    api::{
        RequestContext,
        turns::{Turns, result_of, string, text_of},
    },
    error::{ApiError, Result},
};

const PREVIOUS: &str = "previous_response_id";

/// The whole history, without the instructions.
pub fn read(asked: &RequestContext) -> Result<Vec<Message>> {
    let (fields, mut turns) = (&asked.fields, Turns::default());
    let mut reader = Reader { asked, bytes: fields.len() };
    if let Some(id) = fields.get::<String>(PREVIOUS)? {
        let previous =
            reader.find(PREVIOUS, &id).map_err(|it| it.code("previous_response_not_found"))?;
        turns.0 = reader.parse(&previous.history)?;
        for item in previous.items.iter() {
            add(&reader.parse(item)?, &mut turns).map_err(ApiError::internal)?;
        }
    }
    let items = match fields.get("input")? {
        Some(Value::Array(items)) => items,
        Some(Value::String(text)) => {
            turns.say("user", text);
            Vec::new()
        }
        Some(_) => {
            return Err(ApiError::invalid("input", "it must be a string or a list of items"));
        }
        None => Vec::new(),
    };
    for (index, mut item) in items.into_iter().enumerate() {
        let name = format!("input[{index}]");
        if item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null() {
            item = reader
                .item(&name, string(&item, "id").map_err(|it| ApiError::invalid(&name, it))?)?;
        }
        add(&item, &mut turns).map_err(|problem| ApiError::invalid(name, problem))?;
    }
    Ok(turns.0)
}

fn add(item: &Value, turns: &mut Turns) -> Result<(), String> {
    match item["type"].as_str().unwrap_or("message") {
        "message" => turns.say(string(item, "role")?, text_of(&item["content"])?),
        "reasoning" => {
            let whole = text_of(&item["content"])?;
            turns.think(&if whole.is_empty() { text_of(&item["summary"])? } else { whole });
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let name = qualified(item["namespace"].as_str(), string(item, "name")?);
            let custom = (kind != "function_call").then(|| json!({ "input": item["input"] }));
            turns.call(
                string(item, "call_id")?,
                &name,
                custom.as_ref().unwrap_or(&item["arguments"]),
            );
        }
        "function_call_output" | "custom_tool_call_output" => {
            turns.answer(string(item, "call_id")?, result_of(&item["output"])?);
        }
        // Skip the calls and outputs of hosted tools, which another server ran.
        kind if kind.ends_with("_call") || kind.ends_with("_call_output") => {}
        kind => return Err(format!("this server does not read items of the type `{kind}`")),
    }
    Ok(())
}

/// Reads stored responses, and counts their size against the limit on the request's body.
struct Reader<'a> {
    asked: &'a RequestContext<'a>,
    bytes: usize,
}

impl Reader<'_> {
    fn find(&self, field: &str, id: &str) -> Result<Stored> {
        let found = self.asked.server.store.find(&self.asked.client, id);
        found.ok_or_else(|| ApiError::invalid(field, Stored::missing(id)))
    }

    fn item(&mut self, field: &str, id: &str) -> Result<Value> {
        let items = self.find(field, id)?.items;
        let item = id.rsplit('_').next().and_then(|index| items.get(index.parse::<usize>().ok()?));
        self.parse(item.ok_or_else(|| ApiError::invalid(field, Stored::missing(id)))?)
    }

    fn parse<T: DeserializeOwned>(&mut self, json: &str) -> Result<T> {
        self.bytes += json.len();
        self.asked.server.capacity.limits.check_body(self.bytes as u64)?;
        self.asked.fields.count_values_of(json)?;
        serde_json::from_str(json).map_err(ApiError::internal)
    }
}
