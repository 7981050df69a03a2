//! The normalizer, pre-tokenizer, post-processor and decoder sections of `tokenizer.json`. Each
//! enum lists every supported type, and any other type is rejected with an error that names it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::TOKENIZER;
use crate::TextError;
use crate::tokenizer::{GPT2_WORDS, Matches, Padding, Pattern, Rewrite, Spelling, Step};

/// Each step is a level of recursion, and each rewrite a pass over the text.
const MAX_STEPS: usize = 32;
/// How many times longer the stages together may make a text.
const MAX_GROWTH: usize = 64;
/// Before and after a text together.
const MAX_WRAPPING_TOKENS: usize = 64;

pub(super) fn check_bounds(rewrites: &[Rewrite], steps: &[Step]) -> Result<(), TextError> {
    let replaced = rewrites.iter().map(|rewrite| match rewrite {
        Rewrite::Replace { from, to } => to.len().div_ceil(from.len()).max(1),
        Rewrite::Prepend(prefix) => prefix.chars().count().max(1),
        Rewrite::Nfc => 1,
    });
    let respelled = steps.iter().map(|step| if matches!(step, Step::Split { .. }) { 1 } else { 3 });
    if rewrites.len() + steps.len() > MAX_STEPS
        || replaced.chain(respelled).fold(1, usize::saturating_mul) > MAX_GROWTH
    {
        let supported =
            format!("at most {MAX_STEPS} steps, which lengthen a text at most {MAX_GROWTH} times");
        return Err(TextError::unsupported(TOKENIZER, "too much rewriting of the text", supported));
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(tag = "type")]
pub(super) enum NormalizerSpec {
    Sequence {
        normalizers: Vec<Self>,
    },
    #[serde(rename = "NFC")]
    Nfc,
    Prepend {
        prepend: String,
    },
    Replace {
        pattern: Literal,
        content: String,
    },
}

#[derive(Deserialize)]
pub(super) enum Literal {
    String(String),
}

impl NormalizerSpec {
    pub(super) fn append_to(self, rewrites: &mut Vec<Rewrite>) {
        match self {
            Self::Sequence { normalizers } => {
                normalizers.into_iter().for_each(|spec| spec.append_to(rewrites));
            }
            Self::Nfc => rewrites.push(Rewrite::Nfc),
            Self::Prepend { prepend } => rewrites.push(Rewrite::Prepend(prepend)),
            Self::Replace { pattern: Literal::String(from), content: to } => {
                rewrites.extend((!from.is_empty()).then_some(Rewrite::Replace { from, to }));
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(tag = "type")]
pub(super) enum PreTokenizerSpec {
    Sequence { pretokenizers: Vec<Self> },
    ByteLevel { add_prefix_space: Option<bool>, use_regex: Option<bool> },
    Split { pattern: PatternSpec, behavior: Matches, invert: Option<bool> },
    Digits { individual_digits: Option<bool> },
    Metaspace(Metaspace),
}

#[derive(Deserialize)]
pub(super) enum PatternSpec {
    String(String),
    Regex(String),
}

#[derive(Deserialize)]
pub(super) struct Metaspace {
    replacement: char,
    prepend_scheme: Option<Padding>,
    add_prefix_space: Option<bool>,
    split: Option<bool>,
}

impl Metaspace {
    fn padding(&self) -> Padding {
        match self.add_prefix_space {
            Some(false) => Padding::Never,
            _ => self.prepend_scheme.unwrap_or(Padding::Always),
        }
    }
}

impl PreTokenizerSpec {
    pub(super) fn append_to(self, steps: &mut Vec<Step>) -> Result<(), TextError> {
        // Before the next pattern is compiled.
        check_bounds(&[], steps)?;
        match self {
            Self::Sequence { pretokenizers } => {
                pretokenizers.into_iter().try_for_each(|spec| spec.append_to(steps))?;
            }
            Self::ByteLevel { add_prefix_space, use_regex } => {
                if add_prefix_space.unwrap_or(true) {
                    steps.push(Step::Spaces { space: ' ', padding: Padding::Always });
                }
                if use_regex.unwrap_or(true) {
                    steps.push(Step::split(TOKENIZER, GPT2_WORDS, Matches::Isolated)?);
                }
                steps.push(Step::Bytes);
            }
            Self::Split { pattern, behavior: matches, invert } => {
                let source = match pattern {
                    PatternSpec::String(literal) => regex_syntax::escape(&literal),
                    PatternSpec::Regex(source) => source,
                };
                let pattern = Pattern::new(TOKENIZER, &source)?;
                steps.push(Step::Split { pattern, matches, invert: invert.unwrap_or(false) });
            }
            Self::Digits { individual_digits } => {
                let digits = if individual_digits == Some(true) { r"\p{N}" } else { r"\p{N}+" };
                steps.push(Step::split(TOKENIZER, digits, Matches::Isolated)?);
            }
            Self::Metaspace(spec) => {
                steps.push(Step::Spaces { space: spec.replacement, padding: spec.padding() });
                if spec.split.unwrap_or(true) {
                    let space = regex_syntax::escape(&spec.replacement.to_string());
                    steps.push(Step::split(TOKENIZER, &space, Matches::MergedWithNext)?);
                }
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(tag = "type")]
pub(super) enum PostProcessorSpec {
    Sequence {
        processors: Vec<Self>,
    },
    /// It only trims offsets.
    ByteLevel,
    TemplateProcessing {
        single: Vec<Slot>,
        special_tokens: BTreeMap<String, SlotIds>,
    },
}

#[derive(Deserialize)]
pub(super) enum Slot {
    Sequence(IgnoredAny),
    SpecialToken { id: String },
}

#[derive(Deserialize)]
pub(super) struct SlotIds {
    ids: Vec<u32>,
}

impl PostProcessorSpec {
    /// Adds the tokens that go around a raw text.
    pub(super) fn wrap(
        self,
        prefix: &mut Vec<u32>,
        suffix: &mut Vec<u32>,
    ) -> Result<(), TextError> {
        match self {
            Self::Sequence { processors } => {
                processors.into_iter().try_for_each(|spec| spec.wrap(prefix, suffix))
            }
            Self::ByteLevel => Ok(()),
            Self::TemplateProcessing { single, special_tokens } => {
                let inner_prefix = std::mem::take(prefix);
                let mut after_text = false;
                for slot in single {
                    let Slot::SpecialToken { id: name } = slot else {
                        after_text = true;
                        continue;
                    };
                    let undefined = || {
                        TextError::malformed(
                            TOKENIZER,
                            format!("its post_processor lacks `{name}`"),
                        )
                    };
                    let ids = &special_tokens.get(&name).ok_or_else(undefined)?.ids;
                    if inner_prefix.len() + prefix.len() + suffix.len() + ids.len()
                        > MAX_WRAPPING_TOKENS
                    {
                        let supported = format!("at most {MAX_WRAPPING_TOKENS}");
                        return Err(TextError::unsupported(
                            TOKENIZER,
                            "too many tokens around a text",
                            supported,
                        ));
                    }
                    if after_text { suffix.extend(ids) } else { prefix.extend(ids) }
                }
                prefix.extend(inner_prefix);
                Ok(())
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(tag = "type")]
pub(super) enum DecoderSpec {
    Sequence { decoders: Vec<Self> },
    ByteLevel,
    Metaspace(Metaspace),
    Replace { pattern: Literal, content: String },
    ByteFallback,
    Fuse,
    Strip { content: char, start: usize, stop: usize },
}

impl DecoderSpec {
    pub(super) fn apply_to(self, spelling: &mut Spelling) -> Result<(), TextError> {
        let refuse =
            |feature| Err(TextError::unsupported(TOKENIZER, feature, "GPT-2's or Llama's decoder"));
        match self {
            Self::Sequence { decoders } => {
                decoders.into_iter().try_for_each(|spec| spec.apply_to(spelling))?;
            }
            Self::ByteLevel => spelling.byte_level = true,
            Self::Metaspace(spec) => {
                spelling.space = Some(spec.replacement);
                spelling.pads_first_word = spec.padding() != Padding::Never;
            }
            Self::Replace { pattern: Literal::String(from), content } => match from.parse() {
                Ok(space) if content == " " => spelling.space = Some(space),
                _ => return refuse(format!("a decoder that replaces `{from}` with `{content}`")),
            },
            Self::ByteFallback => spelling.byte_tokens = true,
            Self::Fuse => {}
            Self::Strip { content: ' ', start: start @ (0 | 1), stop: 0 } => {
                spelling.pads_first_word = start == 1;
            }
            Self::Strip { .. } => {
                return refuse("a decoder that strips more than a leading space".into());
            }
        }
        Ok(())
    }
}
