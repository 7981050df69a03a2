//! The calls to `llguidance` that make a parser.

use std::{fmt::Display, sync::Arc};

use llguidance::{
    Logger,
    api::{GrammarInit, GrammarWithLexer, ParserLimits, TopLevelGrammar},
    earley::Parser,
    toktrie::{ApproximateTokEnv, INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie},
};

use super::{GrammarError, index, schema::IntegerLexemes};

/// The maximum number of states in a reply's lexer.
pub(super) const LEXER_STATES: usize = 50_000;
/// The lexer's fuel from the start of one mask to that of the next.
pub(super) const STEP_FUEL: usize = 200_000;

/// What even the smallest grammar takes to build.
pub(super) const FIXED_BYTES: usize = 256 << 10;
/// The maximum lexer fuel before the first token.
pub(super) const MAX_FUEL: u64 = 500_000;

pub(super) struct Built {
    pub parser: Parser,
    /// How many symbols its rules have.
    pub symbols: usize,
    /// The work that its lexer took.
    pub fuel: u64,
}

/// The first of `grammars` is the outermost. Running out of `fuel` is [`GrammarError::TooCostly`].
pub(super) fn build(
    grammars: Vec<GrammarWithLexer>,
    integers: &IntegerLexemes,
    vocabulary: usize,
    fuel: u64,
) -> Result<Built, GrammarError> {
    // These count work and not time, so a reply fails alike on every machine.
    let limits = ParserLimits {
        max_grammar_size: 50_000,
        initial_lexer_fuel: fuel,
        max_lexer_states: LEXER_STATES,
        step_lexer_fuel: STEP_FUEL as u64,
        step_max_items: 50_000,
        max_items_in_row: 2000,
        precompute_large_lexemes: false,
        verbose_errors: false,
    };
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(blank_trie(vocabulary)));
    let (rules, mut lexemes) =
        GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None })
            .to_internal(Some(tokens.clone()), limits.clone())
            .map_err(refusal)?;
    if lexemes.has_stop {
        return Err(GrammarError::invalid("`stop=` cannot be streamed; use `suffix=`"));
    }
    integers.install(&mut lexemes)?;
    let symbols = rules.num_symbols();
    let parser = GrammarInit::Internal(rules, lexemes)
        .to_cgrammar(None, &mut Logger::new(0, 0), limits.clone(), index::patterns())
        .and_then(|rules| Parser::new(tokens, rules, limits, Arc::default()))
        .map_err(refusal)?;
    Ok(Built { fuel: parser.lexer_stats().total_fuel_spent as u64, parser, symbols })
}

/// Classifies an `llguidance` error by its text, since the errors have no types.
fn refusal(cause: impl Display) -> GrammarError {
    let cause = cause.to_string();
    if ["initial lexer configuration", "fuel exhausted"].iter().any(|it| cause.contains(it)) {
        return GrammarError::TooCostly(cause);
    }
    GrammarError::invalid(cause)
}

/// All that the parser needs to know of a vocabulary is its size: it is given bytes and ids.
pub(super) fn blank_trie(vocabulary: usize) -> TokTrie {
    let info = |size: usize| TokRxInfo::new(size as u32, INVALID_TOKEN);
    TokTrie::from(&info(0), &[]).with_info(info(vocabulary))
}
