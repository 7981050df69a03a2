//! A GGUF file does not hold its split patterns, only a name for them in `tokenizer.ggml.pre`.

use super::GGUF;
use crate::TextError;
use crate::tokenizer::{GPT2_WORDS, Matches, Step};

pub(super) struct Preset {
    /// Separated by spaces.
    names: &'static str,
    /// Each splits the pieces that the one before it made.
    patterns: &'static [&'static str],
    /// A word that is a token is taken whole.
    pub(super) whole_words: bool,
    /// BOS is added unless the file says otherwise.
    pub(super) adds_bos: bool,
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

/// GPT-4o's pattern, in which a capital after a small letter starts a word. Models vary in what may
/// follow the letters, and in how many digits go together.
macro_rules! cased_words {
    ($ending:literal, $digits:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $ending,
            r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}]+",
            $ending,
            r"|\p{N}",
            $digits,
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

const LLAMA3_WORDS: &str = gpt4_words!(r"\p{L}", "{1,3}");
const QWEN2_WORDS: &str = gpt4_words!(r"\p{L}", "");
const BLOOM_WORDS: &str = r" ?[^\s()|.,!?…。，、।۔،]+";
const DEEPSEEK_SCRIPTS: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+";
/// The letters that have a case, less some blocks.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[\p{LC}--[\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2F}",
    r"\x{A790}-\x{AB6F}\x{10570}-\x{105BF}\x{10D40}-\x{10D8F}\x{16E40}-\x{1DFFF}]]+"
);
const DEEPSEEK3_WORDS: &str = concat!(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
/// GPT-4o's, except that a run of Chinese characters is a word, and a slash does not follow a line end.
const KIMI_WORDS: &str = concat!(
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?",
    r"[\p{L}\p{M}--\p{Ll}--\p{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]+(?i:'[stmd]|'[rv]e|'ll)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}--\p{Han}]+(?i:'[stmd]|'[rv]e|'ll)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

const PRESETS: &[Preset] = &[
    preset("default", &[r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"]),
    preset("falcon", &[r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"]),
    preset(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum",
        &[GPT2_WORDS],
    ),
    preset(
        "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2",
        &[r"\p{N}", GPT2_WORDS],
    ),
    preset("llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2", &[LLAMA3_WORDS])
        .with_whole_words()
        .with_bos(),
    preset("glm4 glm5", &[LLAMA3_WORDS]).with_whole_words(),
    preset("dbrx smaug-bpe chatglm-bpe", &[LLAMA3_WORDS]),
    preset("minicpm5", &[r"\p{N}{1,3}", LLAMA3_WORDS]).with_whole_words(),
    preset(
        "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2 bailingmoe \
         bailingmoe2 llada-moe",
        &[QWEN2_WORDS],
    ),
    preset("laguna", &[r"\n+", QWEN2_WORDS]),
    preset("qwen35", &[gpt4_words!(r"\p{L}\p{M}", "")]),
    preset("tekken pixtral", &[cased_words!("", "")]).with_whole_words().with_bos(),
    preset(
        "gpt-4o llama4 kanana2 minimax-m2",
        &[cased_words!("(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])?", "{1,3}")],
    ),
    preset(
        "deepseek-llm",
        &[
            r"[\r\n]",
            DEEPSEEK_LETTERS,
            r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+",
            r"\s+$",
            DEEPSEEK_SCRIPTS,
            r"\p{N}+",
        ],
    ),
    preset("deepseek-coder", &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, r"\p{N}"]),
    preset(
        "deepseek-v3 hunyuan-dense joyai-llm",
        &[r"\p{N}{1,3}", r"[\x{3040}-\x{30FF}\x{4E00}-\x{9FA5}]+", DEEPSEEK3_WORDS],
    ),
    preset("kimi-k2", &[KIMI_WORDS]),
    preset("bloom poro-chat gpt3-finnish", &[BLOOM_WORDS]),
    preset("viking", &[BLOOM_WORDS, r"\p{N}"]),
];

const fn preset(names: &'static str, patterns: &'static [&'static str]) -> Preset {
    Preset { names, patterns, whole_words: false, adds_bos: false }
}

pub(super) fn find(name: &str) -> Result<&'static Preset, TextError> {
    PRESETS.iter().find(|preset| preset.names().any(|known| known == name)).ok_or_else(|| {
        let known: Vec<_> = PRESETS.iter().flat_map(Preset::names).collect();
        let supported = format!("a tokenizer.json, or one of {}", known.join(", "));
        TextError::unsupported(GGUF, format!("the pre-tokenizer `{name}`"), supported)
    })
}

impl Preset {
    const fn with_whole_words(self) -> Self {
        Self { whole_words: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.split(' ')
    }

    pub(super) fn steps(&self) -> Result<Vec<Step>, TextError> {
        let splits =
            self.patterns.iter().map(|pattern| Step::split(GGUF, pattern, Matches::Isolated));
        splits.chain([Ok(Step::Bytes)]).collect()
    }
}
