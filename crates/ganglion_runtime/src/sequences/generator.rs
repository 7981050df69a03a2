//! How a reply chooses its tokens, and turns them into text.

use bevy_ecs::prelude::*;
use ganglion_text::{
    Adjustments, Matcher, ReplyParser, Sampler, Sampling, StopFilter, StreamDecoder, TextModel,
    ThinkingAndCalls, TokenIndex,
};

use crate::{Error, Generation};

/// The sampler that all replies share, since its scratch buffer is as large as the vocabulary.
#[derive(Resource)]
pub(crate) struct SharedSampler(pub Sampler);

impl Default for SharedSampler {
    fn default() -> Self {
        Self(Sampler::new(Sampling::default()))
    }
}

/// What the replies that follow a grammar have in common.
#[derive(Default, Resource)]
pub(crate) struct Grammars {
    /// Built for the first token that needs it.
    pub index: Option<TokenIndex>,
    /// What the pool has set aside for the index and the matchers.
    pub bytes: usize,
}

/// On a live sequence that generates.
#[derive(Clone, Component)]
pub(crate) struct Generator {
    pub sampling: Sampling,
    /// The length at which the sequence ends, unless the context does first.
    pub limit: usize,
    /// Whether its tokens' log-probabilities are wanted. Each takes a pass over the vocabulary.
    pub is_scored: bool,
    /// How many of the likeliest tokens to report with each, if any report is wanted.
    pub logprobs: Option<usize>,
    /// It sees only accepted tokens, so it never has to be rolled back for a rejected draft or a preemption.
    pub matcher: Option<Box<Matcher>>,
    /// Why the reply fails instead of ending, once a call has broken its tool's schema.
    pub fault: Option<Error>,
    prompt: usize,
    bias: Vec<(u32, f32)>,
    ignore_end: bool,
    decoder: StreamDecoder,
    parser: ReplyParser,
    stops: StopFilter,
}

impl Generator {
    /// For a reply to a `prompt` of this length.
    pub fn new(generation: Generation, prompt: usize) -> Self {
        let Generation { sampling, ignore_end, decoder, matcher, bias, logprobs, .. } = generation;
        Self {
            sampling,
            limit: prompt.saturating_add(generation.max_tokens.unwrap_or(usize::MAX)),
            is_scored: generation.best_of.is_some(),
            // The text has to be all that the grammar has seen.
            decoder: if matcher.is_some() { decoder.with_leading_space() } else { decoder },
            parser: generation.parser,
            stops: StopFilter::new(generation.stops),
            logprobs,
            matcher,
            fault: None,
            prompt,
            bias,
            ignore_end,
        }
    }

    /// Whether any grammar lets `token` follow the `drafted` ones.
    pub fn may_draft(&mut self, text: &TextModel, drafted: &[u32], token: u32) -> bool {
        let tokens = drafted.iter().copied().chain([token]);
        self.matcher.as_mut().is_none_or(|matcher| matcher.may_follow(text, tokens))
    }

    /// Everything that adjusts the logits, except the grammar.
    pub fn adjustments<'a>(&'a self, text: &'a TextModel) -> Adjustments<'a> {
        adjustments(self.prompt, &self.bias, text)
    }

    /// Chooses the token that follows `history`, and says whether the reply ends with it.
    pub fn choose(
        &mut self,
        sampler: &mut Sampler,
        grammars: &mut Grammars,
        text: &TextModel,
        logits: &[f32],
        history: &[u32],
    ) -> Result<(u32, bool), Error> {
        // The vocabulary may be padded past the tokenizer's.
        let logits = &logits[..logits.len().min(text.vocab_len())];
        let (sampler, adjustments) =
            (sampler.with(self.sampling), adjustments(self.prompt, &self.bias, text));
        let Some(matcher) = &mut self.matcher else {
            let token = sampler.sample(adjustments, logits, history)?;
            return Ok((token, !self.ignore_end && text.is_end(token)));
        };
        let index = grammars.index.get_or_insert_with(|| TokenIndex::new(text));
        let allowed = Some(matcher.allowed(index, !self.ignore_end)?);
        let token = sampler.sample(Adjustments { allowed, ..adjustments }, logits, history)?;
        Ok((token, matcher.advance(text, token)?))
    }

    /// The answer and the extras that `token` releases, and whether those end the reply.
    pub fn write(&mut self, text: &TextModel, token: u32) -> (String, ThinkingAndCalls, bool) {
        if !self.ignore_end && text.is_end(token) {
            return Default::default();
        }
        let parsed = self.parser.push(self.decoder.push(text, token));
        let filtered = self.stops.push(parsed.text);
        let (text, stopped) = (filtered.text.to_owned(), parsed.stopped || filtered.stopped);
        let mut extras = parsed.extras;
        self.check_calls(&mut extras);
        (text, extras, stopped || self.fault.is_some())
    }

    pub(super) fn finish(&mut self) -> (String, ThinkingAndCalls) {
        let parsed = self.parser.finish(self.decoder.finish());
        let text = self.stops.push(parsed.text).text.to_owned() + self.stops.finish();
        let mut extras = parsed.extras;
        self.check_calls(&mut extras);
        (text, extras)
    }

    /// A caller may run a tool call as soon as it arrives, so an invalid call is never passed on.
    fn check_calls(&mut self, extras: &mut ThinkingAndCalls) {
        let Some(matcher) = &self.matcher else { return };
        if let Err(error) = extras.tool_calls.iter().try_for_each(|call| matcher.check_call(call)) {
            extras.tool_calls.clear();
            self.fault = Some(error.into());
        }
    }
}

fn adjustments<'a>(prompt: usize, bias: &'a [(u32, f32)], text: &'a TextModel) -> Adjustments<'a> {
    Adjustments { prompt, bias, suppressed: text.suppressed_tokens(), allowed: None }
}
