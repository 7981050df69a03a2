//! A GGUF file does not hold its split patterns, only a name for them in `tokenizer.ggml.pre`.

use super::GGUF;
use crate::TextError;
use crate::tokenizer::{GPT2_WORDS, Matches, Step};

pub(super) struct Preset {
    names: &'static [&'static str],
    /// Each splits the pieces that the one before it made.
    patterns: &'static [&'static str],
    /// A word that is a token is taken whole, and BOS is added unless the file says otherwise.
    pub(super) like_llama3: bool,
}

/// GPT-4's pattern, which models vary in what a letter is and how many digits go together.
macro_rules! gpt4_words {
    ($letter:literal, $digits:literal) => {
        concat!(
            r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]|[^\r\n\p{L}\p{N}]?[",
            $letter,
            r"]+|\p{N}",
            $digits,
            r"| ?[^\s\p{N}",
            $letter,
            r"]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

const PRESETS: [Preset; 7] = [
    Preset {
        names: &["default"],
        patterns: &[r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"],
        like_llama3: false,
    },
    Preset {
        names: &["gpt-2", "phi-2", "mpt", "olmo"],
        patterns: &[GPT2_WORDS],
        like_llama3: false,
    },
    Preset {
        names: &["smollm", "refact", "starcoder", "command-r"],
        patterns: &[r"\p{N}", GPT2_WORDS],
        like_llama3: false,
    },
    Preset {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"],
        patterns: &[gpt4_words!(r"\p{L}", "{1,3}")],
        like_llama3: true,
    },
    Preset {
        names: &["dbrx", "smaug-bpe"],
        patterns: &[gpt4_words!(r"\p{L}", "{1,3}")],
        like_llama3: false,
    },
    Preset {
        names: &["qwen2", "deepseek-r1-qwen", "stablelm2"],
        patterns: &[gpt4_words!(r"\p{L}", "")],
        like_llama3: false,
    },
    Preset { names: &["qwen35"], patterns: &[gpt4_words!(r"\p{L}\p{M}", "")], like_llama3: false },
];

pub(super) fn find(name: &str) -> Result<&'static Preset, TextError> {
    PRESETS.iter().find(|preset| preset.names.contains(&name)).ok_or_else(|| {
        let known: Vec<_> = PRESETS.iter().flat_map(|preset| preset.names).copied().collect();
        let supported = format!("a tokenizer.json, or one of {}", known.join(", "));
        TextError::unsupported(GGUF, format!("the pre-tokenizer `{name}`"), supported)
    })
}

impl Preset {
    pub(super) fn steps(&self) -> Result<Vec<Step>, TextError> {
        let splits =
            self.patterns.iter().map(|pattern| Step::split(GGUF, pattern, Matches::Isolated));
        splits.chain([Ok(Step::Bytes)]).collect()
    }
}
