//! The chat template of a checkpoint that has only `tekken.json`, whose chats `mistral_common` encodes
//! in code.
//!
//! A model's chat format is detected from the markers in its template. Each version therefore gets
//! only the macros with its own markers, followed by the shared `turns.jinja`.

use super::special_id;
use crate::TextError;
use crate::load::TEKKEN;
use crate::template::Template;
use crate::tokenizer::Vocabulary;

const TURNS: &str = include_str!("turns.jinja");

const ARGUMENTS: &str = r"{%- macro write_arguments(call) -%}
    {{- (call.function.arguments or {}) | json_or_text | tojson -}}
{%- endmacro -%}";

const LISTED_CALLS: &str = r#"{%- macro write_calls(calls) -%}
    {{- '[TOOL_CALLS][' -}}
    {%- for call in calls -%}
        {{- '{"name": ' ~ call.function.name | tojson ~ ', "arguments": ' ~ write_arguments(call) -}}
        {{- ', "id": ' ~ call.id | tojson if call.id else '' -}}
        {{- '}]' if loop.last else '}, ' -}}
    {%- endfor -%}
{%- endmacro -%}"#;

const MARKED_CALLS: &str = r"{%- macro write_calls(calls) -%}
    {%- for call in calls -%}
        {{- '[TOOL_CALLS]' ~ call.function.name -}}
        {{- '[CALL_ID]' ~ call.id if version == 11 and call.id else '' -}}
        {{- '[ARGS]' ~ write_arguments(call) -}}
    {%- endfor -%}
{%- endmacro -%}";

const THOUGHTS: &str = "{%- macro write_thought(text) -%}[THINK]{{ text }}[/THINK]{%- endmacro -%}";

/// The first Magistral has no tokens for thinking, and is not shown its earlier thoughts.
const NO_THOUGHTS: &str = "{#- A reply may think in plain text, up to </think>. -#}\
                           {%- macro write_thought(text) -%}{%- endmacro -%}";

/// The special tokens that the template writes, by the version that brought them.
const MARKUP: [(u32, &str); 3] = [
    (
        3,
        "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    ),
    (7, "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"),
    (11, "[ARGS] [CALL_ID]"),
];

pub(super) fn built_in(
    version: &str,
    vocabulary: &Vocabulary,
) -> Result<Option<Template>, TextError> {
    let (number, calls) = match version {
        "v3" => (3, LISTED_CALLS),
        "v7" => (7, LISTED_CALLS),
        "v11" => (11, MARKED_CALLS),
        "v13" => (13, MARKED_CALLS),
        _ => {
            let feature = format!("the chat format `{version}`");
            let supported = "a chat_template.jinja, or with v3, v7, v11 or v13";
            return Err(TextError::unsupported(TEKKEN, feature, supported));
        }
    };
    let markup = MARKUP.iter().filter(|(since, _)| *since <= number);
    for text in markup.flat_map(|(_, texts)| texts.split(' ')) {
        special_id(vocabulary, text)?;
    }
    let thinks = ["[THINK]", "[/THINK]"].iter().all(|text| special_id(vocabulary, text).is_ok());
    let thoughts = if thinks { THOUGHTS } else { NO_THOUGHTS };
    let source = format!("{{%- set version = {number} -%}}{ARGUMENTS}{calls}{thoughts}{TURNS}");
    Ok(Template::new(TEKKEN, Some(&source), None))
}
