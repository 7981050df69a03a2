//! The llama.cpp and vLLM fields that would change a reply but are not supported here. Clients
//! often send them with a value that disables them, so only other values are rejected.

use serde_json::Value;

use super::fields::Fields;
use crate::commands::serve::error::{ApiError, Result};

/// Each field, with the values in JSON that leave the reply as it would be without it.
const FIELDS: &[(&str, &[&str])] = &[
    // llama.cpp
    ("adaptive_target", &["-1"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("lora", &["[]"]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("n_indent", &["0"]),
    ("n_probs", &["0"]),
    ("parse_tool_calls", &["true"]),
    ("post_sampling_probs", &["false"]),
    ("reasoning_budget", &["-1"]),
    ("reasoning_budget_tokens", &["-1"]),
    ("reasoning_format", &["\"auto\"", "\"deepseek\""]),
    ("response_fields", &["[]"]),
    ("samplers", &[]),
    ("t_max_predict_ms", &["0", "-1"]),
    ("tfs_z", &["1"]),
    ("thinking_budget_tokens", &["-1"]),
    ("top_n_sigma", &["0", "-1"]),
    ("typ_p", &["1"]),
    ("typical_p", &["1"]),
    ("xtc_probability", &["0"]),
    // vLLM
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("guided_grammar", &["\"\""]),
    ("guided_whitespace_pattern", &[]),
    ("include_reasoning", &["true"]),
    ("include_stop_str_in_output", &["false"]),
    ("length_penalty", &["1"]),
    ("logits_processors", &["[]"]),
    ("logprob_token_ids", &[]),
    ("min_tokens", &["0"]),
    ("prompt_embeds", &[]),
    ("prompt_logprobs", &[]),
    ("repetition_detection", &[]),
    ("return_token_ids", &["false"]),
    ("return_tokens_as_token_ids", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("spaces_between_special_tokens", &["true"]),
    ("stop_token_ids", &["[]"]),
    ("structural_tag", &[]),
    ("thinking_token_budget", &["-1"]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
    ("vllm_xargs", &["{}"]),
    ("watermarking", &["false"]),
];

/// Rejects the fields that no endpoint supports.
pub fn refuse_all(fields: &Fields) -> Result<()> {
    FIELDS.iter().try_for_each(|(name, neutral)| refuse(fields, name, neutral))
}

/// Refuses the field `name`, unless it is absent or has one of the `neutral` values.
pub fn refuse(fields: &Fields, name: &str, neutral: &[&str]) -> Result<()> {
    let Some(value) = fields.get::<Value>(name)? else { return Ok(()) };
    let is_equal = |json: &&str| match (value.as_f64(), json.parse::<f64>()) {
        (Some(given), Ok(number)) => given == number,
        _ => serde_json::from_str::<Value>(json).is_ok_and(|other| other == value),
    };
    if neutral.iter().any(is_equal) {
        return Ok(());
    }
    let or_else = neutral.first().map(|json| format!(", or set it to {json}")).unwrap_or_default();
    Err(ApiError::invalid(name, format!("this field is not supported: leave it out{or_else}")))
}
