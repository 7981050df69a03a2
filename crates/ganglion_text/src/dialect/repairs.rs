//! Changes to the order and roles of a history, for a template that rejects it or omits part of it.
//! No repair drops any text.

use serde_json::Value;

use super::history::{has_calls, instructs, text_before_calls};
use super::spelling::hermes_call;
use crate::Message;

/// The text of a turn that is inserted only because the template requires one. Some templates
/// reject an empty turn.
const USER_FILLER: &str = "...";
const ASSISTANT_FILLER: &str = "Understood.";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repair {
    /// Merges leading system messages into one, and later ones into a user turn.
    FoldInstructions,
    /// Turns the leading system message into a user turn too.
    InstructionsAsUser,
    /// Calls become part of their message's text, and so their results become the user's turns.
    CallsAsText,
    /// The user and the assistant take turns, and each result follows its call.
    Alternate,
    /// Moves text that accompanies calls into its own turn.
    TextBeforeCalls,
}

use Repair::*;

/// The sets of repairs to try, from the least change to the most.
pub(super) const ATTEMPTS: [&[Repair]; 9] = [
    &[],
    &[FoldInstructions],
    &[FoldInstructions, TextBeforeCalls],
    &[FoldInstructions, Alternate],
    &[FoldInstructions, InstructionsAsUser, Alternate],
    &[FoldInstructions, Alternate, TextBeforeCalls],
    &[FoldInstructions, InstructionsAsUser, Alternate, TextBeforeCalls],
    &[FoldInstructions, CallsAsText, Alternate],
    &[FoldInstructions, InstructionsAsUser, CallsAsText, Alternate],
];

/// Makes `repairs` in order. `is_open` says that the reply continues the last message.
pub(super) fn apply(repairs: &[Repair], mut messages: Vec<Message>, is_open: bool) -> Vec<Message> {
    for repair in repairs {
        match repair {
            FoldInstructions => messages = fold_instructions(messages),
            InstructionsAsUser => {
                let instructions = messages.iter_mut().filter(|message| instructs(message));
                instructions.for_each(|message| message.role = "user".into());
            }
            CallsAsText => messages.iter_mut().for_each(calls_as_text),
            Alternate => messages = fill_gaps(join_runs(messages, is_open)),
            TextBeforeCalls => {
                messages = messages.into_iter().flat_map(text_before_calls).collect();
                if repairs.contains(&Alternate) {
                    messages = fill_gaps(messages);
                }
            }
        }
    }
    messages
}

fn fold_instructions(messages: Vec<Message>) -> Vec<Message> {
    let (mut folded, mut follows_instructions) = (Vec::<Message>::new(), false);
    for mut message in messages {
        let is_instruction = instructs(&message);
        if is_instruction && let Some(last) = folded.last() {
            message.role = if instructs(last) { last.role.clone() } else { "user".into() };
        }
        let may_join =
            std::mem::replace(&mut follows_instructions, is_instruction) | is_instruction;
        match folded.last_mut().filter(|last| may_join && last.role == message.role) {
            Some(last) => join(last, message),
            None => folded.push(message),
        }
    }
    folded
}

fn calls_as_text(message: &mut Message) {
    if let Some(Value::Array(calls)) = message.fields.shift_remove("tool_calls") {
        calls.iter().for_each(|call| message.append(hermes_call(&call["function"]).into()));
    }
}

/// Merges consecutive turns with the same role. Drops empty assistant turns, and turns a result
/// that does not follow its call into a user turn.
fn join_runs(messages: Vec<Message>, is_open: bool) -> Vec<Message> {
    let (mut turns, mut awaited) = (Vec::<Message>::new(), Vec::new());
    let count = messages.len();
    for (mut message, number) in messages.into_iter().zip(1..) {
        let is_silent = message.role == "assistant" && message.is_blank() && !has_calls(&message);
        if is_silent && !(is_open && number == count) {
            continue;
        }
        if matches!(&*message.role, "tool" | "ipython") {
            if message.fields.get("tool_call_id").is_some_and(|id| awaited.contains(id)) {
                turns.push(message);
                continue;
            }
            message = result_as_user(message);
        }
        let calls = message.fields.get("tool_calls").and_then(Value::as_array);
        awaited = calls.into_iter().flatten().map(|call| call["id"].clone()).collect();
        match turns.last_mut().filter(|last| last.role == message.role && !has_calls(last)) {
            Some(last) => join(last, message),
            None => turns.push(message),
        }
    }
    turns
}

/// Inserts filler turns so that user and assistant alternate. Calls and results come between the
/// two and count as neither.
fn fill_gaps(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, mut awaits_answer) = (Vec::new(), false);
    for mut message in messages {
        if message.role == "user" {
            turns.extend(awaits_answer.then(|| Message::assistant(ASSISTANT_FILLER)));
            if message.is_blank() {
                message = user_filler(turns.len());
            }
            // Qwen's templates mistake such a turn for a tool result, and require a real user turn.
            if message.text().is_some_and(|text| text.trim_end().ends_with("</tool_response>")) {
                message.append(USER_FILLER.into());
            }
            awaits_answer = true;
        } else if message.role == "assistant" {
            turns.extend((!awaits_answer).then(|| user_filler(turns.len())));
            awaits_answer = has_calls(&message);
        }
        turns.push(message);
    }
    if turns.iter().all(instructs) {
        turns.push(user_filler(turns.len()));
    }
    turns
}

/// A filler user turn, made unique by `index`, because Mistral's templates list the tools before
/// every turn that equals the last user turn.
fn user_filler(index: usize) -> Message {
    let mut filler = Message::user(USER_FILLER);
    filler.fields.insert("index".into(), index.into());
    filler
}

fn result_as_user(result: Message) -> Message {
    let mut turn = Message::user(match result.fields.get("name").and_then(Value::as_str) {
        Some(name) => format!("The tool `{name}` returned:"),
        None => "A tool returned:".into(),
    });
    turn.append(result.content.unwrap_or_else(|| "".into()));
    turn
}

fn join(first: &mut Message, next: Message) {
    first.append(next.content.unwrap_or_else(|| "".into()));
    first.fields.extend(next.fields);
}
