//! A reply as a message, and the events that build one.

use bevy_ganglion::FinishReason;
use serde_json::{Value, json};

use crate::commands::serve::{
    api::{
        answer::{Out, Writer},
        blocks::{Block, Blocks, Change},
        random_id,
        replies::{Delta, Replies, Usage},
    },
    error::{ApiError, Result},
};

/// The API requires a signature on each thinking block, and some clients drop a block whose
/// signature is empty. Signatures are never checked.
const SIGNATURE: &str = "unsigned";

pub struct Messages {
    message: Value,
    blocks: Blocks,
    /// Some models think though they were not asked to.
    shows_thinking: bool,
}

impl Messages {
    pub fn new(shows_thinking: bool) -> Self {
        Self { message: Value::Null, blocks: Blocks::default(), shows_thinking }
    }
}

impl Writer for Messages {
    const KEEPS_ALL: bool = true;

    fn open(&mut self, replies: &Replies, out: &mut Out) -> Result<()> {
        self.message = json!({
            "id": format!("msg_{}", random_id()),
            "type": "message",
            "role": "assistant",
            "model": out.server.name,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            // How much of the prompt is cached is known only at the end.
            "usage": { "input_tokens": replies.usage.prompt, "output_tokens": 0 },
        });
        send(out, json!({ "type": "message_start", "message": self.message }))
    }

    fn add(&mut self, mut delta: Delta, out: &mut Out) -> Result<()> {
        if !self.shows_thinking {
            delta.thinking.clear();
        }
        if let Some(reason) = delta.finish_reason {
            self.message["stop_reason"] = json!(match reason {
                FinishReason::Length => "max_tokens",
                FinishReason::ToolCalls => "tool_use",
                _ if delta.stop.is_some() => "stop_sequence",
                _ => "end_turn",
            });
            self.message["stop_sequence"] = json!(delta.stop);
        }
        self.blocks.add(delta, |index, block, change| announce(index, block, change, out))
    }

    fn close(
        &mut self,
        Usage { prompt, cached, generated, .. }: Usage,
        out: &mut Out,
    ) -> Result<()> {
        let message = &mut self.message;
        message["content"] = self.blocks.all.iter().map(content).collect();
        message["usage"] = json!({
            "input_tokens": prompt - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": generated,
        });
        let delta = json!({ "stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"] });
        send(out, json!({ "type": "message_delta", "delta": delta, "usage": message["usage"] }))?;
        send(out, json!({ "type": "message_stop" }))?;
        out.whole(message)
    }

    fn keep_alive(&mut self, out: &mut Out) -> Result<()> {
        send(out, json!({ "type": "ping" }))
    }

    fn fail(&mut self, error: &ApiError, out: &mut Out) -> Result<()> {
        send(out, error.to_anthropic_json())
    }
}

#[expect(clippy::needless_pass_by_value, reason = "each is made in the call")]
fn send(out: &Out, event: Value) -> Result<()> {
    out.event(event["type"].as_str(), &event)
}

fn content(block: &Block) -> Value {
    match block {
        Block::Thinking(text) => {
            json!({ "type": "thinking", "thinking": text, "signature": SIGNATURE })
        }
        Block::Text(text) => json!({ "type": "text", "text": text }),
        Block::Call(call) => {
            json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments })
        }
    }
}

fn announce(index: usize, block: &Block, change: Change, out: &Out) -> Result<()> {
    let grow =
        |delta| send(out, json!({ "type": "content_block_delta", "index": index, "delta": delta }));
    match (change, block) {
        (Change::Begins, _) => {
            let mut empty = content(block);
            match block {
                Block::Thinking(_) => empty["signature"] = json!(""),
                Block::Call(_) => empty["input"] = json!({}),
                Block::Text(_) => {}
            }
            send(
                out,
                json!({ "type": "content_block_start", "index": index, "content_block": empty }),
            )
        }
        (Change::Grows(more), Block::Thinking(_)) => {
            grow(json!({ "type": "thinking_delta", "thinking": more }))
        }
        (Change::Grows(more), Block::Text(_)) => {
            grow(json!({ "type": "text_delta", "text": more }))
        }
        (Change::Grows(more), Block::Call(_)) => {
            grow(json!({ "type": "input_json_delta", "partial_json": more }))
        }
        (Change::Ends, _) => {
            if matches!(block, Block::Thinking(_)) {
                grow(json!({ "type": "signature_delta", "signature": SIGNATURE }))?;
            }
            send(out, json!({ "type": "content_block_stop", "index": index }))
        }
    }
}
