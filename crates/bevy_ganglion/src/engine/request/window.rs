//! The part of a history that goes into a prompt.
//!
//! Leaving out a turn shifts every later token, which forces a new prefill. So turns are left out many at a time,
//! up to a checkpoint. Checkpoints are about a quarter of the context apart, counted from the start of the history,
//! so appending never moves one and the cut depends only on the conversation and the context.

use std::{borrow::Cow, sync::Arc};

use ganglion_runtime::Owner;
use ganglion_text::{Chat, Message, Steering};
use serde_json::Map;

use super::prompt_bytes::{self, MAX_BYTES_PER_TOKEN};
use crate::{Error, ErrorKind, Result, Tokenizer, engine::conversation::ReplySettings};

/// The room that is kept for a reply that has no limit, in tokens.
const REPLY_ROOM: usize = 512;
/// About how many tokens a template writes around a message.
const MARKUP_TOKENS: usize = 4;

/// A conversation at the moment of a request. It shares the text, and copies none.
#[derive(Clone, Debug)]
pub(super) struct History {
    pub messages: Arc<Vec<Message>>,
    pub settings: Arc<ReplySettings>,
    pub owner: Owner,
}

impl History {
    /// The prompt's tokens, and how many messages are left out of it. The last turn is always in,
    /// even if it is too long.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        steering: &Steering,
        context: usize,
        max_tokens: Option<usize>,
    ) -> Result<(Vec<u32>, usize)> {
        let instructs = |message: &&Message| matches!(&*message.role, "system" | "developer");
        let lead = self.messages.iter().take_while(instructs).count();
        let (lead, turns) = self.messages.split_at(lead);
        let room = max_tokens.unwrap_or(REPLY_ROOM).min(context / 4).max(1);

        let encode = |cut: usize| self.encode(lead, &turns[cut..], steering, tokenizer, context);
        let fitting = |cut: usize| match encode(cut) {
            Ok(tokens) => Ok((tokens.len() + room <= context).then_some((tokens, cut))),
            Err(error) if matches!(error.kind(), ErrorKind::PromptTooLong { .. }) => Ok(None),
            Err(error) => Err(error),
        };
        let size = |message: &Message| estimate(message, tokenizer, context);

        let starts = turn_starts(turns);
        let stride = context.saturating_sub(lead.iter().map(size).sum()) / 4;
        let checkpoints = checkpoints(turns, &starts, stride, size);
        let mut longest = None;
        for &cut in checkpoints.iter().rev() {
            let Some(prompt) = fitting(cut)? else { break };
            longest = Some(prompt);
        }
        if let Some(prompt) = longest {
            return Ok(prompt);
        }

        // Even the last checkpoint does not fit, so bisect over the turns after it for the earliest
        // start that does.
        let newest = checkpoints.last().copied().unwrap_or(0);
        let mut cuts = &starts[starts.partition_point(|&cut| cut <= newest)..];
        while let (earlier, [cut, later @ ..]) = cuts.split_at(cuts.len() / 2) {
            let prompt = fitting(*cut)?;
            cuts = if prompt.is_some() { earlier } else { later };
            longest = prompt.or(longest);
        }
        if let Some(prompt) = longest {
            return Ok(prompt);
        }
        let last = starts.last().copied().unwrap_or(0);
        Ok((encode(last)?, last))
    }

    /// Without a template, the messages' texts are run together.
    fn encode(
        &self,
        lead: &[Message],
        turns: &[Message],
        steering: &Steering,
        with: &Tokenizer,
        context: usize,
    ) -> Result<Vec<u32>> {
        let (messages, ReplySettings { tools, variables, .. }) =
            (lead.iter().chain(turns), &*self.settings);
        let bytes = prompt_bytes::of_chat(messages.clone(), tools, variables);
        prompt_bytes::check(bytes, context)?;
        if !with.has_template() {
            if !tools.is_empty() {
                let message = "the model has no chat template, so it cannot be given tools";
                return Err(Error::invalid(message));
            }
            let text = messages.map(Message::plain_text).collect::<Vec<_>>().join("\n");
            return prompt_bytes::encode_text(with, &text, context);
        }
        let refusal = |error| prompt_bytes::refusal(error, context);
        // The budget has to hold the copy that is made next.
        with.0.check_chat_size(messages.clone(), tools, variables, context).map_err(refusal)?;
        let mut chat = Chat::new(messages.cloned());
        chat.tools = (!tools.is_empty()).then(|| tools.clone());
        chat.variables = variables.clone();
        Ok(with.0.encode_request(&chat, steering).map_err(refusal)?.tokens)
    }
}

/// Where a prompt can start: at the user's messages, so that roles still alternate and a tool's
/// result keeps its call. Without a user, whoever speaks first stands in.
fn turn_starts(turns: &[Message]) -> Vec<usize> {
    let opener = turns.iter().find(|message| message.role == "user").or(turns.first());
    let opens = |&index: &usize| opener.is_some_and(|opener| opener.role == turns[index].role);
    (1..turns.len()).filter(opens).collect()
}

/// 0, and each of `starts` that lies `stride` tokens or more past the checkpoint before.
fn checkpoints(
    turns: &[Message],
    starts: &[usize],
    stride: usize,
    size: impl Fn(&Message) -> usize,
) -> Vec<usize> {
    let mut checkpoints = vec![0];
    let (mut counted, mut since) = (0, 0);
    for &start in starts {
        since += turns[counted..start].iter().map(&size).sum::<usize>();
        counted = start;
        if since >= stride {
            checkpoints.push(start);
            since = 0;
        }
    }
    checkpoints
}

/// About how many tokens a message takes, or `context` if it is hopelessly long.
fn estimate(message: &Message, tokenizer: &Tokenizer, context: usize) -> usize {
    if prompt_bytes::of_chat([message], &[], &Map::new()) / MAX_BYTES_PER_TOKEN > context {
        return context;
    }
    let text = match message.text() {
        Some(text) if message.fields.is_empty() => Cow::Borrowed(text),
        _ => Cow::Owned(serde_json::to_string(message).unwrap_or_default()),
    };
    let count = |text: &str| tokenizer.0.estimate_tokens(text).unwrap_or(context);
    MARKUP_TOKENS + count(&message.role) + count(&text)
}
