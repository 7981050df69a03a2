//! The values of the config files, each of which can be written in more than one way.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::json::Object;
use crate::template::Template;

/// `bos_token` and its like. Flags such as `add_bos_token` are not tokens, and fall out.
pub(super) fn named_tokens(config: &Object) -> impl Iterator<Item = (String, String)> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Named {
        Text(String),
        Added { content: String },
    }
    config.fields().filter(|(key, _)| key.ends_with("_token")).filter_map(|(key, value)| {
        let (Named::Text(content) | Named::Added { content }) = serde_json::from_str(value).ok()?;
        Some((key.to_owned(), content))
    })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an id or a list of ids")]
pub(super) enum Ids {
    One(i64),
    Several(Vec<i64>),
}

impl Ids {
    /// Some configs write -1 for none.
    pub(super) fn into_valid(self) -> impl Iterator<Item = u32> {
        let ids = match self {
            Self::One(id) => vec![id],
            Self::Several(ids) => ids,
        };
        ids.into_iter().filter_map(|id| id.try_into().ok())
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template or a list of named templates")]
pub(super) enum TemplateSpec {
    One(String),
    Listed(Vec<NamedTemplate>),
    Mapped(BTreeMap<String, String>),
}

#[derive(Deserialize)]
pub(super) struct NamedTemplate {
    name: String,
    template: String,
}

impl TemplateSpec {
    pub(super) fn build(self, file: &'static str) -> Option<Template> {
        let by_name = match self {
            Self::One(source) => BTreeMap::from([("default".into(), source)]),
            Self::Listed(list) => {
                list.into_iter().map(|named| (named.name, named.template)).collect()
            }
            Self::Mapped(map) => map,
        };
        let source = |name| by_name.get(name).map(String::as_str);
        Template::new(file, source("default"), source("tool_use"))
    }
}
