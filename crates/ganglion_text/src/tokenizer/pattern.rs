//! The regular expressions that split text into words.
//!
//! These patterns need look-ahead, which automaton-based regex crates lack. They may also meet a
//! run of a million spaces, for which a general backtracking engine keeps a million frames.
//! However, they only repeat a single character class, which can be backtracked without a stack. A
//! pattern here therefore takes a few kilobytes, and recurses no deeper than its own length.

use std::ops::Range;

use regex_syntax::ParserBuilder;
use regex_syntax::hir::{self, Hir, HirKind};

use crate::TextError;

const MAX_PATTERN_BYTES: usize = 2048;
/// Of groups, choices, repeats and classes together. Real patterns have under 10.
const MAX_NESTING: u32 = 64;
/// Syntax that means one thing to `regex_syntax`, and another to the reference's Oniguruma.
const DIALECT: [&str; 4] = [r"\w", r"\W", ":]]", "[[:"];
/// Real patterns take under 20.
const MAX_STEPS_PER_BYTE: usize = 2048;

#[derive(Debug)]
pub(crate) struct Pattern {
    nodes: Vec<Node>,
    start: usize,
}

/// `next`, `body` and the options are indices of nodes.
#[derive(Debug)]
enum Node {
    Accept,
    Run { class: Class, min: usize, max: usize, next: usize },
    FirstOf(Vec<usize>),
    Ahead { body: usize, expected: bool, next: usize },
}

const ACCEPT: usize = 0;

#[derive(Debug)]
struct Class {
    ascii: u128,
    ranges: Box<[(char, char)]>,
}

impl Class {
    fn new(ranges: impl IntoIterator<Item = (char, char)>) -> Self {
        let ranges: Box<[_]> = ranges.into_iter().collect();
        let ascii = ranges.iter().flat_map(|&(low, high)| low as u32..=(high as u32).min(127));
        Self { ascii: ascii.fold(0, |bits, code| bits | 1 << code), ranges }
    }

    /// The class that `hir` is, if it matches exactly one character.
    fn of(hir: &Hir) -> Option<Self> {
        match hir.kind() {
            HirKind::Class(hir::Class::Unicode(class)) => {
                Some(Self::new(class.iter().map(|range| (range.start(), range.end()))))
            }
            HirKind::Literal(literal) => {
                let only: char = str::from_utf8(&literal.0).ok()?.parse().ok()?;
                Some(Self::new([(only, only)]))
            }
            _ => None,
        }
    }

    fn contains(&self, character: char) -> bool {
        if character.is_ascii() {
            return self.ascii >> character as u32 & 1 != 0;
        }
        let index = self.ranges.partition_point(|&(_, high)| high < character);
        self.ranges.get(index).is_some_and(|&(low, _)| low <= character)
    }
}

impl Pattern {
    pub(crate) fn new(file: &'static str, source: &str) -> Result<Self, TextError> {
        if source.len() > MAX_PATTERN_BYTES {
            let feature = format!("a split pattern of {} bytes", source.len());
            return Err(TextError::unsupported(
                file,
                feature,
                format!("at most {MAX_PATTERN_BYTES}"),
            ));
        }
        let mut pattern = Self { nodes: vec![Node::Accept], start: ACCEPT };
        let is_dialect = DIALECT.iter().any(|syntax| source.contains(syntax));
        let mut parser = ParserBuilder::new().multi_line(true).nest_limit(MAX_NESTING).build();
        let start = (!is_dialect)
            .then(|| parser.parse(&name_look_aheads(source)).ok())
            .flatten()
            .and_then(|hir| pattern.compile(&hir, ACCEPT));
        pattern.start = start.ok_or_else(|| {
            let supported = format!(
                "a pattern of classes, greedy repeats of one class, choices and look-ahead, \
                 nested at most {MAX_NESTING} deep"
            );
            TextError::unsupported(file, format!("the split pattern `{source}`"), supported)
        })?;
        Ok(pattern)
    }

    /// Calls `visit` with each match, and each gap between matches, and which of the two it is.
    pub(super) fn partition(
        &self,
        text: &str,
        mut visit: impl FnMut(Range<usize>, bool) -> Result<(), TextError>,
    ) -> Result<(), TextError> {
        let mut search =
            Search { text, steps: (text.len() + 1).saturating_mul(MAX_STEPS_PER_BYTE) };
        let (mut gap, mut at) = (0, 0);
        while let Some(character) = text[at..].chars().next() {
            let found = self.run(self.start, at, &mut search);
            if search.steps == 0 {
                return Err(TextError::TooCostly {
                    cause: "the model's split pattern takes over 2048 steps for each byte",
                });
            }
            if let Some(end) = found {
                if gap < at {
                    visit(gap..at, false)?;
                }
                visit(at..end, true)?;
                gap = end;
            }
            at = gap.max(at + character.len_utf8());
        }
        if gap < text.len() { visit(gap..text.len(), false) } else { Ok(()) }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let owned = |node: &Node| match node {
            Node::Run { class, .. } => size_of_val(&*class.ranges),
            Node::FirstOf(options) => options.capacity() * size_of::<usize>(),
            Node::Accept | Node::Ahead { .. } => 0,
        };
        self.nodes.capacity() * size_of::<Node>() + self.nodes.iter().map(owned).sum::<usize>()
    }

    /// Adds nodes that match `hir` and go on to `next`. Returns the first of them.
    fn compile(&mut self, hir: &Hir, next: usize) -> Option<usize> {
        let node = match hir.kind() {
            HirKind::Empty => return Some(next),
            HirKind::Literal(literal) => {
                let characters = str::from_utf8(&literal.0).ok()?.chars();
                return Some(characters.rfold(next, |next, only| {
                    self.add(Node::Run { class: Class::new([(only, only)]), min: 1, max: 1, next })
                }));
            }
            HirKind::Concat(parts) => {
                return parts.iter().try_rfold(next, |next, part| self.compile(part, next));
            }
            HirKind::Class(_) => Node::Run { class: Class::of(hir)?, min: 1, max: 1, next },
            HirKind::Alternation(options) => Node::FirstOf(
                options.iter().map(|option| self.compile(option, next)).collect::<Option<_>>()?,
            ),
            HirKind::Capture(group) => match group.name.as_deref().and_then(look_ahead_expects) {
                Some(expected) => {
                    Node::Ahead { body: self.compile(&group.sub, ACCEPT)?, expected, next }
                }
                None => return self.compile(&group.sub, next),
            },
            HirKind::Repetition(hir::Repetition { min, max, greedy: true, sub }) => {
                match (Class::of(sub), *min as usize, max.map_or(usize::MAX, |max| max as usize)) {
                    (Some(class), min, max) => Node::Run { class, min, max, next },
                    (None, 0, 1) => Node::FirstOf(vec![self.compile(sub, next)?, next]),
                    _ => return None,
                }
            }
            HirKind::Look(hir::Look::EndLF) => {
                let class = Class::new([('\0', '\x09'), ('\x0B', char::MAX)]);
                let body = self.add(Node::Run { class, min: 1, max: 1, next: ACCEPT });
                Node::Ahead { body, expected: false, next }
            }
            HirKind::Repetition(_) | HirKind::Look(_) => return None,
        };
        Some(self.add(node))
    }

    fn add(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Where a match ends that is at `node` and at offset `at`.
    fn run(&self, node: usize, at: usize, search: &mut Search) -> Option<usize> {
        search.steps = search.steps.checked_sub(1)?;
        match self.nodes[node] {
            Node::Accept => Some(at),
            Node::FirstOf(ref options) => {
                options.iter().find_map(|&option| self.run(option, at, search))
            }
            Node::Ahead { body, expected, next } => {
                let holds = self.run(body, at, search).is_some() == expected;
                holds.then(|| self.run(next, at, search))?
            }
            Node::Run { ref class, min, max, next } => {
                let run = search.text[at..].chars().take(max).take_while(|&c| class.contains(c));
                let (count, mut end) = run.fold((0, at), |(n, end), c| (n + 1, end + c.len_utf8()));
                search.steps = search.steps.saturating_sub(count);
                (min..=count).find_map(|_| {
                    let found = self.run(next, end, search);
                    end = search.text.floor_char_boundary(end.saturating_sub(1));
                    found
                })
            }
        }
    }
}

struct Search<'a> {
    text: &'a str,
    /// How many more may be taken.
    steps: usize,
}

/// Rewrites each look-ahead as a named group, which `regex_syntax` can parse.
fn name_look_aheads(source: &str) -> String {
    let mut rewritten = String::new();
    let (mut escaped, mut class_depth, mut resume) = (false, 0usize, 0);
    for (at, character) in source.char_indices() {
        let bare = !std::mem::take(&mut escaped);
        let name = match source.get(at..at + 3) {
            Some("(?=") => Some("__is"),
            Some("(?!") => Some("__not"),
            _ => None,
        };
        if let Some(name) = name.filter(|_| bare && class_depth == 0) {
            rewritten += &format!("(?<{name}{at}>");
            resume = at + 3;
        }
        match character {
            '\\' if bare => escaped = true,
            '[' if bare => class_depth += 1,
            ']' if bare => class_depth = class_depth.saturating_sub(1),
            _ => {}
        }
        rewritten.extend((at >= resume).then_some(character));
    }
    rewritten
}

fn look_ahead_expects(group_name: &str) -> Option<bool> {
    match group_name.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "__is" => Some(true),
        "__not" => Some(false),
        _ => None,
    }
}
