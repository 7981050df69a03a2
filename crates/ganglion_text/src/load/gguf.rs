//! A tokenizer from GGUF metadata, set up to give llama.cpp's ids.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::configs::Ids;
use super::json::{Object, Text};
use super::merge_list::{self, Repeats};
use super::{Files, GGUF, Parts, gguf_presets, sampling};
use crate::TextError;
use crate::template::Template;
use crate::tokenizer::{
    AddedSet, AddedToken, Bpe, Fallback, Kind, Matches, Merges, Normalizer, Padding, Rewrite,
    Spelling, Step, Tokenizer, Vocabulary, VocabularySize,
};

const TOKENS: &str = "tokenizer.ggml.tokens";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
const SPACE: char = '▁';

/// Keys that are read, or that have no bearing on a BPE's ids.
const KNOWN_KEYS: [&str; 18] = [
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
    "clean_spaces",
    "normalizer.nfc",
    "metaspace.prepend_scheme",
];

/// A GGUF file has no `generation_config.json`, so further end tokens are known by their names.
const END_TOKENS: [&str; 15] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|eot|>",
    "<｜end▁of▁sentence｜>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<turn|>",
    "[EOS]",
    "[EOT]",
    GEMMA4_CALL_END,
];
/// These end a reply where the file calls them control tokens. Elsewhere they are text.
const ENDS_IF_CONTROL: [&str; 2] = ["</s>", "<|end|>"];
const GEMMA4_CALL_END: &str = "<|tool_response>";

/// The settings that depend on `tokenizer.ggml.model`.
struct Family {
    rewrites: Vec<Rewrite>,
    steps: Vec<Step>,
    merges: Merges,
    fallback: Fallback,
    whole_words: bool,
    spelling: Spelling,
    adds_bos: bool,
    /// The ids of BOS and EOS where the file gives none.
    default_ids: [Option<u32>; 2],
}

pub(super) fn load(files: &Files, text: &str) -> Result<Parts, TextError> {
    let keys = Object::parse(GGUF, text)?;
    let read_family = match keys.require::<String>("tokenizer.ggml.model")?.as_str() {
        "gpt2" => byte_level,
        "llama" => sentence_piece,
        "gemma4" => gemma4,
        other => {
            return Err(TextError::unsupported(
                GGUF,
                format!("a `{other}` tokenizer"),
                "`gpt2`, `llama` or `gemma4`",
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
    let control = |text| vocabulary.id(text).filter(|&id| vocabulary.kind(id) == Kind::Control);
    let by_name = END_TOKENS.into_iter().chain(ENDS_IF_CONTROL).map(control);
    let ends = [eos, id("eot")?, id("eom")?].into_iter().chain(by_name).flatten().collect();
    let nfc = keys.flag("tokenizer.ggml.normalizer.nfc")?.then_some(Rewrite::Nfc);
    let adds_eos = keys.flag("tokenizer.ggml.add_eos_token")?;
    let default: Option<String> = keys.get("tokenizer.chat_template")?;
    let tool_use: Option<String> = keys.get("tokenizer.chat_template.tool_use")?;

    let added = added_tokens(&keys, &vocabulary)?;
    let same_length = added.chunk_by(|a, b| a.content.len() == b.content.len());
    Ok(Parts {
        template: Template::new(GGUF, default.as_deref(), tool_use.as_deref()),
        named,
        prefix: bos.filter(|_| family.adds_bos).into_iter().collect(),
        suffix: eos.filter(|_| adds_eos).into_iter().collect(),
        prefixes_chats: true,
        ends,
        sampling: sampling::load(files)?,
        suppressed: keys
            .get("tokenizer.ggml.suppress_tokens")?
            .map_or_else(Vec::new, |ids: Ids| ids.into_valid().collect()),
        tokenizer: Tokenizer {
            // llama.cpp looks for the longest tokens first, wherever in the text they are.
            added: same_length.map(|tokens| AddedSet::new(tokens.iter().cloned())).collect(),
            normalizer: Normalizer(nfc.into_iter().chain(family.rewrites).collect()),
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
    if keys.get(PREPEND_SCHEME)?.is_some_and(|it: Padding| it != Padding::Never) {
        return Err(unknown_key(PREPEND_SCHEME));
    }
    Ok(Family {
        rewrites: Vec::new(),
        steps: preset.steps()?,
        merges: listed_merges(keys, vocabulary)?,
        fallback: Fallback::default(),
        whole_words: preset.whole_words,
        spelling: Spelling { byte_level: true, ..Spelling::default() },
        adds_bos: keys.get(ADD_BOS)?.unwrap_or(preset.adds_bos),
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
        rewrites: pad.into_iter().chain([spaces]).collect(),
        steps: Vec::new(),
        merges: Merges::scored(scores.into_iter().map(|score| score.unwrap_or(f32::MIN))),
        fallback: Fallback {
            bytes: true,
            unknown: token_id(keys, "unknown", vocabulary)?,
            ..Fallback::default()
        },
        whole_words: false,
        spelling: piece_spelling(pads_first_word),
        adds_bos: keys.get(ADD_BOS)?.unwrap_or(true),
        default_ids: [Some(1), Some(2)],
    })
}

/// SentencePiece's spelling, with a list of merges in place of its scores.
fn gemma4(keys: &Object, vocabulary: &Vocabulary) -> Result<Family, TextError> {
    let padding = keys.get(PREPEND_SCHEME)?.unwrap_or(Padding::Never);
    let lines = Step::split(GGUF, r"\n+", Matches::Isolated)?;
    Ok(Family {
        rewrites: Vec::new(),
        steps: vec![Step::Spaces { space: SPACE, padding }, lines],
        merges: listed_merges(keys, vocabulary)?,
        fallback: Fallback { bytes: true, ..Fallback::default() },
        whole_words: false,
        spelling: piece_spelling(padding != Padding::Never),
        // Early files set `add_bos_token` to false, but the model does not work without BOS.
        adds_bos: true,
        default_ids: [None, None],
    })
}

fn listed_merges(keys: &Object, vocabulary: &Vocabulary) -> Result<Merges, TextError> {
    merge_list::read(keys, "tokenizer.ggml.merges", vocabulary, Repeats::FirstWins)
}

fn piece_spelling(pads_first_word: bool) -> Spelling {
    Spelling { byte_level: false, space: Some(SPACE), byte_tokens: true, pads_first_word }
}

fn check_keys_are_known(keys: &Object) -> Result<(), TextError> {
    let is_unknown = |name: &str| !KNOWN_KEYS.contains(&name) && !name.contains("_token_id");
    let unknown = keys.fields().find(|(key, value)| {
        key.strip_prefix("tokenizer.ggml.").is_some_and(is_unknown) && *value != "false"
    });
    unknown.map_or(Ok(()), |(key, _)| Err(unknown_key(key)))
}

fn unknown_key(key: &str) -> TextError {
    TextError::unsupported(GGUF, format!("`{key}`"), "a tokenizer.json, or without that key")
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
    let (mut census, mut is_gemma4) = (VocabularySize::default(), false);
    keys.each(TOKENS, |Text(text)| {
        census.count(census.ids() as u32, &text);
        is_gemma4 |= text == GEMMA4_CALL_END;
        Ok(())
    })?;
    let types: Vec<u8> =
        keys.get("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; census.ids()]);
    check_count("token types", types.len(), census.ids())?;

    let (mut vocabulary, mut id) = (Vocabulary::with_room(GGUF, &census)?, 0);
    keys.each(TOKENS, |Text(text)| {
        let kind = match types[id as usize] {
            _ if END_TOKENS.contains(&&*text) => Kind::Control,
            // llama.cpp matches this whole in any other vocabulary, though in Qwen's it is only HTML.
            1 if text == "</s>" && !is_gemma4 => Kind::Added,
            // Older converters give their padding this type.
            4 if text == format!("[PAD{id}]") => Kind::Unused,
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
