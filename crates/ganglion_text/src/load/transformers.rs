//! A model as `transformers` saves it: `tokenizer.json`, and the files around it that name its
//! special tokens, its template and its end tokens.

use super::configs::Configs;
use super::json::Object;
use super::merge_list::{self, Repeats};
use super::stages::{self, DecoderSpec, NormalizerSpec, PostProcessorSpec, PreTokenizerSpec};
use super::{Files, Parts, TOKENIZER, read_text, sampling};
use crate::TextError;
use crate::tokenizer::{
    AddedSet, AddedToken, Bpe, Fallback, Kind, Normalizer, Spelling, Step, Tokenizer, Vocabulary,
    VocabularySize,
};

pub(super) fn load(files: &Files) -> Result<Parts, TextError> {
    let text = read_text(files, TOKENIZER)?.ok_or(TextError::NoTokenizer)?;
    let spec = Object::parse(TOKENIZER, &text)?;
    let mut added: Vec<AddedToken> = spec.get("added_tokens")?.unwrap_or_default();
    let Configs { named, template, mut ends, suppressed } = Configs::read(files, &mut added)?;
    // DeepSeek's files leave markup such as `<｜User｜>` unmarked, and a user could then write it.
    for token in &mut added {
        token.control |= token.content.starts_with("<｜") && token.content.ends_with("｜>");
    }

    let model = spec.child("model")?;
    check_is_plain_bpe(&model)?;
    let mut vocabulary = read_vocabulary(&model, &added, text.len())?;
    for content in named.values() {
        if let Some(id) = vocabulary.id(content).filter(|&id| vocabulary.kind(id) == Kind::Merged) {
            vocabulary.define(id, content, Kind::Control);
            added.push(AddedToken {
                id,
                content: content.clone(),
                control: true,
                ..AddedToken::default()
            });
        }
    }
    ends.extend(named.get("eos_token").and_then(|content| vocabulary.id(content)));

    let (mut prefix, mut suffix) = (Vec::new(), Vec::new());
    if let Some(processor) = spec.get::<PostProcessorSpec>("post_processor")? {
        processor.wrap(&mut prefix, &mut suffix)?;
    }
    if let Some(id) = prefix.iter().chain(&suffix).find(|id| !vocabulary.ids().contains(id)) {
        return Err(TextError::malformed(
            TOKENIZER,
            format!("its post_processor adds {id}, which is not a token id"),
        ));
    }
    let tokenizer = assemble(&spec, read_bpe(&model, vocabulary)?, &added)?;
    Ok(Parts {
        tokenizer,
        template,
        named,
        prefix,
        suffix,
        prefixes_chats: false,
        ends,
        suppressed,
        sampling: sampling::load(files)?,
    })
}

fn check_is_plain_bpe(model: &Object) -> Result<(), TextError> {
    let refuse = |feature| {
        Err(TextError::unsupported(TOKENIZER, feature, "a byte-level or SentencePiece BPE"))
    };
    if let Some(name) = model.get::<String>("type")?.filter(|name| name != "BPE") {
        return refuse(format!("a {name} model"));
    }
    for key in ["continuing_subword_prefix", "end_of_word_suffix"] {
        if model.get::<String>(key)?.is_some_and(|affix| !affix.is_empty()) {
            return refuse(format!("`{key}`"));
        }
    }
    if model.get::<f32>("dropout")?.is_some_and(|rate| rate > 0.0) {
        return refuse("`dropout`".into());
    }
    Ok(())
}

fn read_vocabulary(
    model: &Object,
    added: &[AddedToken],
    file_bytes: usize,
) -> Result<Vocabulary, TextError> {
    let mut census = VocabularySize::default();
    added.iter().for_each(|token| census.count(token.id, &token.content));
    model.each_token("vocab", |text, id| {
        census.count(id, text);
        Ok(())
    })?;
    if census.ids() > file_bytes {
        let cause = format!("id {} is far beyond the number of its tokens", census.ids() - 1);
        return Err(TextError::malformed(TOKENIZER, cause));
    }

    let mut vocabulary = Vocabulary::with_room(TOKENIZER, &census)?;
    // An added token may rename a placeholder, so it claims its id first.
    for token in added {
        let kind = if token.control { Kind::Control } else { Kind::Added };
        if !vocabulary.define(token.id, &token.content, kind) {
            return Err(TextError::malformed(
                TOKENIZER,
                format!("two added tokens have id {}", token.id),
            ));
        }
    }
    model.each_token("vocab", |text, id| {
        let is_added = matches!(vocabulary.kind(id), Kind::Added | Kind::Control);
        let defined = is_added || vocabulary.define(id, text, Kind::Merged);
        defined.then_some(()).ok_or_else(|| format!("two tokens have id {id}"))
    })?;
    Ok(vocabulary)
}

fn read_bpe(model: &Object, vocabulary: Vocabulary) -> Result<Bpe, TextError> {
    let merges = merge_list::read(model, "merges", &vocabulary, Repeats::LastWins)?;
    let unknown = model.get::<String>("unk_token")?.and_then(|text| vocabulary.id(&text));
    let fallback = Fallback {
        bytes: model.flag("byte_fallback")?,
        unknown,
        fuse_unknown: model.flag("fuse_unk")?,
        drop_first: unknown.is_none(),
    };
    Ok(Bpe { vocabulary, merges, fallback, whole_words: model.flag("ignore_merges")? })
}

fn assemble(spec: &Object, bpe: Bpe, added: &[AddedToken]) -> Result<Tokenizer, TextError> {
    let (mut normalizer, mut steps, mut spelling) =
        (Normalizer::default(), Vec::new(), Spelling::default());
    if let Some(section) = spec.get::<NormalizerSpec>("normalizer")? {
        section.append_to(&mut normalizer.0);
    }
    if let Some(section) = spec.get::<PreTokenizerSpec>("pre_tokenizer")? {
        section.append_to(&mut steps)?;
    }
    stages::check_bounds(&normalizer.0, &steps)?;
    match spec.get::<DecoderSpec>("decoder")? {
        Some(section) => section.apply_to(&mut spelling)?,
        None if matches!(steps.last(), Some(Step::Bytes)) => spelling.byte_level = true,
        None => return Err(TextError::malformed(TOKENIZER, "`decoder` is missing")),
    }
    let those =
        |keep: fn(&AddedToken) -> bool| added.iter().filter(move |token| keep(token)).cloned();
    let normalize = |token: AddedToken| AddedToken {
        content: normalizer.apply(&token.content).into(),
        ..token
    };
    Ok(Tokenizer {
        added: vec![AddedSet::new(those(|token| !token.normalized))],
        added_normalized: AddedSet::new(those(|token| token.normalized).map(normalize)),
        controls: AddedSet::new(those(|token| token.control)),
        normalizer,
        steps,
        bpe,
        spelling,
    })
}
