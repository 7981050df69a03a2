//! From source to a parser, within bounds.

use std::{sync::Arc, thread};

use llguidance::{
    Logger,
    api::{GrammarInit, GrammarWithLexer, ParserLimits, TopLevelGrammar},
    earley::Parser,
    toktrie::{ApproximateTokEnv, INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie},
};

use super::{Grammar, GrammarError, Source, index, rewrite};
use crate::TextModel;

/// The compiler recurses through rules, references and brackets, and does not count how far. Each
/// level takes a line or a bracket of the source, so those bound its stack.
const MAX_LEVELS: usize = 8192;
/// Enough for a debug build. It is address space, and only what is used takes memory.
const STACK_PER_LEVEL: usize = 32 << 10;
const LEAST_STACK: usize = 2 << 20;
/// Stands in for the size of the vocabulary when there is no model.
const ANY_VOCABULARY: usize = 1 << 24;

pub(super) struct Compiled {
    pub parser: Parser,
    /// How many symbols its rules have.
    pub symbols: usize,
}

/// These count work and not time, so a reply fails alike on every machine.
fn limits() -> ParserLimits {
    ParserLimits {
        max_grammar_size: 50_000,
        initial_lexer_fuel: 500_000,
        max_lexer_states: 50_000,
        step_lexer_fuel: 200_000,
        step_max_items: 50_000,
        max_items_in_row: 2000,
        precompute_large_lexemes: false,
        verbose_errors: false,
    }
}

pub(super) fn compile(
    grammar: &Grammar,
    text: Option<&TextModel>,
) -> Result<Compiled, GrammarError> {
    let grammars = translate(grammar, text)?;
    let levels: usize = grammar.0.iter().map(levels).sum();
    if levels > MAX_LEVELS {
        return Err(GrammarError::invalid(format_args!(
            "it has {levels} lines and opening brackets, and the most is {MAX_LEVELS}"
        )));
    }
    let vocabulary = text.map_or(ANY_VOCABULARY, TextModel::vocab_len);
    thread::Builder::new()
        .name("ganglion grammar".into())
        .stack_size(LEAST_STACK + levels * STACK_PER_LEVEL)
        .spawn(move || build(grammars, vocabulary))
        .map_err(|cause| GrammarError::invalid(format_args!("no thread can compile it: {cause}")))?
        .join()
        .map_err(|_| GrammarError::invalid("the grammar compiler failed on it"))?
}

fn levels(source: &Source) -> usize {
    let count = |text: &str| 1 + text.matches(['\n', '(', '[', '{', '~']).count();
    match source {
        Source::JsonSchema(schema) => count(&schema.to_string()),
        Source::Lark(text) | Source::Regex(text) => count(text),
    }
}

/// The outermost grammar comes first.
fn translate(
    grammar: &Grammar,
    text: Option<&TextModel>,
) -> Result<Vec<GrammarWithLexer>, GrammarError> {
    let name = |depth: usize| format!("answer{depth}");
    let one = |(depth, source): (usize, &Source)| {
        let unnamed = match source {
            Source::JsonSchema(schema) => {
                GrammarWithLexer::from_json_schema(rewrite::schema(schema.clone())?)
            }
            Source::Lark(lark) => {
                let answer = depth.checked_sub(1).map(name);
                GrammarWithLexer::from_lark(rewrite::lark(lark, answer.as_deref(), text)?)
            }
            Source::Regex(pattern) => {
                // On its way into Lark, a pattern would lose a stray backslash at its end.
                let parsed = regex_syntax::ast::parse::Parser::new().parse(pattern);
                parsed.map_err(GrammarError::invalid)?;
                GrammarWithLexer::from_regex(pattern)
            }
        };
        Ok(GrammarWithLexer { name: Some(name(depth)), ..unnamed })
    };
    grammar.0.iter().enumerate().rev().map(one).collect()
}

fn build(grammars: Vec<GrammarWithLexer>, vocabulary: usize) -> Result<Compiled, GrammarError> {
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(blank_trie(vocabulary)));
    let (rules, lexemes) = GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None })
        .to_internal(Some(tokens.clone()), limits())
        .map_err(GrammarError::invalid)?;
    if lexemes.has_stop {
        return Err(GrammarError::invalid("`stop=` would take text back; write `suffix=`"));
    }
    let symbols = rules.num_symbols();
    let parser = GrammarInit::Internal(rules, lexemes)
        .to_cgrammar(None, &mut Logger::new(0, 0), limits(), index::patterns())
        .and_then(|rules| Parser::new(tokens, rules, limits(), Arc::default()))
        .map_err(GrammarError::invalid)?;
    Ok(Compiled { parser, symbols })
}

/// All that the parser needs to know of a vocabulary is its size: it is given bytes and ids.
pub(super) fn blank_trie(vocabulary: usize) -> TokTrie {
    let info = |size: usize| TokRxInfo::new(size as u32, INVALID_TOKEN);
    TokTrie::from(&info(0), &[]).with_info(info(vocabulary))
}
