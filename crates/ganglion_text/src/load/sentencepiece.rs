//! SentencePiece's own file, which Llama 2's descendants may have in place of `tokenizer.json`.
//!
//! Fields are numbered as in `sentencepiece_model.proto`.

use std::collections::BTreeMap;

use super::configs::{Configs, TOKENIZER_CONFIG};
use super::json::Object;
use super::protobuf::Message;
use super::{Files, Parts, SENTENCEPIECE, read_config, read_text, sampling};
use crate::TextError;
use crate::tokenizer::{
    AddedSet, AddedToken, Bpe, Fallback, Kind, Merges, Normalizer, Padding, Rewrite, Spelling,
    Step, Tokenizer, Vocabulary, VocabularySize,
};

const ADDED: &str = "added_tokens.json";
const SPACE: char = '▁';

struct Piece<'a> {
    text: &'a str,
    score: f32,
    kind: Kind,
}

pub(super) fn load(files: &Files, bytes: &[u8]) -> Result<Parts, TextError> {
    let model = message(bytes)?;
    let section = |field| message(model.bytes(field).ok_or_else(damaged)?);
    let (trainer, normalizer) = (section(2)?, section(3)?);
    let config = read_config(files, TOKENIZER_CONFIG)?;
    let config = Object::parse(TOKENIZER_CONFIG, config.as_deref().unwrap_or("{}"))?;
    check_is_like_llama(trainer, normalizer, &config)?;

    let pieces = model.repeated(1).map(read_piece).collect::<Result<Vec<_>, _>>()?;
    let mut added = read_added(files)?;
    let Configs { mut named, template, mut ends, suppressed } = Configs::read(files, &mut added)?;
    for (name, field, default) in [("unk_token", 40, 0), ("bos_token", 41, 1), ("eos_token", 42, 2)]
    {
        let id = usize::try_from(trainer.integer(field).unwrap_or(default));
        if let Some(piece) = id.ok().and_then(|id| pieces.get(id)) {
            named.entry(name.to_owned()).or_insert_with(|| piece.text.to_owned());
        }
    }
    let mut vocabulary = read_vocabulary(&pieces, &added)?;
    // In older configs, a token is marked as special only by being listed.
    let listed = config.get::<Vec<String>>("additional_special_tokens").ok().flatten();
    for text in named.values().chain(listed.iter().flatten()) {
        if let Some(id) = vocabulary.id(text) {
            vocabulary.define(id, text, Kind::Control);
        }
    }

    let id = |name| named.get(name).and_then(|text| vocabulary.id(text));
    let (bos, eos) = (id("bos_token"), id("eos_token"));
    ends.extend(eos);
    let adds_bos = config.get("add_bos_token")?.unwrap_or(true);
    let adds_eos = config.flag("add_eos_token")?;
    let pads = config.get("add_prefix_space")?.unwrap_or(normalizer.integer(3) != Some(0));
    let padding = match (pads, config.get("legacy")?.unwrap_or(true)) {
        (false, _) => Padding::Never,
        (true, false) => Padding::First,
        (true, true) => Padding::Always,
    };
    Ok(Parts {
        tokenizer: assemble(vocabulary, &pieces, &added, padding),
        template,
        named,
        prefix: bos.filter(|_| adds_bos).into_iter().collect(),
        suffix: eos.filter(|_| adds_eos).into_iter().collect(),
        prefixes_chats: false,
        ends,
        suppressed,
        sampling: sampling::load(files)?,
    })
}

fn damaged() -> TextError {
    TextError::malformed(SENTENCEPIECE, "it is not a whole SentencePiece model")
}

fn message(bytes: &[u8]) -> Result<Message<'_>, TextError> {
    Message::new(bytes).ok_or_else(damaged)
}

fn refuse<T>(file: &'static str, feature: &str) -> Result<T, TextError> {
    Err(TextError::unsupported(file, feature, "a tokenizer.json"))
}

fn check_is_like_llama(
    trainer: Message,
    normalizer: Message,
    config: &Object,
) -> Result<(), TextError> {
    let class: Option<String> = config.get("tokenizer_class")?;
    if let Some(class) = class.filter(|class| !class.to_lowercase().starts_with("llamatokenizer")) {
        return refuse(TOKENIZER_CONFIG, &format!("`{class}`"));
    }
    let needs = [
        (trainer.integer(3) != Some(2), "a `model_type` other than BPE"),
        (trainer.integer(24) == Some(1), "`treat_whitespace_as_suffix`"),
        (trainer.integer(35) != Some(1), "`byte_fallback` turned off"),
        (normalizer.bytes(2).is_some_and(|rules| !rules.is_empty()), "normalization rules"),
        (normalizer.integer(4) != Some(0), "`remove_extra_whitespaces`"),
        (normalizer.integer(5) == Some(0), "`escape_whitespaces` turned off"),
    ];
    let need = needs.into_iter().find(|&(is_needed, _)| is_needed);
    need.map_or(Ok(()), |(_, feature)| refuse(SENTENCEPIECE, feature))
}

fn read_piece(bytes: &[u8]) -> Result<Piece<'_>, TextError> {
    let piece = message(bytes)?;
    let text = piece.bytes(1).and_then(|text| str::from_utf8(text).ok()).ok_or_else(damaged)?;
    let kind = match piece.integer(3).unwrap_or(1) {
        1 | 6 => Kind::Merged,
        2 | 3 => Kind::Control,
        4 => Kind::Added,
        5 => return refuse(SENTENCEPIECE, "pieces of the type `UNUSED`"),
        _ => return Err(damaged()),
    };
    Ok(Piece { text, score: piece.float(2).unwrap_or(0.0), kind })
}

fn read_added(files: &Files) -> Result<Vec<AddedToken>, TextError> {
    let Some(text) = read_text(files, ADDED)? else { return Ok(Vec::new()) };
    let ids: BTreeMap<String, u32> =
        serde_json::from_str(&text).map_err(|error| TextError::malformed(ADDED, error))?;
    Ok(ids
        .into_iter()
        .map(|(content, id)| AddedToken { id, content, ..AddedToken::default() })
        .collect())
}

fn read_vocabulary(pieces: &[Piece], added: &[AddedToken]) -> Result<Vocabulary, TextError> {
    let blame = |token: &AddedToken, cause| {
        let cause =
            format!("the added token `{}` has id {}, which {cause}", token.content, token.id);
        Err(TextError::malformed("added_tokens.json or tokenizer_config.json", cause))
    };
    let mut census = VocabularySize::default();
    (0..).zip(pieces).for_each(|(id, piece)| census.count(id, piece.text));
    for token in added {
        if token.id as usize > 2 * (pieces.len() + added.len()) {
            return blame(token, "is far beyond the last piece");
        }
        census.count(token.id, &token.content);
    }
    let mut vocabulary = Vocabulary::with_room(SENTENCEPIECE, &census)?;
    // An added token may rename a placeholder, so it claims its id first.
    for token in added {
        let kind = if token.control { Kind::Control } else { Kind::Added };
        if !vocabulary.define(token.id, &token.content, kind) {
            return blame(token, "belongs to another token");
        }
    }
    for (id, piece) in (0..).zip(pieces) {
        if vocabulary.kind(id) == Kind::Unused {
            vocabulary.define(id, piece.text, piece.kind);
        }
    }
    Ok(vocabulary)
}

fn assemble(
    vocabulary: Vocabulary,
    pieces: &[Piece],
    added: &[AddedToken],
    padding: Padding,
) -> Tokenizer {
    let added: BTreeMap<_, _> = added.iter().map(|token| (token.id, token)).collect();
    let whole =
        vocabulary.ids().filter(|&id| matches!(vocabulary.kind(id), Kind::Added | Kind::Control));
    let whole = whole.map(|id| AddedToken {
        id,
        content: vocabulary.text(id).into(),
        control: vocabulary.kind(id) == Kind::Control,
        ..added.get(&id).copied().cloned().unwrap_or_default()
    });
    // `transformers` cuts its tokens out first; SentencePiece finds its own once spaces are marked.
    let (outer, inner): (Vec<_>, Vec<_>) =
        whole.partition(|token| token.control || added.contains_key(&token.id));
    let pad = (padding == Padding::Always).then(|| Rewrite::Prepend(SPACE.into()));
    let spaces = Rewrite::Replace { from: " ".into(), to: SPACE.into() };
    let first_pad = (padding == Padding::First).then_some(Step::Spaces { space: SPACE, padding });
    Tokenizer {
        controls: AddedSet::new(outer.iter().filter(|token| token.control).cloned()),
        added: vec![AddedSet::new(outer)],
        normalizer: Normalizer(pad.into_iter().chain([spaces]).collect()),
        added_normalized: AddedSet::new(inner),
        steps: first_pad.into_iter().collect(),
        bpe: Bpe {
            vocabulary,
            merges: Merges::scored(pieces.iter().map(|piece| piece.score)),
            fallback: Fallback { bytes: true, ..Fallback::default() },
            whole_words: false,
        },
        spelling: Spelling {
            byte_level: false,
            space: Some(SPACE),
            byte_tokens: true,
            pads_first_word: padding != Padding::Never,
        },
    }
}
