//! `/v1/completions`.

use bevy_ganglion::{FinishReason, Request, Tokenizer};
use serde::Serialize;

use super::{
    Endpoint, ParsedRequest, RequestContext,
    choices::{Choices, Shape},
    fields::{Fields, within},
    logprobs,
    replies::Delta,
    settings::{self, Names, Settings},
    unsupported,
};
use crate::commands::serve::error::{ApiError, Result};

/// The length of a reply if none is asked for, by OpenAI's specification.
const DEFAULT_TOKENS: usize = 16;
const MAX_PROMPTS: usize = 2048;

pub struct Text {
    /// The prompts, if their replies are to begin with them.
    echoes: Vec<String>,
    has_logprobs: bool,
}

#[derive(Serialize)]
struct Choice<'a, L> {
    index: usize,
    text: &'a str,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
}

enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Endpoint for Choices<Text> {
    fn read(RequestContext { server, fields, .. }: &RequestContext) -> Result<ParsedRequest<Self>> {
        let (settings, tokenizer) =
            (Settings::read(fields, &Names::COMPLETIONS)?, server.engine.tokenizer());
        fields.refuse("suffix", "fill-in-the-middle is not supported")?;
        unsupported::refuse(fields, "add_special_tokens", &["true"])?;
        let (top, echo) = (fields.count("logprobs", 0..=logprobs::MAX_TOP)?, fields.flag("echo")?);
        if echo && top.is_some() {
            return Err(ApiError::invalid("echo", "it cannot go with `logprobs` on this server"));
        }
        let best_of = best_of(fields)?;
        let mut echoes = Vec::new();
        let requests = prompts(fields, tokenizer.vocab_len())?.into_iter().map(|prompt| {
            echoes.extend(echo.then(|| match &prompt {
                Prompt::Text(text) => text.clone(),
                Prompt::Tokens(tokens) => tokenizer.decode(tokens),
            }));
            let request = match prompt {
                Prompt::Text(text) => Request::raw(text),
                Prompt::Tokens(tokens) => Request::tokens(tokens),
            };
            let request = top.into_iter().fold(request, Request::logprobs);
            best_of.into_iter().fold(request, Request::best_of).max_tokens(DEFAULT_TOKENS)
        });
        let prompts = requests.collect();
        Ok(ParsedRequest {
            writer: Self::new(Text { echoes, has_logprobs: top.is_some() }, fields)?,
            settings,
            prompts,
        })
    }
}

impl Shape for Text {
    const ID: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn opening(&self, prompt: usize) -> Option<Delta> {
        self.echoes.get(prompt).map(|text| Delta { text: text.clone(), ..Delta::default() })
    }

    fn choice<'a>(&self, delta: &'a Delta, _: bool, tokenizer: &'a Tokenizer) -> impl Serialize {
        Choice {
            index: delta.index,
            text: &delta.text,
            logprobs: self.has_logprobs.then(|| logprobs::of_text(&delta.scored, tokenizer)),
            finish_reason: delta.finish_reason.map(FinishReason::as_str),
        }
    }
}

/// A text or a list of token ids, or a list of either.
fn prompts(fields: &Fields, vocab: usize) -> Result<Vec<Prompt>> {
    const NAME: &str = "prompt";
    let inside = fields.raw(NAME).and_then(|json| json.strip_prefix('['));
    let prompts: Vec<_> = match inside.and_then(|json| json.trim_start().chars().next()) {
        None | Some('"') => fields.strings(NAME)?.into_iter().map(Prompt::Text).collect(),
        Some('[') => {
            let lists = fields.get_ids::<Vec<_>>(NAME)?;
            lists.into_iter().flatten().map(Prompt::Tokens).collect()
        }
        Some(_) => fields.get_ids(NAME)?.into_iter().map(Prompt::Tokens).collect(),
    };
    if !(1..=MAX_PROMPTS).contains(&prompts.len()) {
        return Err(ApiError::invalid(NAME, format!("send from 1 to {MAX_PROMPTS} prompts")));
    }
    // The engine would report an invalid token id only after the stream had begun.
    for prompt in &prompts {
        if let Prompt::Tokens(tokens) = prompt {
            tokens.iter().try_for_each(|&id| within(NAME, id as usize, 0..=vocab - 1).map(drop))?;
        }
    }
    Ok(prompts)
}

/// The number of best-of candidates, if it is more than `n`.
fn best_of(fields: &Fields) -> Result<Option<usize>> {
    let n = settings::choices(fields)?;
    let best_of = fields.count("best_of", 0..=Request::MAX_BEST_OF)?.filter(|&count| count > n);
    if best_of.is_some() && (n > 1 || fields.flag("stream")? || fields.raw("logprobs").is_some()) {
        return Err(ApiError::invalid("best_of", "it cannot go with `n`, `stream` or `logprobs`"));
    }
    Ok(best_of)
}
