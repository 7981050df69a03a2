//! The kinds of tool that a client runs itself, each as a function that a template can offer.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::commands::serve::api::tools::Tools;

/// The original declaration of a custom or namespaced tool, which the model sees as a plain
/// function.
pub struct Declared {
    pub namespace: Option<String>,
    pub name: String,
    /// Whether it takes free text, which the model gives as the argument `input`.
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Functions {
    pub all: Vec<Value>,
    /// By the name that the model knows.
    pub declared: BTreeMap<String, Declared>,
}

impl Functions {
    /// Adds some `tools`. Any other type is one that OpenAI hosts or defines, and is passed over.
    pub fn add(&mut self, tools: &[Value], namespace: Option<&str>) {
        for tool in tools {
            let (name, kind) = (tool["name"].as_str().unwrap_or_default(), tool["type"].as_str());
            let mut function = match (kind, tool["tools"].as_array()) {
                (None | Some("function"), _) => Tools::nested(tool, "parameters"),
                (Some("custom"), _) => Tools::nested(&of_custom(tool), "parameters"),
                (Some("namespace"), Some(inner)) if namespace.is_none() => {
                    self.add(inner, Some(name));
                    continue;
                }
                _ => continue,
            };
            let (known, is_custom) = (qualified(namespace, name), kind == Some("custom"));
            function["function"]["name"] = json!(known);
            self.all.push(function);
            if is_custom || namespace.is_some() {
                let (namespace, name) = (namespace.map(str::to_owned), name.to_owned());
                self.declared.insert(known, Declared { namespace, name, is_custom });
            }
        }
    }
}

/// The name that the model knows a tool by.
pub fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}__{name}"))
}

/// The model is told of any grammar that the text should follow, but is not held to it.
fn of_custom(tool: &Value) -> Value {
    let grammar =
        tool["format"]["definition"].as_str().map(|it| format!(", in this grammar:\n{it}"));
    let input = json!({ "type": "string", "description": format!("Free text{}", grammar.unwrap_or_default()) });
    let parameters = json!({
        "type": "object",
        "properties": { "input": input },
        "required": ["input"],
        "additionalProperties": false,
    });
    json!({ "name": tool["name"], "description": tool["description"], "parameters": parameters })
}
