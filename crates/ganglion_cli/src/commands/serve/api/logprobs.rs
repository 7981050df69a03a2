//! Log-probabilities, in each path's shape.
//!
//! As JSON values they would take a hundred times the memory, so each token's is made only as it is
//! written.

use bevy_ganglion::{Logprobs, Tokenizer};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

/// The most alternatives to a token that can be asked for.
pub const MAX_TOP: usize = 20;
/// What the specification has in place of minus infinity, which JSON lacks.
const LEAST: f32 = -9999.0;

/// A token of an answer.
pub struct Scored {
    pub token: u32,
    /// How many characters of the answer come before it.
    pub offset: usize,
    pub logprobs: Logprobs,
}

impl Scored {
    /// About what it takes, both as it is and written out.
    pub fn bytes(&self) -> usize {
        128 * (1 + self.logprobs.top.len())
    }

    /// The token itself, and its log-probability.
    fn chosen(&self) -> (u32, f32) {
        (self.token, self.logprobs.chosen)
    }
}

pub fn of_chat<'a>(scored: &'a [Scored], tokenizer: &'a Tokenizer) -> impl Serialize {
    #[derive(Serialize)]
    struct Shape<C> {
        content: C,
        refusal: (),
    }
    let entry = move |(token, logprob): (u32, f32)| {
        let bytes = tokenizer.token_bytes(token);
        let token = String::from_utf8_lossy(&bytes);
        json!({ "token": token, "logprob": logprob.max(LEAST), "bytes": bytes })
    };
    let content = Each(scored, move |scored: &Scored| {
        let mut chosen = entry(scored.chosen());
        chosen["top_logprobs"] = scored.logprobs.top.iter().copied().map(entry).collect();
        chosen
    });
    Shape { content, refusal: () }
}

pub fn of_text<'a>(scored: &'a [Scored], tokenizer: &'a Tokenizer) -> impl Serialize {
    #[derive(Serialize)]
    struct Shape<A, B, C, D> {
        tokens: A,
        token_logprobs: B,
        top_logprobs: C,
        text_offset: D,
    }
    // Tokens are keys here, so parts of characters must not all become U+FFFD.
    let spell = move |token| match str::from_utf8(&tokenizer.token_bytes(token)) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", tokenizer.token_bytes(token).escape_ascii()),
    };
    let top = move |scored: &Scored| {
        let all = scored.logprobs.top.iter().copied().chain([scored.chosen()]);
        all.map(|(token, it)| (spell(token), json!(it.max(LEAST)))).collect::<Map<_, Value>>()
    };
    Shape {
        tokens: Each(scored, move |scored: &Scored| spell(scored.token)),
        token_logprobs: Each(scored, |scored: &Scored| json!(scored.logprobs.chosen.max(LEAST))),
        top_logprobs: Each(scored, top),
        text_offset: Each(scored, |scored: &Scored| scored.offset),
    }
}

/// A list with what a function makes of each token.
struct Each<'a, F>(&'a [Scored], F);

impl<T: Serialize, F: Fn(&Scored) -> T> Serialize for Each<'_, F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(&self.1))
    }
}
