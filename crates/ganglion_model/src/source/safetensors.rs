//! A `transformers` checkpoint: `config.json`, and weights in one safetensors file or several.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
    path::{Component, Path},
};

use ganglion_kernels::Format;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    allowance::{Allowance, LIST_FACTOR, TREE_FACTOR},
    blob::{Folder, LocalFolder, TextSink},
    checkpoint::{Checkpoint, Entry},
    json, mxfp4,
    shard_names::{self, MAX_NAME_BYTES, MAX_SHARDS},
    sniff,
    tensors::Tensors,
};
use crate::{
    Architecture, Error, Part, Result,
    family::{Dialect, Family, Settings, split_layer},
    manifest::MAX_TEXT_BYTES,
    validate,
};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// Marks a `sentence-transformers` model, which makes embeddings.
const POOLING: &str = "1_Pooling/config.json";

const TEXT_FILES: [&str; 10] = [
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    CONFIG,
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    PROCESSOR_TEMPLATE,
    "modules.json",
    POOLING,
];

/// Marks the folder of a `LoRA` or another adapter, which `transformers` applies to the weights.
pub(crate) const ADAPTER: &str = "adapter_config.json";

pub(crate) const SENTENCEPIECE: &str = "tokenizer.model";
pub(crate) const TEKKEN: &str = "tekken.json";

/// What comes before the text model's tensors' names, alone or beside a vision or audio model.
const PREFIXES: [&str; 7] = [
    "language_model.backbone.",
    "backbone.",
    "language_model.model.",
    "language_model.",
    "model.language_model.",
    "model.text_model.",
    "model.",
];

/// Of a file's header, or of the index of shards.
pub(super) const MAX_HEADER_BYTES: u64 = 32 << 20;
/// It is parsed into a tree, which can be many times its size.
const MAX_CONFIG_BYTES: u64 = 2 << 20;

pub(super) const ORIGINAL_WEIGHTS: &str =
    "Use the model's original weights in safetensors, or a GGUF file of it";

/// The files that hold the weights.
pub(crate) struct Shards {
    files: BTreeSet<String>,
    /// The file of each tensor, if there is an index.
    index: Option<BTreeMap<String, String>>,
}

impl Shards {
    /// `chosen` is a file that the user named: the whole checkpoint, unless it is in the index.
    fn find(folder: &dyn Folder, chosen: Option<&str>, allowance: &Allowance) -> Result<Self> {
        Self::choose(folder, chosen, || Self::indexed(folder, allowance))
    }

    /// The files that [`find`](Self::find) would give, or none. It needs no allowance, since it only
    /// [scans](shard_names) an index.
    pub fn list(folder: &LocalFolder, chosen: Option<&str>) -> BTreeSet<String> {
        let scanned = || {
            let blob = folder.open(INDEX)?;
            blob.check_at_most(MAX_HEADER_BYTES)?;
            let mut files = shard_names::scan(blob.stream(0..blob.len(), None)?);
            files.retain(|file| stays_inside(file));
            Ok(Self { files, index: None })
        };
        Self::choose(folder, chosen, scanned).map(|shards| shards.files).unwrap_or_default()
    }

    fn choose(
        folder: &dyn Folder,
        chosen: Option<&str>,
        read_index: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        let single = |file: &str| Self { files: [file.to_owned()].into(), index: None };
        // As in `transformers`, the single file wins: an index and its shards can outlive a merge.
        if folder.contains(WEIGHTS) && chosen.is_none_or(|file| file == WEIGHTS) {
            return Ok(single(WEIGHTS));
        }
        match (folder.contains(INDEX).then(read_index).transpose()?, chosen) {
            (Some(shards), Some(file)) if shards.files.contains(file) => Ok(shards),
            (_, Some(file)) => Ok(single(file)),
            (Some(shards), None) => Ok(shards),
            (None, None) => Err(lacks(folder, WEIGHTS)),
        }
    }

    fn indexed(folder: &dyn Folder, allowance: &Allowance) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let blob = folder.open(INDEX)?;
        let Index { weight_map } = json::read(&*blob, MAX_HEADER_BYTES, LIST_FACTOR, allowance)?;
        let files: BTreeSet<_> = weight_map.values().cloned().collect();
        validate::count("the number of shards", files.len().max(1), MAX_SHARDS)
            .map_err(|problem| Error::damaged(blob.name(), problem))?;
        if files.iter().any(|file| file.len() > MAX_NAME_BYTES) {
            let problem = format!("the name of a shard is over {MAX_NAME_BYTES} bytes long");
            return Err(Error::damaged(blob.name(), problem));
        }
        if let Some(file) = files.iter().find(|file| !stays_inside(file)) {
            let problem = format!("it names `{file}`, which is outside its folder");
            return Err(Error::damaged(blob.name(), problem));
        }
        Ok(Self { files, index: Some(weight_map) })
    }
}

fn stays_inside(file: &str) -> bool {
    let mut parts = Path::new(file).components();
    !file.contains('\\') && parts.all(|p| matches!(p, Component::Normal(_) | Component::CurDir))
}

pub(super) fn read(
    folder: &dyn Folder,
    chosen: Option<&str>,
    allowance: &Allowance,
) -> Result<Checkpoint> {
    if folder.contains(ADAPTER) {
        let problem = format!("it has an adapter ({ADAPTER}), and adapters are not supported");
        let advice = "Merge it into the weights with PEFT's `merge_and_unload`, or move its files away to run the base model";
        return Err(Error::unsupported(folder.name(), problem, advice));
    }
    let (family, mut settings, block) = read_config(folder, allowance)?;
    // Whatever the settings alone rule out is refused before any other file is fetched.
    family.describe(&settings)?;
    let Shards { files, index } = Shards::find(folder, chosen, allowance)?;
    if let Some(named) = settings.values.get("transformers_weights").and_then(Value::as_str)
        && chosen.is_none()
        && named != if index.is_some() { INDEX } else { WEIGHTS }
    {
        let problem = format!("`transformers_weights` says that the weights are in {named}");
        return Err(Error::unsupported(settings.file, problem, "Give that file's path on disk"));
    }
    let (mut blobs, mut tensors) = (Vec::new(), Tensors::default());
    for (file, shard) in files.iter().enumerate() {
        blobs.push(folder.open(shard)?);
        let is_indexed =
            |name: &String| index.as_ref().is_none_or(|it| it.get(name) == Some(shard));
        tensors.add((&*blobs[file], file), is_indexed, allowance)?;
    }
    let Tensors { entries, unusable, constants, .. } = tensors.pair(folder.name(), block)?;
    settings.list_tensors(entries.iter().map(|entry| (short(&entry.name), &*entry.dims)));
    settings.values.extend(constants.into_iter().map(|(name, it)| (short(&name).to_owned(), it)));

    Checkpoint::read(folder.name(), (family, &settings), &blobs, |mut checkpoint| {
        let (model, source) = (&checkpoint.architecture, (family, &settings));
        for (name, cause) in &unusable {
            if is_text_model(model, source, folder.name(), name)? {
                return Err(cause.error(name, folder.name(), |file| blobs[file].name()));
            }
        }
        let mut wanted = Vec::new();
        for entry @ Entry { name, format, file, .. } in &entries {
            let stem = name.strip_suffix(mxfp4::CODES).filter(|_| *format == Format::Mxfp4);
            if is_text_model(model, source, blobs[*file].name(), name)? {
                wanted.push((family.purpose(model, short(stem.unwrap_or(name))), entry));
            }
        }
        // An embedding model is saved without its output matrix, even if that was not tied.
        let mut purposes = wanted.iter().filter_map(|(purpose, _)| *purpose);
        checkpoint.tied |=
            folder.contains(POOLING) && !purposes.any(|it| it.parts.contains(&Part::Output));
        checkpoint.fill(family, &settings, &wanted)
    })
}

/// A tensor's name within the text model.
fn short(name: &str) -> &str {
    PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}

/// Whether the tensor of this `name`, in a `file`, is neither for another modality nor for a head
/// that is not run.
fn is_text_model(
    model: &Architecture,
    (family, settings): (&Family, &Settings),
    file: &str,
    name: &str,
) -> Result<bool> {
    let skipped = family.skipped_blocks(model, settings.drafting_layers()?);
    Ok(match split_layer(short(name)) {
        Some((block, _)) if block >= skipped.end => {
            let layers = family.skipped_blocks(model, 0).end;
            let problem =
                format!("it has the tensor `{name}`, but its {CONFIG} counts only {layers} layers");
            let advice = "Correct `num_hidden_layers`, or save the model again";
            return Err(Error::unsupported(file, problem, advice));
        }
        Some((block, name)) => block < skipped.start && !name.ends_with("rotary_emb.inv_freq"),
        None if short(name).starts_with("mtp.layers.0.") => model.head_layer().is_some(),
        None => {
            family.purpose(model, short(name)).is_some()
                || matches!(short(name), "norm.bias" | "lm_head.bias")
        }
    })
}

/// The family, its settings, and the size of the blocks that share an FP8 scale.
fn read_config(
    folder: &dyn Folder,
    allowance: &Allowance,
) -> Result<(&'static Family, Settings, Option<[u64; 2]>)> {
    if !folder.contains(CONFIG) {
        return Err(lacks(folder, CONFIG));
    }
    let blob = folder.open(CONFIG)?;
    let file = blob.name().to_owned();
    let mut values: Map<String, Value> =
        json::read(&*blob, MAX_CONFIG_BYTES, TREE_FACTOR, allowance)?;
    let is_foreign = |config: &&Value| {
        !config.is_null() && config["quant_method"] != "mxfp4" && config["quant_method"] != "fp8"
    };
    if let Some(quantization) = values.get("quantization_config").filter(is_foreign) {
        let method = quantization["quant_method"].as_str().unwrap_or("another tool");
        let problem = format!("weights quantized by {method} are not supported");
        return Err(Error::unsupported(file, problem, ORIGINAL_WEIGHTS));
    }
    let block = values.get("quantization_config").map(|it| &it["weight_block_size"]);
    let block = block.and_then(|block| <[u64; 2]>::deserialize(block).ok());
    if let Some(Value::Object(mut text)) = values.remove("text_config") {
        for key in ["model_type", "tie_word_embeddings", "backbone_hidden_size"] {
            // Either level may be the one that ties the embeddings.
            let is_unsaid = text.get(key).is_none_or(|own| own.is_null() || own == false);
            text.extend(
                values.remove_entry(key).filter(|(_, outer)| is_unsaid && !outer.is_null()),
            );
        }
        values = text;
    }
    let name = values.get("model_type").and_then(Value::as_str);
    let name = name.ok_or_else(|| Error::damaged(&file, "`model_type` is not set"))?;
    let family = Family::find(&file, Dialect::Transformers, name)?;
    Ok((family, family.complete(Settings::new(&file, Dialect::Transformers, values)), block))
}

/// Says what the folder holds in place of `file`.
fn lacks(folder: &dyn Folder, file: &str) -> Error {
    let mut files = folder.list();
    files.sort();
    let ending = |suffix| files.iter().find(|name| name.ends_with(suffix));
    let pickle =
        files.iter().find(|name| name.starts_with("pytorch_model") || name.ends_with(".pth"));
    let advice = match (ending(".safetensors"), ending(".gguf"), pickle) {
        (Some(other), ..) if other.contains("-of-") && file == WEIGHTS => format!("Add {INDEX}"),
        (Some(other), ..) if file == WEIGHTS => format!("To use {other}, give its path on disk"),
        (None, Some(other), _) => format!("To use {other}, give its path on disk"),
        (None, None, Some(other)) => format!("{other} is not supported. {ORIGINAL_WEIGHTS}"),
        _ => sniff::SUPPORTED.to_owned(),
    };
    Error::unsupported(folder.name(), format!("there is no {file}"), advice)
}

/// The names of the files that a tokenizer is read from, whether or not the folder has them.
pub(super) fn text_files(folder: &dyn Folder) -> Vec<&'static str> {
    let stand_ins: &[_] = match [TOKENIZER, SENTENCEPIECE, TEKKEN].map(|it| folder.contains(it)) {
        [false, true, _] => &[SENTENCEPIECE, "added_tokens.json"],
        [false, _, true] => &[TEKKEN],
        _ => &[],
    };
    [&TEXT_FILES, stand_ins].concat()
}

/// Whether `path` has the name of a checkpoint's settings or tokenizer, and lies beside weights.
pub(crate) fn is_checkpoint_file(path: &Path) -> bool {
    let is_named = |path: &Path| {
        let folder = LocalFolder::new(path.parent().unwrap_or(path));
        let mut names = TEXT_FILES.into_iter().chain([INDEX, SENTENCEPIECE, TEKKEN, ADAPTER]);
        names.any(|name| path.ends_with(name))
            && folder.list().iter().any(|file| file.ends_with(".safetensors"))
    };
    is_named(path) || path.canonicalize().is_ok_and(|target| is_named(&target))
}

pub(super) fn copy_text(folder: &dyn Folder, sink: &mut dyn TextSink) -> Result<()> {
    let mut names = text_files(folder);
    names.retain(|name| folder.contains(name));
    if names.is_empty() {
        return Err(lacks(folder, TOKENIZER));
    }
    for name in names {
        let blob = folder.open(name)?;
        blob.check_at_most(MAX_TEXT_BYTES)?;
        let mut stream = blob.stream(0..blob.len(), None)?;
        let mut head = Vec::new();
        let failed = Error::io("read", blob.name());
        stream.by_ref().take(sniff::HEAD_BYTES).read_to_end(&mut head).map_err(&failed)?;
        sniff::refuse_stand_in(blob.name(), &head)?;
        sink.begin(name);
        io::copy(&mut head.chain(stream), sink).map_err(&failed)?;
    }
    Ok(())
}
