//! Pairing each result in a history with its call.

use serde_json::Value;

use crate::Message;
use crate::calls::section::KIMI_ID_PREFIX;

/// Puts the results that follow a turn of calls in the order of those calls. Most templates write no
/// ids, so the order is all that tells the model which result is which.
pub(super) fn order_results(messages: &mut [Message]) {
    for (turn, results) in rounds(messages) {
        let Some(Value::Array(calls)) = turn.fields.get("tool_calls") else { continue };
        results.sort_by_cached_key(|result| {
            let place = calls.iter().position(|call| call["id"].as_str() == result.tool_call_id());
            place.unwrap_or(calls.len())
        });
    }
}

/// Gives calls and their results ids such as `functions.f:0`, counted through the whole chat.
pub(super) fn number_for_kimi(messages: &mut [Message]) {
    let mut numbers = 0..;
    for (turn, results) in rounds(messages) {
        let calls = turn.fields.get_mut("tool_calls").and_then(Value::as_array_mut);
        let mut unclaimed: Vec<_> = results.iter_mut().collect();
        for (call, number) in calls.into_iter().flatten().zip(&mut numbers) {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            let id = Value::from(format!("{KIMI_ID_PREFIX}{name}:{number}"));
            if let Some(at) =
                unclaimed.iter().position(|it| it.tool_call_id() == call["id"].as_str())
            {
                unclaimed.remove(at).fields.insert("tool_call_id".into(), id.clone());
            }
            call["id"] = id;
        }
    }
}

/// Each message with the results that follow it.
fn rounds(messages: &mut [Message]) -> impl Iterator<Item = (&mut Message, &mut [Message])> {
    messages.chunk_by_mut(|_, next| next.role == "tool").filter_map(<[_]>::split_first_mut)
}
