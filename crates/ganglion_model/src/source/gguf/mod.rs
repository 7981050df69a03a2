//! A GGUF model, in one file or split over several.

mod cursor;
mod header;
mod parts;

use std::{
    io::{self, BufWriter, Write},
    sync::Arc,
};

use ganglion_kernels::dequantize;
use header::{Header, MAX_TENSORS};
pub(crate) use parts::{Parts, Split};
use serde_json::{Map, Value, json};

use super::{
    allowance::Allowance,
    blob::{Blob, TextSink},
    checkpoint::{Checkpoint, Entry},
};
use crate::{
    Error, Result,
    family::{Dialect, Family, Settings, powerinfer, split_layer},
    validate,
};

/// The text files that its metadata becomes.
pub(crate) const TOKENIZER: &str = "gguf_tokenizer.json";
pub(crate) const SAMPLING: &str = "gguf_sampling.json";
const POOLING: &str = "gguf_pooling.json";

/// Divides RoPE's frequencies: how GGUF stores Llama 3's scaling, and the pairs that Gemma's global
/// layers leave still. It is for a model's first RoPE.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Marks a low-bit file whose matrices have been rotated. Nothing else tells it from a plain one.
const HADAMARD: &str = "prism.hadamard.version";

/// `files` are the model's parts, in order. There is at least one.
pub(crate) fn read(files: Vec<Arc<dyn Blob>>, allowance: &Allowance) -> Result<Checkpoint> {
    let first = files[0].clone();
    let file = first.name();
    let header = Header::read(&*first, &mut io::sink(), allowance)?;
    let count = header.metadata.get("split.count").and_then(Value::as_u64).unwrap_or(1);
    if count.max(1) != files.len() as u64 {
        let advice = format!("Keep them together, named as in model-00001-of-{count:05}.gguf");
        return Err(Error::unsupported(file, format!("this is one of {count} parts"), advice));
    }

    if header.metadata.contains_key(HADAMARD) {
        let problem = "its weights need a Hadamard transform, which is not supported";
        return Err(Error::unsupported(file, problem, "Choose a file that was made without one"));
    }

    let name = header.metadata.get("general.architecture").and_then(Value::as_str);
    let name = name.ok_or_else(|| Error::damaged(file, "`general.architecture` is not set"))?;
    let is_powerinfer = header.is_powerinfer;
    let family = match is_powerinfer {
        true => Family::find_powerinfer(file, name)?,
        false => Family::find(file, Dialect::Gguf, name)?,
    };
    let own = |(key, value): (&String, &Value)| {
        Some((key.strip_prefix(name)?.strip_prefix('.')?.to_owned(), value.clone()))
    };
    let threshold = header.metadata.get_key_value(powerinfer::THRESHOLD);
    let threshold = threshold.map(|(key, value)| (key.clone(), value.clone()));
    let values = header.metadata.iter().filter_map(own).chain(threshold).collect();
    let mut settings = family.complete(Settings::new(file, Dialect::Gguf, values));

    let mut entries = header.entries(0)?;
    for (index, part) in files.iter().enumerate().skip(1) {
        entries.extend(Header::read(&**part, &mut io::sink(), allowance)?.entries(index)?);
        if entries.len() as u64 > MAX_TENSORS {
            return Err(Error::damaged(
                file,
                format!("its parts have more than {MAX_TENSORS} tensors"),
            ));
        }
    }
    let divisors: Vec<_> = entries.extract_if(.., |entry| entry.name == ROPE_DIVISORS).collect();
    settings.list_tensors(entries.iter().map(|entry| (&*entry.name, &*entry.dims)));
    // The key is optional, and llama.cpp does not go by it.
    let table = entries.iter().find(|entry| entry.name == "token_embd.weight");
    if let Some(&rows) = table.and_then(|table| table.dims.first()) {
        settings.values.insert("vocab_size".to_owned(), rows.into());
    }

    Checkpoint::read(file, (family, &settings), &files, |empty| {
        let mut checkpoint = Checkpoint { down_by_neuron: is_powerinfer, ..empty };
        divisors.iter().try_for_each(|entry| divide_frequencies(&mut checkpoint, entry))?;
        let model = &checkpoint.architecture;
        let skipped = family.skipped_blocks(model, settings.mtp_layers()?);
        let is_run =
            |it: &&Entry| split_layer(&it.name).is_none_or(|(it, _)| !skipped.contains(&it));
        // In PowerInfer's files, its rows would be taken for neurons.
        let is_foreign = |name: &str| is_powerinfer && name.ends_with("ffn_down.weight");
        let purpose = |name: &str| family.purpose(model, name).filter(|_| !is_foreign(name));
        let entries: Vec<_> =
            entries.iter().filter(is_run).map(|it| (purpose(&it.name), it)).collect();
        checkpoint.fill(family, &settings, &entries)
    })
}

fn divide_frequencies(checkpoint: &mut Checkpoint, entry: &Entry) -> Result<()> {
    let blob = &checkpoint.files[entry.file];
    if let Some(rope) = checkpoint.architecture.ropes.first_mut() {
        let pairs = rope.frequencies.len();
        if entry.dims != [pairs as u64] || entry.format.is_quantized() {
            let problem = format!("`{ROPE_DIVISORS}` is not {pairs} floats");
            return Err(Error::damaged(blob.name(), problem));
        }
        let end = entry.offset.saturating_add(entry.format.row_bytes(pairs) as u64);
        let mut divisors = vec![0.0; pairs];
        dequantize(entry.format, &blob.read(entry.offset..end)?, &mut divisors);
        rope.frequencies.iter_mut().zip(divisors).for_each(|(value, divisor)| *value /= divisor);
    }
    validate::architecture(&checkpoint.architecture)
        .map_err(|problem| Error::damaged(blob.name(), problem))
}

pub(crate) fn copy_text(
    blob: &dyn Blob,
    sink: &mut dyn TextSink,
    allowance: &Allowance,
) -> Result<()> {
    sink.begin(TOKENIZER);
    let failed = Error::io("copy", blob.name());
    let mut out = BufWriter::with_capacity(64 << 10, &mut *sink);
    let Header { metadata, .. } = Header::read(blob, &mut out, allowance)?;
    out.flush().map_err(&failed)?;
    drop(out);

    if let Some((_, kind)) = metadata.iter().find(|(key, _)| key.ends_with(".pooling_type")) {
        sink.begin(POOLING);
        cursor::json(sink, json!({"pooling_type": kind})).map_err(&failed)?;
    }

    let own =
        |(key, value): (String, _)| Some((key.strip_prefix("general.sampling.")?.into(), value));
    let sampling: Map<_, _> = metadata.into_iter().filter_map(own).collect();
    // Even an empty one, by which the cache knows that a pack has these settings.
    sink.begin(SAMPLING);
    cursor::json(sink, sampling).map_err(&failed)
}
