//! The sampling settings that a model's publisher recommends.

use super::json::Object;
use super::{Files, read_config};
use crate::sampling::ExplicitSettings;
use crate::{Sampling, TextError, TextModel};

/// A file that can hold them, and its keys in the order of [`ExplicitSettings`]'s fields.
const SOURCES: [(&str, [&str; 6]); 2] = [
    (
        "generation_config.json",
        ["temperature", "top_k", "top_p", "min_p", "repetition_penalty", ""],
    ),
    ("gguf_sampling.json", ["temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n"]),
];

/// A non-numeric value is read as NaN. The model still loads, and requests that use the setting
/// fail with an error that names it.
pub(super) fn load(files: &Files) -> Result<Sampling, TextError> {
    for (file, keys) in SOURCES {
        let Some(text) = read_config(files, file)? else { continue };
        let config = Object::parse(file, &text)?;
        let [temperature, top_k, top_p, min_p, penalty, window] =
            keys.map(|key| config.get::<f32>(key).unwrap_or(Some(f32::NAN)));
        let is_greedy = config.get("do_sample") == Ok(Some(false));
        let chosen = ExplicitSettings {
            temperature: if is_greedy { Some(0.0) } else { temperature },
            // Both are written as -1 for no limit.
            top_k: top_k.map(|count| count.max(0.0) as usize),
            repetition_window: window.map(|it| if it < 0.0 { usize::MAX } else { it as usize }),
            top_p,
            min_p,
            repetition_penalty: penalty,
            ..ExplicitSettings::default()
        };
        return Ok(chosen.into());
    }
    Ok(Sampling::default())
}

impl TextModel {
    /// The sampling settings from the model's files, with Ganglion's defaults for any that they
    /// omit.
    pub fn sampling(&self) -> Sampling {
        self.parts.sampling
    }
}
