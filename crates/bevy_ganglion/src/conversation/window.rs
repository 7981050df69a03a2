//! The part of a history that goes into a prompt.
//!
//! Leaving out a turn moves every later token, and the prompt has to be computed afresh. So turns
//! go many at a time: up to a checkpoint, of which there is one about every quarter of the context.
//! Checkpoints are counted from the start of the history. Appending moves none of them, and the cut
//! depends on nothing but the conversation and the context.

use std::borrow::Cow;

use ganglion_text::{Chat, Message, Steering};
use serde_json::Map;

use crate::{
    Conversation, Error, ErrorKind, Result, Tokenizer,
    prompt_bytes::{self, MOST_BYTES_PER_TOKEN},
};

/// The room that is kept for a reply that has no limit, in tokens.
const REPLY_ROOM: usize = 512;
/// About how many tokens a template writes around a message.
const MARKUP_TOKENS: usize = 4;

impl Conversation {
    /// The prompt's tokens, and how many messages are left out of it. The last turn is always in,
    /// even if it is too long.
    pub(crate) fn prompt(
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

        // The newest turns are long, so each one before them is a choice of its own. Bisection
        // finds the earliest that fits.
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
        let messages = lead.iter().chain(turns);
        let bytes = prompt_bytes::of_chat(messages.clone(), &self.tools, &self.variables);
        prompt_bytes::check(bytes, context)?;
        if !with.has_template() {
            if !self.tools.is_empty() {
                let message = "the model has no chat template, so it cannot be given tools";
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            let text = messages.map(Message::plain_text).collect::<Vec<_>>().join("\n");
            return prompt_bytes::encode_text(with, &text, context);
        }
        let checked =
            with.0.check_chat_size(messages.clone(), &self.tools, &self.variables, context);
        checked.map_err(|error| prompt_bytes::refusal(error, context))?;
        let mut chat = Chat::new(messages.cloned());
        chat.tools = (!self.tools.is_empty()).then(|| self.tools.clone());
        chat.variables = self.variables.clone();
        prompt_bytes::encode_chat(with, &chat, steering, context)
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
    if prompt_bytes::of_chat([message], &[], &Map::new()) / MOST_BYTES_PER_TOKEN > context {
        return context;
    }
    let text = match message.text() {
        Some(text) if message.fields.is_empty() => Cow::Borrowed(text),
        _ => Cow::Owned(serde_json::to_string(message).unwrap_or_default()),
    };
    let count = |text: &str| tokenizer.0.estimate_tokens(text).unwrap_or(context);
    MARKUP_TOKENS + count(&message.role) + count(&text)
}
