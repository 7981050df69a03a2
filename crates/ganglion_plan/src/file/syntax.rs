//! The keys of a version 1 plan file, and the line number of each.

use std::{num::NonZero, ops::RangeInclusive};

use ganglion_npu::Provider;
use ron::value::RawValue;
use serde::{Deserialize, Deserializer, de::Error};

use super::{ModelId, PlanFile};
use crate::{
    Bytes, MAX_DRAFT,
    document::{self, Fault, figures},
};

const MANUAL: &str = "docs/planning.md";

#[derive(Clone, Debug, Deserialize)]
#[serde(rename = "Plan", deny_unknown_fields)]
pub(super) struct Document {
    #[serde(rename = "version")]
    _version: u32,
    pub model: ModelId,
    /// For display only.
    #[serde(default, rename = "device")]
    _device: String,
    pub memory: Size,
    #[serde(default)]
    pub context: Option<NonZero<usize>>,
    #[serde(deserialize_with = "threads")]
    pub threads: usize,
    pub pinned: bool,
    #[serde(default)]
    pub trained_predictor: bool,
    pub dense: Dense,
    pub cache: Size,
    pub stream: Size,
    #[serde(deserialize_with = "document::list")]
    pub splits: Vec<Split>,
    #[serde(deserialize_with = "read_depth")]
    pub read_depth: usize,
    pub longest_read: Size,
    #[serde(deserialize_with = "prefetch_depth")]
    pub prefetch_depth: usize,
    #[serde(deserialize_with = "prefill_chunk")]
    pub prefill_chunk: usize,
    #[serde(deserialize_with = "draft_length")]
    pub draft_length: usize,
    #[serde(deserialize_with = "document::list")]
    pub hot_set: Vec<Clusters>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) enum Dense {
    Cpu,
    Onnx {
        provider: Provider,
        sessions: Size,
    },
    Gpu {
        #[serde(default)]
        memory: Option<Size>,
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Split {
    #[serde(deserialize_with = "rows")]
    pub rows: usize,
    #[serde(deserialize_with = "cold")]
    pub cold: f32,
    #[serde(deserialize_with = "dense")]
    pub dense: f32,
}

figures! {
    threads: usize = 1..=PlanFile::MAX_THREADS;
    // Each read takes an entity and a place in the device's queue, which the budget does not count.
    read_depth: usize = 1..=256;
    prefetch_depth: usize = 0..=4096;
    prefill_chunk: usize = 1..=65_536;
    draft_length: usize = 0..=MAX_DRAFT;
    rows: usize = 1..=65_536;
    cold: f32 = 0.0..=1.0;
    dense: f32 = 0.0..=1.0;
}

/// A size as `--memory` takes it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size(pub Bytes);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?.parse().map(Self).map_err(Error::custom)
    }
}

/// Some of a layer's clusters, written as `"0-3 7 9-12"`.
#[derive(Clone, Debug)]
pub(super) struct Clusters(pub Vec<RangeInclusive<usize>>);

impl<'de> Deserialize<'de> for Clusters {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        let range = |word: &str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            let range = first.parse().ok().zip(last.parse().ok()).map(|(a, b)| a..=b);
            range.filter(|range| !range.is_empty()).ok_or_else(|| {
                Error::custom(format_args!("{word:?} is neither a cluster nor a range such as 0-3"))
            })
        };
        let words = text.split(|c: char| c == ',' || c.is_whitespace());
        words.filter(|word| !word.is_empty()).map(range).collect::<Result<_, _>>().map(Self)
    }
}

/// The line numbers of the values that can only be checked against a model.
#[derive(Clone, Debug)]
pub(super) struct Lines {
    pub model: usize,
    pub memory: usize,
    pub context: Option<usize>,
    pub dense: usize,
    pub cache: usize,
    pub stream: usize,
    pub splits: Vec<usize>,
    pub hot_set: usize,
    pub layers: Vec<usize>,
}

/// The one key that every version has.
#[derive(Deserialize)]
#[serde(rename = "Plan")]
struct Versioned<'a> {
    #[serde(borrow)]
    version: &'a RawValue,
}

/// The source text of the values in [`Lines`], from which their line numbers are found.
#[derive(Deserialize)]
#[serde(rename = "Plan")]
struct Slices<'a> {
    model: &'a RawValue,
    memory: &'a RawValue,
    #[serde(borrow, default, deserialize_with = "present")]
    context: Option<&'a RawValue>,
    dense: &'a RawValue,
    cache: &'a RawValue,
    stream: &'a RawValue,
    splits: Vec<&'a RawValue>,
    hot_set: &'a RawValue,
}

fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}

pub(super) fn parse(text: &str) -> Result<(Document, Lines), Fault> {
    let line = |value: &RawValue| {
        let start = value.trim().get_ron().as_ptr().addr() - text.as_ptr().addr();
        1 + text[..start].matches('\n').count()
    };
    // The version is looked at first, since another one may have other keys.
    let (Versioned { version }, ours) = (document::parse(text, MANUAL)?, PlanFile::VERSION);
    if version.into_rust() != Ok(ours) {
        let theirs = version.trim().get_ron();
        let problem = format!(
            "it has format version {theirs}, and this release reads {ours}. Update Ganglion, or plan again"
        );
        return Err(Fault { line: Some(line(version)), problem });
    }
    let (document, slices): (_, Slices) =
        (document::parse(text, MANUAL)?, document::parse(text, MANUAL)?);
    let layers: Vec<&RawValue> = document::parse(slices.hot_set.get_ron(), MANUAL)?;
    let lines = Lines {
        model: line(slices.model),
        memory: line(slices.memory),
        context: slices.context.map(line),
        dense: line(slices.dense),
        cache: line(slices.cache),
        stream: line(slices.stream),
        splits: slices.splits.into_iter().map(line).collect(),
        hot_set: line(slices.hot_set),
        layers: layers.into_iter().map(line).collect(),
    };
    Ok((document, lines))
}
