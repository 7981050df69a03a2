//! Compiles grammar source to a parser, within a memory limit.

use std::thread;

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use super::{
    Grammar, GrammarError, Source,
    build::{Built, FIXED_BYTES, MAX_FUEL, build},
    checks::Checks,
    lark_cost,
    meter::{BYTES_PER_FUEL, Meter, regex_bytes},
    rewrite,
    schema::{self, Schemas},
};
use crate::{TextModel, calls::Tool};

/// The compiler recurses through rules, references and brackets, and does not count how far. Each
/// level takes a line or a bracket of the source, so those bound its stack.
const MAX_LEVELS: usize = 8192;
/// Enough for a debug build. It is address space, and only what is used takes memory.
const ADDRESSES_PER_LEVEL: usize = 32 << 10;
const MIN_STACK: usize = 2 << 20;
/// Stands in for the size of the vocabulary when there is no model.
const ANY_VOCABULARY: usize = 1 << 24;

/// Compiles `grammar`, and the checks for the calls of `tools`, in at most `bytes`.
pub(super) fn compile(
    grammar: &Grammar,
    text: Option<&TextModel>,
    tools: &[Tool],
    bytes: usize,
) -> Result<(Built, Checks), GrammarError> {
    let levels = grammar.0.iter().map(levels).sum::<usize>().min(MAX_LEVELS) + schema::STACK_LEVELS;
    let compiler = Compiler {
        text,
        meter: Meter::new(bytes.min(Grammar::MAX_COMPILER_BYTES)),
        schemas: Schemas::default(),
        checks: Checks::default(),
        json: Vec::new(),
        levels: 0,
    };
    thread::scope(|scope| {
        thread::Builder::new()
            .name("ganglion grammar".into())
            .stack_size(MIN_STACK + levels * ADDRESSES_PER_LEVEL)
            .spawn_scoped(scope, || compiler.run(grammar, tools))
            .map_err(|it| GrammarError::invalid(format_args!("no compiler thread started: {it}")))?
            .join()
            .map_err(|_| GrammarError::invalid("the grammar compiler panicked"))?
    })
}

fn levels(source: &Source) -> usize {
    match source {
        Source::JsonSchema(_) => 0,
        Source::Lark(text) | Source::Regex(text) => levels_of(text),
    }
}

fn levels_of(text: &str) -> usize {
    1 + text.matches(['\n', '(', '[', '{', '~']).count()
}

struct Compiler<'a> {
    text: Option<&'a TextModel>,
    meter: Meter,
    schemas: Schemas,
    checks: Checks,
    /// The lowered schemas, each of which becomes a grammar that the others refer to.
    json: Vec<Value>,
    levels: usize,
}

impl Compiler<'_> {
    fn run(mut self, grammar: &Grammar, tools: &[Tool]) -> Result<(Built, Checks), GrammarError> {
        self.meter.hold(FIXED_BYTES)?;
        let (mut grammars, mut inner) = (Vec::new(), None);
        for (depth, source) in grammar.0.iter().enumerate() {
            let name = format!("answer{depth}");
            let unnamed = match source {
                Source::JsonSchema(schema) => {
                    inner = Some(self.add_schema(schema)?);
                    continue;
                }
                Source::Lark(lark) => self.lark(lark, inner.as_deref())?,
                Source::Regex(pattern) => self.regex(pattern)?,
            };
            grammars.insert(0, GrammarWithLexer { name: Some(name.clone()), ..unnamed });
            inner = Some(name);
        }
        for (number, schema) in self.json.into_iter().enumerate() {
            let mut name = json_name(number);
            if let Some(capture) = self.checks.capture(number) {
                let lark = format!("start[capture=\"{capture}\"]: @{capture}");
                grammars.push(GrammarWithLexer {
                    name: Some(name),
                    ..GrammarWithLexer::from_lark(lark)
                });
                name = capture;
            }
            grammars.push(GrammarWithLexer {
                name: Some(name),
                ..GrammarWithLexer::from_json_schema(schema)
            });
        }
        for tool in tools.iter().filter(|tool| tool.is_strict && !tool.parameters.is_null()) {
            let validator = schema::validator(&tool.parameters, &mut self.meter);
            self.checks.add_tool(&tool.name, validator.map_err(|it| it.in_tool(&tool.name))?);
        }

        // Less fuel can only cause a failure, so a grammar that compiles is the same at any memory
        // limit.
        let fuel = MAX_FUEL.min((self.meter.left() / BYTES_PER_FUEL) as u64);
        let vocabulary = self.text.map_or(ANY_VOCABULARY, TextModel::vocab_len);
        match build(grammars, &self.schemas.integers, vocabulary, fuel) {
            Ok(built) => Ok((built, self.checks)),
            Err(GrammarError::TooCostly(_)) if fuel < MAX_FUEL => Err(self.meter.exhausted()),
            Err(GrammarError::TooCostly(cause)) => Err(GrammarError::invalid(cause)),
            Err(error) => Err(error),
        }
    }

    /// Returns the name of its grammar.
    fn add_schema(&mut self, schema: &Value) -> Result<String, GrammarError> {
        let (lowered, validator) = self.schemas.lower(schema, &mut self.meter)?;
        self.checks.add_schema(validator);
        self.json.push(lowered);
        Ok(json_name(self.json.len() - 1))
    }

    fn lark(
        &mut self,
        source: &str,
        inner: Option<&str>,
    ) -> Result<GrammarWithLexer, GrammarError> {
        let text = self.text;
        let lark = rewrite::lark(source, inner, text, |json| {
            self.meter.hold(lark_cost::json_bytes(json))?;
            let name = self.add_schema(&serde_json::from_str(json).map_err(GrammarError::invalid)?);
            self.meter.release(lark_cost::json_bytes(json));
            name
        })?;
        self.count_levels(&lark)?;
        lark_cost::charge(&lark, &mut self.meter)?;
        Ok(GrammarWithLexer::from_lark(lark))
    }

    fn regex(&mut self, pattern: &str) -> Result<GrammarWithLexer, GrammarError> {
        self.count_levels(pattern)?;
        self.meter.hold(regex_bytes(pattern))?;
        // On its way into Lark, a pattern would lose a stray backslash at its end.
        regex_syntax::ast::parse::Parser::new().parse(pattern).map_err(GrammarError::invalid)?;
        Ok(GrammarWithLexer::from_regex(pattern))
    }

    fn count_levels(&mut self, source: &str) -> Result<(), GrammarError> {
        self.levels += levels_of(source);
        match self.levels {
            ..=MAX_LEVELS => Ok(()),
            levels => Err(GrammarError::invalid(format_args!(
                "it has {levels} lines and opening brackets, and the maximum is {MAX_LEVELS}"
            ))),
        }
    }
}

fn json_name(number: usize) -> String {
    format!("json{number}")
}
