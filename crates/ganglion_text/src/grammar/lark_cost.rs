//! Estimates, from the source alone, the memory that `llguidance` needs to compile a Lark grammar.
//!
//! Most of the memory is linear in the source. However, a terminal is copied into each terminal
//! that refers to it, so a few lines can expand exponentially to gigabytes. The stack grows with
//! chains of references.

use std::collections::HashMap;

use super::{
    GrammarError,
    meter::{BYTES_PER_SYMBOL, Meter, optional_bytes, optionals, regex_bytes, repetition_symbols},
    rewrite::lexeme_length,
};

/// A word or a sign, as a token and in the syntax tree.
const BYTES_PER_LEXEME: usize = 416;
/// A character of a terminal, each time that the terminal is copied.
const BYTES_PER_CHARACTER: usize = 48;
/// `%regex` builds a suffix automaton of its strings.
const BYTES_PER_SUBSTRING_CHARACTER: usize = 1024;
/// The length of a terminal such as `common.NUMBER`.
const IMPORTED_CHARACTERS: usize = 16;
/// The compiler refuses brackets that nest more deeply.
const MAX_NESTING: usize = 30;

#[derive(Default)]
struct Definition<'a> {
    /// Whether it becomes one lexeme, as a terminal or a rule with options does.
    is_lexeme: bool,
    names: Vec<&'a str>,
    brackets: usize,
    /// Of its own literals, and once it has been visited, of those that it names too.
    size: Size,
    is_visited: bool,
}

#[derive(Clone, Copy, Default)]
struct Size {
    characters: usize,
    optionals: usize,
}

/// What parsing this JSON takes.
pub(super) fn json_bytes(json: &str) -> usize {
    2 * json.len() + 256 * json.matches([',', '[']).count() + 640 * json.matches('{').count()
}

/// Charges for `source`, which has no `%json`.
pub(super) fn charge(source: &str, meter: &mut Meter) -> Result<(), GrammarError> {
    let mut definitions = HashMap::<&str, Definition>::new();
    let (mut rest, mut order, mut is_line_start) = (source, vec!["start"], true);
    let mut per_character = BYTES_PER_CHARACTER;
    while let Some(first) = rest.chars().next() {
        let is_word = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == '-';
        let word = rest.find(|it| !is_word(it)).unwrap_or(rest.len());
        let (lexeme, after) = rest.split_at(if word > 0 { word } else { lexeme_length(rest) });
        rest = after;
        if first.is_whitespace() || first == '#' || lexeme.starts_with("//") {
            is_line_start |= first == '\n';
            meter.hold(if first == '\n' { BYTES_PER_LEXEME } else { 0 })?;
            continue;
        }
        if is_line_start && (word > 0 || first == '%') {
            order.push(lexeme);
            per_character = BYTES_PER_CHARACTER;
            definitions.entry(lexeme).or_default().is_lexeme |=
                !lexeme.contains(char::is_lowercase) || first == '%' || after.starts_with('[');
        }
        let definition = definitions.entry(order[order.len() - 1]).or_default();
        let symbols = match first {
            _ if lexeme == "%regex" => {
                per_character = BYTES_PER_SUBSTRING_CHARACTER;
                1
            }
            '0'..='9' => repetition_symbols(lexeme.parse().unwrap_or(u32::MAX).into()),
            _ if word > 0 => {
                definition.names.extend((!is_line_start).then_some(lexeme));
                usize::from(is_line_start)
            }
            '"' | '/' => {
                let ignores_case = after.starts_with(|it: char| it.is_ascii_lowercase());
                if first == '/' || ignores_case {
                    let flags = if ignores_case { "(?i)" } else { "" };
                    meter.keep_scratch(regex_bytes(&[flags, lexeme].concat()))?;
                }
                meter.hold(lexeme.len() * per_character)?;
                definition.size.characters += lexeme.len();
                definition.size.optionals += if first == '/' { optionals(lexeme) } else { 0 };
                // In a rule it is a symbol, but one without rules.
                meter.hold(if definition.is_lexeme { 0 } else { BYTES_PER_SYMBOL / 2 })?;
                0
            }
            '(' | '[' | '{' | '~' => {
                definition.brackets += 1;
                definition.size.optionals += usize::from(first != '(');
                1
            }
            '?' | '*' => {
                definition.size.optionals += 1;
                1
            }
            ')' | ']' | '}' | ':' | ',' => 0,
            _ => 1,
        };
        let symbols = if definition.is_lexeme && first == '|' { 0 } else { symbols };
        meter.hold(BYTES_PER_LEXEME + 4 * lexeme.len() + symbols * BYTES_PER_SYMBOL)?;
        is_line_start = false;
    }

    order.into_iter().try_for_each(|name| visit(name, 0, &mut definitions, meter).map(drop))
}

/// Follows names in the order in which the compiler does, and returns what naming this one copies.
fn visit(
    name: &str,
    depth: usize,
    definitions: &mut HashMap<&str, Definition>,
    meter: &mut Meter,
) -> Result<Size, GrammarError> {
    let Some(definition) = definitions.get_mut(name) else {
        return Ok(Size { characters: IMPORTED_CHARACTERS, optionals: 0 });
    };
    let (is_lexeme, own) = (definition.is_lexeme, definition.size);
    let mut size = own;
    if !std::mem::replace(&mut definition.is_visited, true) {
        let depth = depth + 1 + definition.brackets.min(MAX_NESTING);
        meter.keep_stack(depth)?;
        for name in std::mem::take(&mut definition.names) {
            let named = visit(name, depth, definitions, meter)?;
            size.characters = size.characters.saturating_add(named.characters);
            size.optionals = size.optionals.saturating_add(named.optionals);
        }
        if is_lexeme {
            meter.hold((size.characters - own.characters).saturating_mul(BYTES_PER_CHARACTER))?;
            meter.keep_scratch(optional_bytes(size.optionals))?;
        }
        definitions.get_mut(name).into_iter().for_each(|definition| definition.size = size);
    }
    Ok(if is_lexeme { size } else { Size::default() })
}
