//! Mistral's `tekken.json`. The special tokens have the first ids, and byte strings follow in the
//! order of their ranks. As in `tiktoken`, the pair that makes the token of lowest rank merges first.

mod template;

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;

use super::configs::Configs;
use super::json::Object;
use super::{Files, Parts, TEKKEN, sampling};
use crate::TextError;
use crate::tokenizer::{
    AddedSet, AddedToken, Bpe, Fallback, Kind, Matches, Merges, Normalizer, Spelling, Step,
    Tokenizer, Vocabulary, VocabularySize, byte_to_char,
};

/// Unnamed special tokens take memory that the file's size does not account for. Real files have
/// 1000.
const MAX_SPECIAL_TOKENS: u32 = 1 << 14;
/// The special tokens of a file up to v7 that lists none, in the order of their ids.
const IMPLIED_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] \
    [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] \
    [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct Config {
    pattern: String,
    /// The model's ids, special ones included. The file may rank more tokens than fit.
    default_vocab_size: u32,
    default_num_special_tokens: u32,
    version: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: u32,
    token_str: String,
}

#[derive(Deserialize)]
struct RankedToken<'a> {
    rank: u32,
    /// In Base64.
    #[serde(borrow)]
    token_bytes: Cow<'a, str>,
}

pub(super) fn load(files: &Files, text: &str) -> Result<Parts, TextError> {
    let file = Object::parse(TEKKEN, text)?;
    let config: Config = file.require("config")?;
    let special = read_special_tokens(&file, &config)?;
    let vocabulary = read_vocabulary(&file, &config, &special)?;

    let Configs { mut named, template, mut ends, suppressed } =
        Configs::read(files, &mut Vec::new())?;
    let (bos, eos) = (special_id(&vocabulary, "<s>")?, special_id(&vocabulary, "</s>")?);
    for (name, id) in [("bos_token", bos), ("eos_token", eos)] {
        named.insert(name.into(), vocabulary.text(id).into());
    }
    ends.push(eos);
    let template = match template {
        None => template::built_in(&config.version, &vocabulary)?,
        own => own,
    };
    let tokenizer = Tokenizer {
        added: vec![AddedSet::new(special.iter().cloned())],
        normalizer: Normalizer::default(),
        added_normalized: AddedSet::new([]),
        controls: AddedSet::new(special),
        steps: vec![Step::split(TEKKEN, &config.pattern, Matches::Isolated)?, Step::Bytes],
        bpe: Bpe {
            merges: Merges::Scored { ranks: vocabulary.ids().collect() },
            vocabulary,
            fallback: Fallback::default(),
            whole_words: true,
        },
        spelling: Spelling { byte_level: true, ..Spelling::default() },
    };
    Ok(Parts {
        tokenizer,
        template,
        named,
        prefix: vec![bos],
        suffix: Vec::new(),
        prefixes_chats: false,
        ends,
        suppressed,
        sampling: sampling::load(files)?,
    })
}

fn special_id(vocabulary: &Vocabulary, text: &str) -> Result<u32, TextError> {
    let id = vocabulary.id(text).filter(|&id| vocabulary.kind(id) == Kind::Control);
    id.ok_or_else(|| TextError::malformed(TEKKEN, format!("it lacks the special token `{text}`")))
}

fn read_special_tokens(file: &Object, config: &Config) -> Result<Vec<AddedToken>, TextError> {
    let count = config.default_num_special_tokens;
    if count > MAX_SPECIAL_TOKENS {
        let supported = format!("at most {MAX_SPECIAL_TOKENS}");
        return Err(TextError::unsupported(TEKKEN, format!("{count} special tokens"), supported));
    }
    let mut texts = Vec::new();
    let is_listed = file.fields().any(|(key, _)| key == "special_tokens");
    if !is_listed && matches!(&*config.version, "v3" | "v7") {
        texts.extend(IMPLIED_SPECIAL_TOKENS.split(' ').map(String::from));
    } else {
        file.each("special_tokens", |SpecialToken { rank, token_str }| {
            check_rank(rank, texts.len() as u32)?;
            texts.push(token_str);
            Ok(())
        })?;
    }
    if texts.len() > count as usize {
        let cause = format!("it has {} special tokens and room for {count}", texts.len());
        return Err(TextError::malformed(TEKKEN, cause));
    }
    texts.extend((texts.len() as u32..count).map(|id| format!("<SPECIAL_{id}>")));
    let token = |(id, content)| AddedToken { id, content, control: true, ..AddedToken::default() };
    Ok((0..).zip(texts).map(token).collect())
}

fn read_vocabulary(
    file: &Object,
    config: &Config,
    special: &[AddedToken],
) -> Result<Vocabulary, TextError> {
    let mut census = VocabularySize::default();
    special.iter().for_each(|token| census.count(token.id, &token.content));
    each_ranked_token(file, config, |id, text| {
        census.count(id, text);
        Ok(())
    })?;
    let (found, wanted) = (census.ids(), config.default_vocab_size as usize);
    if found != wanted || found < special.len() + 256 {
        let cause = format!(
            "it has {found} tokens, and needs its `default_vocab_size` of {wanted} with one for \
             every byte"
        );
        return Err(TextError::malformed(TEKKEN, cause));
    }

    let mut vocabulary = Vocabulary::with_room(TEKKEN, &census)?;
    let mut define = |id, text: &str, kind| match vocabulary.id(text) {
        Some(other) => Err(format!("tokens {other} and {id} are the same")),
        None => Ok(_ = vocabulary.define(id, text, kind)),
    };
    for token in special {
        define(token.id, &token.content, Kind::Control)
            .map_err(|cause| TextError::malformed(TEKKEN, cause))?;
    }
    each_ranked_token(file, config, |id, text| define(id, text, Kind::Merged))?;
    Ok(vocabulary)
}

/// Visits the id and the byte-level spelling of each ranked token that the model has.
fn each_ranked_token(
    file: &Object,
    config: &Config,
    mut visit: impl FnMut(u32, &str) -> Result<(), String>,
) -> Result<(), TextError> {
    let ids = config.default_num_special_tokens..config.default_vocab_size;
    let (mut places, mut bytes, mut text) = (ids.zip(0..), Vec::new(), String::new());
    file.each("vocab", |RankedToken { rank, token_bytes }| {
        let Some((id, place)) = places.next() else { return Ok(()) };
        check_rank(rank, place)?;
        bytes.clear();
        if STANDARD.decode_vec(&*token_bytes, &mut bytes).is_err() || bytes.is_empty() {
            return Err(format!("the token of rank {rank} is not in Base64"));
        }
        if u8::try_from(rank).is_ok_and(|byte| bytes != [byte]) {
            return Err(format!("the token of rank {rank} is not the byte {rank}"));
        }
        text.clear();
        text.extend(bytes.iter().copied().map(byte_to_char));
        visit(id, &text)
    })
}

fn check_rank(rank: u32, place: u32) -> Result<(), String> {
    (rank == place).then_some(()).ok_or_else(|| format!("rank {rank} stands where {place} belongs"))
}
