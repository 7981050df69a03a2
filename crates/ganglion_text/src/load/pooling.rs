//! Reads the pooling mode for embeddings from the files of `sentence-transformers` or from GGUF
//! metadata.

use serde::Deserialize;

use super::json::Object;
use super::{Files, read_config};
use crate::TextError;

const CONFIG: &str = "1_Pooling/config.json";
const MODULES: &str = "modules.json";
const GGUF: &str = "gguf_pooling.json";
/// llama.cpp's `llama_pooling_type`, in order.
const GGUF_MODES: [&str; 5] = ["none", "mean", "cls", "lasttoken", "rank"];

/// How a text's final hidden states are reduced to one embedding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// The hidden state of the last token.
    LastToken,
    /// The mean of all tokens' hidden states.
    Mean,
}

/// The pooling that the files name, if they name one.
pub(crate) fn load(files: &Files) -> Result<Option<Pooling>, TextError> {
    check_modules(files)?;
    let (file, modes) = if let Some(text) = read_config(files, CONFIG)? {
        (CONFIG, modes(&Object::parse(CONFIG, &text)?)?)
    } else if let Some(text) = read_config(files, GGUF)? {
        let number: usize = Object::parse(GGUF, &text)?.require("pooling_type")?;
        ("the GGUF file", GGUF_MODES.get(number).map_or(number.to_string(), |it| (*it).into()))
    } else {
        return Ok(None);
    };
    match &*modes {
        "" | "none" => Ok(None),
        "lasttoken" => Ok(Some(Pooling::LastToken)),
        "mean" | "mean_tokens" => Ok(Some(Pooling::Mean)),
        _ => Err(TextError::unsupported(
            file,
            format_args!("the pooling {modes:?}"),
            "last-token or mean pooling",
        )),
    }
}

/// The modes whose results are concatenated, joined by `+`. Older files have a flag for each.
fn modes(config: &Object) -> Result<String, TextError> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Modes {
        One(String),
        Several(Vec<String>),
    }
    let flags = config.fields().filter(|&(_, value)| value == "true");
    let flagged = flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    Ok(match config.get("pooling_mode")? {
        Some(Modes::One(mode)) => mode,
        Some(Modes::Several(modes)) => modes.join("+"),
        None => flagged.collect::<Vec<_>>().join("+"),
    })
}

/// Refuses a model that passes its pooled state through further layers.
fn check_modules(files: &Files) -> Result<(), TextError> {
    #[derive(Deserialize)]
    struct Module {
        r#type: String,
    }
    let Some(text) = read_config(files, MODULES)? else { return Ok(()) };
    let modules: Vec<Module> =
        serde_json::from_str(&text).map_err(|cause| TextError::malformed(MODULES, cause))?;
    let mut classes = modules.iter().filter_map(|module| module.r#type.rsplit('.').next());
    match classes.find(|class| !["Transformer", "Pooling", "Normalize"].contains(class)) {
        Some(class) => Err(TextError::unsupported(
            MODULES,
            format_args!("the module {class:?}"),
            "only pooling and normalisation after its transformer",
        )),
        None => Ok(()),
    }
}
