//! Reads the config files beside a tokenizer, in which most values have several possible forms.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::json::Object;
use super::{Files, read_config, read_text};
use crate::TextError;
use crate::template::Template;
use crate::tokenizer::AddedToken;

pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
/// Where `transformers` saves the template for chats with tools, beside [`TEMPLATE`].
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// Where a model that also sees images may keep its only template.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// The special tokens, chat template, end tokens and suppressed tokens from the config files.
pub(super) struct Configs {
    pub(super) named: BTreeMap<String, String>,
    pub(super) template: Option<Template>,
    pub(super) ends: Vec<u32>,
    pub(super) suppressed: Vec<u32>,
}

impl Configs {
    /// The tokens that they list go into `added`, in place of any with the same id.
    pub(super) fn read(files: &Files, added: &mut Vec<AddedToken>) -> Result<Self, TextError> {
        let (mut named, mut template, mut ends) = (BTreeMap::new(), None, Vec::new());

        // Where both name a token, the later file wins.
        for file in ["special_tokens_map.json", TOKENIZER_CONFIG] {
            let Some(text) = read_config(files, file)? else { continue };
            let config = Object::parse(file, &text)?;
            named.extend(named_tokens(&config));
            // As a list it names nothing.
            named.extend(config.child("extra_special_tokens").iter().flat_map(named_tokens));
            let listed: BTreeMap<u32, AddedToken> =
                config.get("added_tokens_decoder")?.unwrap_or_default();
            added.retain(|token| !listed.contains_key(&token.id));
            added.extend(listed.into_iter().map(|(id, token)| AddedToken { id, ..token }));
            template =
                config.get("chat_template")?.and_then(|spec| TemplateSpec::build(spec, file));
        }
        if let Some(source) = read_text(files, TEMPLATE)? {
            let tool_use = read_text(files, TOOL_TEMPLATE)?;
            template = Template::new(TEMPLATE, Some(&source), tool_use.as_deref());
        }
        if template.is_none()
            && let Some(text) = read_config(files, PROCESSOR_TEMPLATE)?
        {
            let spec = Object::parse(PROCESSOR_TEMPLATE, &text)?.get("chat_template")?;
            template = spec.and_then(|spec| TemplateSpec::build(spec, PROCESSOR_TEMPLATE));
        }
        let mut suppressed = Vec::new();
        for file in ["config.json", "generation_config.json"] {
            let Some(text) = read_config(files, file)? else { continue };
            let config = Object::parse(file, &text)?;
            for section in [&config.child("text_config")?, &config] {
                ends.extend(section.get("eos_token_id")?.into_iter().flat_map(Ids::into_valid));
            }
            suppressed.extend(config.get("suppress_tokens")?.into_iter().flat_map(Ids::into_valid));
        }
        Ok(Self { named, template, ends, suppressed })
    }
}

/// The named special tokens, such as `bos_token`. Flags such as `add_bos_token` are skipped.
fn named_tokens(config: &Object) -> impl Iterator<Item = (String, String)> {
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
enum TemplateSpec {
    One(String),
    Listed(Vec<NamedTemplate>),
    Mapped(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl TemplateSpec {
    fn build(self, file: &'static str) -> Option<Template> {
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
