//! The fields that every request for a reply has.

use std::collections::BTreeMap;

use bevy_ganglion::{Grammar, Request, Sampling};
use ganglion_text::candidate_seed;

use super::{
    fields::{Fields, within},
    format::{self, read_grammar},
    unsupported,
};
use crate::commands::serve::error::{ApiError, Result};

/// The maximum number of stop strings, and the maximum length of each. Every reply has a copy of
/// them.
const MAX_STOPS: usize = 32;
pub const MAX_STOP_BYTES: usize = 256;
/// The most tokens in `logit_bias`.
const MAX_BIASES: usize = 1024;

/// An API's names for the fields that differ between APIs. If several names are sent, the first
/// listed wins.
pub struct Names {
    pub max_tokens: &'static [&'static str],
    pub stop: &'static str,
    pub formats: &'static [&'static str],
}

impl Names {
    pub const COMPLETIONS: Self = Self {
        max_tokens: &["n_predict", "max_completion_tokens", "max_tokens"],
        stop: "stop",
        formats: format::FIELDS,
    };
}

pub struct Settings {
    /// How many replies each prompt gets.
    pub n: usize,
    pub stream: bool,
    pub stops: Vec<String>,
    sampling: Sampling,
    max_tokens: Option<usize>,
    biases: BTreeMap<u32, f32>,
    ignore_end: bool,
    grammar: Option<Grammar>,
}

impl Settings {
    pub fn read(fields: &Fields, names: &Names) -> Result<Self> {
        unsupported::refuse_all(fields)?;
        let limits = names.max_tokens.iter().map(|name| fields.limit(name));
        Ok(Self {
            n: choices(fields)?,
            stream: fields.flag("stream")?,
            sampling: sampling(fields)?,
            max_tokens: limits.collect::<Result<Vec<_>>>()?.into_iter().flatten().next(),
            stops: stops(fields, names.stop)?,
            biases: biases(fields)?,
            ignore_end: fields.flag("ignore_eos")?,
            grammar: read_grammar(fields, names.formats)?,
        })
    }

    pub fn for_one_reply(self) -> Result<Self> {
        (self.n == 1)
            .then_some(self)
            .ok_or_else(|| ApiError::invalid("n", "this API returns only one reply"))
    }

    pub fn has_grammar(&self) -> bool {
        self.grammar.is_some()
    }

    /// The request for reply number `index` to a prompt.
    pub fn apply(&self, request: Request, index: usize) -> Request {
        let sampling = self.sampling.with_seed(candidate_seed(self.sampling.seed, index));
        let request = request.sampling(sampling).ignore_end(self.ignore_end);
        let request = self.max_tokens.into_iter().fold(request, Request::max_tokens);
        let request = self.stops.iter().fold(request, Request::stop);
        let request = self.grammar.iter().cloned().fold(request, Request::grammar);
        self.biases.iter().fold(request, |request, (&token, &bias)| request.logit_bias(token, bias))
    }
}

fn sampling(fields: &Fields) -> Result<Sampling> {
    let mut sampling = Sampling::default().with_random_seed();
    let numbers: [(_, _, fn(_, _) -> _); _] = [
        ("temperature", 0.0..=2.0, Sampling::with_temperature),
        ("top_p", 0.0..=1.0, Sampling::with_top_p),
        ("min_p", 0.0..=1.0, Sampling::with_min_p),
        ("presence_penalty", -2.0..=2.0, Sampling::with_presence_penalty),
        ("frequency_penalty", -2.0..=2.0, Sampling::with_frequency_penalty),
        ("repetition_penalty", 0.01..=100.0, Sampling::with_repetition_penalty),
        // llama.cpp's name, which is also that of the flag.
        ("repeat_penalty", 0.01..=100.0, Sampling::with_repetition_penalty),
    ];
    for (name, range, set) in numbers {
        sampling = fields.number(name, range)?.into_iter().fold(sampling, set);
    }
    if let Some(top_k) = fields.limit("top_k")? {
        sampling = sampling.with_top_k(if top_k == usize::MAX { 0 } else { top_k });
    }
    sampling =
        fields.limit("repeat_last_n")?.into_iter().fold(sampling, Sampling::with_repetition_window);
    // To llama.cpp and vLLM, -1 asks for a random seed.
    let seed = fields.integer("seed", i64::MIN.into()..=u64::MAX.into())?.filter(|&it| it != -1);
    sampling.seed = seed.map_or(sampling.seed, |seed| seed as u64);
    Ok(sampling)
}

fn stops(fields: &Fields, name: &str) -> Result<Vec<String>> {
    let mut stops = fields.strings(name)?;
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let problem = format!("send at most {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid(name, problem));
    }
    Ok(stops)
}

fn biases(fields: &Fields) -> Result<BTreeMap<u32, f32>> {
    let biases: BTreeMap<u32, f32> = fields.get("logit_bias")?.unwrap_or_default();
    if biases.len() > MAX_BIASES {
        return Err(ApiError::invalid("logit_bias", format!("send at most {MAX_BIASES} tokens")));
    }
    biases.values().try_for_each(|&bias| within("logit_bias", bias, -100.0..=100.0).map(drop))?;
    Ok(biases)
}

/// How many replies each prompt gets.
pub fn choices(fields: &Fields) -> Result<usize> {
    Ok(fields.count("n_cmpl", 1..=128)?.or(fields.count("n", 1..=128)?).unwrap_or(1))
}
