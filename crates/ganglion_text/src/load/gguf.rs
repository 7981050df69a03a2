//! A tokenizer from GGUF metadata, set up to give llama.cpp's ids.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::json::{Object, Text};
use super::merge_list::{self, Repeats};
use super::{GGUF, Parts, gguf_presets};
use crate::TextError;
use crate::template::Template;
use crate::tokenizer::{
    AddedSet, AddedToken, Bpe, Census, Fallback, Kind, Merges, Normalizer, Rewrite, Spelling, Step,
    Tokenizer, Vocabulary,
};

const TOKENS: &str = "tokenizer.ggml.tokens";
const SPACE: char = '▁';

/// Keys that are read, or that have no bearing on a BPE's ids.
const KNOWN_KEYS: [&str; 15] = [
    "model",
    "pre",
    "tokens",
    "token_type",
    "scores",
    "merges",
    "add_bos_token",
    "add_eos_token",
    "add_space_prefix",
    "add_sep_token",
    "added_tokens",
    "token_type_count",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
    "suppress_tokens",
];

/// A GGUF file has no `generation_config.json`, so further end tokens are known by their names.
const END_TOKENS: [&str; 10] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<turn|>",
];

/// What sets GPT-2's kind of tokenizer apart from SentencePiece's.
struct Family {
    normalizer: Normalizer,
    steps: Vec<Step>,
    merges: Merges,
    fallback: Fallback,
    whole_words: bool,
    spelling: Spelling,
    adds_bos: bool,
    /// The ids of BOS and EOS where the file gives none.
    default_ids: [Option<u32>; 2],
}

pub(super) fn load(text: &str) -> Result<Parts, TextError> {
    let keys = Object::parse(GGUF, text)?;
    let read_family = match keys.require::<String>("tokenizer.ggml.model")?.as_str() {
        "gpt2" => byte_level,
        "llama" => sentence_piece,
        other => {
            return Err(TextError::unsupported(
                GGUF,
                format!("a `{other}` tokenizer"),
                "`gpt2` or `llama`",
            ));
        }
    };
    check_keys_are_known(&keys)?;
    let vocabulary = read_vocabulary(&keys)?;
    let family = read_family(&keys, &vocabulary)?;

    let id = |name: &str| token_id(&keys, name, &vocabulary);
    let [default_bos, default_eos] =
        family.default_ids.map(|id| id.filter(|id| vocabulary.ids().contains(id)));
    let (bos, eos) = (id("bos")?.or(default_bos), id("eos")?.or(default_eos));
    let named = [("bos", bos), ("eos", eos), ("unk", id("unknown")?), ("pad", id("padding")?)];
    let named: BTreeMap<_, _> = (named.into_iter())
        .filter_map(|(name, id)| Some((format!("{name}_token"), vocabulary.text(id?).to_owned())))
        .collect();
    let ends =
        [eos, id("eot")?, id("eom")?].into_iter().chain(END_TOKENS.map(|text| vocabulary.id(text)));
    let adds_bos = keys.get("tokenizer.ggml.add_bos_token")?.unwrap_or(family.adds_bos);
    let adds_eos = keys.flag("tokenizer.ggml.add_eos_token")?;
    let default: Option<String> = keys.get("tokenizer.chat_template")?;
    let tool_use: Option<String> = keys.get("tokenizer.chat_template.tool_use")?;

    let added = added_tokens(&keys, &vocabulary)?;
    let same_length = added.chunk_by(|a, b| a.content.len() == b.content.len());
    Ok(Parts {
        template: Template::new(GGUF, default.as_deref(), tool_use.as_deref()),
        named,
        prefix: bos.filter(|_| adds_bos).into_iter().collect(),
        suffix: eos.filter(|_| adds_eos).into_iter().collect(),
        prefixes_chats: true,
        ends: ends.flatten().collect(),
        tokenizer: Tokenizer {
            // llama.cpp looks for the longest tokens first, wherever in the text they are.
            added: same_length.map(|tokens| AddedSet::new(tokens.iter().cloned())).collect(),
            normalizer: family.normalizer,
            added_normalized: AddedSet::new([]),
            controls: AddedSet::new(added.iter().filter(|token| token.control).cloned()),
            steps: family.steps,
            bpe: Bpe {
                vocabulary,
                merges: family.merges,
                fallback: family.fallback,
                whole_words: family.whole_words,
            },
            spelling: family.spelling,
        },
    })
}

fn byte_level(keys: &Object, vocabulary: &Vocabulary) -> Result<Family, TextError> {
    let name: Option<String> = keys.get("tokenizer.ggml.pre")?;
    let preset = gguf_presets::find(name.as_deref().unwrap_or("default"))?;
    Ok(Family {
        normalizer: Normalizer::default(),
        steps: preset.steps()?,
        merges: merge_list::read(keys, "tokenizer.ggml.merges", vocabulary, Repeats::FirstWins)?,
        fallback: Fallback::default(),
        whole_words: preset.like_llama3,
        spelling: Spelling { byte_level: true, ..Spelling::default() },
        adds_bos: preset.like_llama3,
        default_ids: [None, None],
    })
}

fn sentence_piece(keys: &Object, vocabulary: &Vocabulary) -> Result<Family, TextError> {
    let pads_first_word = keys.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let pad = pads_first_word.then(|| Rewrite::Prepend(SPACE.into()));
    let spaces = Rewrite::Replace { from: " ".into(), to: SPACE.into() };
    // JSON has no infinity, and writes null in its place.
    let scores: Vec<Option<f32>> = keys.require("tokenizer.ggml.scores")?;
    check_count("scores", scores.len(), vocabulary.ids().len())?;
    Ok(Family {
        normalizer: Normalizer(pad.into_iter().chain([spaces]).collect()),
        steps: Vec::new(),
        merges: Merges::scored(scores.into_iter().map(|score| score.unwrap_or(f32::MIN))),
        fallback: Fallback {
            bytes: true,
            unknown: token_id(keys, "unknown", vocabulary)?,
            ..Fallback::default()
        },
        whole_words: false,
        spelling: Spelling {
            byte_level: false,
            space: Some(SPACE),
            byte_tokens: true,
            pads_first_word,
        },
        adds_bos: true,
        default_ids: [Some(1), Some(2)],
    })
}

fn check_keys_are_known(keys: &Object) -> Result<(), TextError> {
    let is_unknown = |name: &str| !KNOWN_KEYS.contains(&name) && !name.contains("_token_id");
    let unknown = keys.fields().find(|(key, value)| {
        key.strip_prefix("tokenizer.ggml.").is_some_and(is_unknown) && *value != "false"
    });
    unknown.map_or(Ok(()), |(key, _)| {
        Err(TextError::unsupported(
            GGUF,
            format!("`{key}`"),
            "a tokenizer.json, or without that key",
        ))
    })
}

fn check_count(name: &str, count: usize, tokens: usize) -> Result<(), TextError> {
    let cause = || TextError::malformed(GGUF, format!("it has {tokens} tokens but {count} {name}"));
    (count == tokens).then_some(()).ok_or_else(cause)
}

/// Some converters write an id out of range for a token that the model lacks.
fn token_id(keys: &Object, name: &str, vocabulary: &Vocabulary) -> Result<Option<u32>, TextError> {
    let id: Option<i64> = keys.get(&format!("tokenizer.ggml.{name}_token_id"))?;
    Ok(id.and_then(|id| id.try_into().ok()).filter(|id| vocabulary.ids().contains(id)))
}

fn read_vocabulary(keys: &Object) -> Result<Vocabulary, TextError> {
    let mut census = Census::default();
    keys.each(TOKENS, |Text(text)| {
        census.count(census.ids() as u32, &text);
        Ok(())
    })?;
    let types: Vec<u8> =
        keys.get("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; census.ids()]);
    check_count("token types", types.len(), census.ids())?;

    let (mut vocabulary, mut id) = (Vocabulary::with_room(&census), 0);
    keys.each(TOKENS, |Text(text)| {
        let kind = match types[id as usize] {
            _ if END_TOKENS.contains(&&*text) => Kind::Control,
            // llama.cpp matches this whole in any vocabulary, though in Qwen's it is only HTML.
            1 if text == "</s>" => Kind::Added,
            1 | 6 => Kind::Merged,
            2 | 3 => Kind::Control,
            4 => Kind::Added,
            0 | 5 => Kind::Unused,
            other => return Err(format!("token {id} has the unknown type {other}")),
        };
        vocabulary.define(id, &text, kind);
        id += 1;
        Ok(())
    })?;
    Ok(vocabulary)
}

/// The tokens that are matched whole, longest first.
fn added_tokens(keys: &Object, vocabulary: &Vocabulary) -> Result<Vec<AddedToken>, TextError> {
    // GGUF has no flags for tokens, so llama.cpp restores Phi-3's from the model's name.
    let name = keys.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let mut added: Vec<_> = (vocabulary.ids())
        .filter(|&id| matches!(vocabulary.kind(id), Kind::Added | Kind::Control))
        .map(|id| AddedToken {
            id,
            content: vocabulary.text(id).into(),
            control: vocabulary.kind(id) == Kind::Control,
            rstrip: is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&vocabulary.text(id)),
            ..AddedToken::default()
        })
        .collect();
    added.sort_by_key(|token| Reverse(token.content.len()));
    Ok(added)
}
