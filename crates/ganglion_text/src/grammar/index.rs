//! The vocabulary as byte tries, so that rejecting one byte rejects every token with that prefix.
//!
//! Inside a JSON string nearly every token is allowed, so a trie walk would visit every node.
//! Tokens of plain characters are therefore grouped into slices, each described by a pattern. If
//! the lexer can prove that it accepts everything a pattern matches, the whole slice is allowed
//! without a walk.

use std::{fmt, ops::Range};

use llguidance::{
    earley::{BiasComputer, ParserRecognizer},
    toktrie::{Recognizer, SimpleVob, TokTrie},
};

use super::build::blank_trie;
use crate::{TextModel, tokenizer::Kind};

/// A character that a JSON string holds as it is.
const PLAIN: &str = r#"[^"\\\x00-\x1F\x7F]"#;
/// The most characters in a token of each slice but the last. The short ones serve `maxLength`.
const LENGTHS: [usize; 2] = [10, 30];
const SLICES: usize = LENGTHS.len() + 1;
/// The work that a proof may take, in the lexer's fuel.
const PROOF_FUEL: u64 = 1000;
const NO_TOKEN: u32 = u32::MAX;
/// Covers the blank trie while it is built, and other small things.
const FIXED_BYTES: usize = 32 << 10;

/// Each slice's pattern, which the lexer has to be built with.
pub(super) fn patterns() -> Vec<String> {
    let bounded = LENGTHS.iter().map(|most| format!("{PLAIN}{{1,{most}}}"));
    bounded.chain([format!("{PLAIN}+")]).collect()
}

/// An index of a model's vocabulary for computing token masks. All of the model's
/// [`Matcher`](super::Matcher)s share one index.
pub struct TokenIndex {
    /// A trie for each slice, and one for all other text.
    tries: Vec<Vec<Node>>,
    slices: Vec<SimpleVob>,
    /// The ids that have no token.
    pub(super) unused: SimpleVob,
    pub(super) ends: Vec<u32>,
    blank: TokTrie,
}

/// A trie node. Nodes are stored in pre-order.
struct Node {
    /// The token that ends here, or [`NO_TOKEN`].
    token: u32,
    /// The first node that is not below this one.
    end: u32,
    /// How many bytes lead up to it.
    depth: u16,
    byte: u8,
}

/// A token that is text, while the tries are built.
struct Word {
    token: u32,
    trie: u8,
    bytes: Range<u32>,
}

impl TokenIndex {
    /// Builds the index of a model's vocabulary.
    pub fn new(text: &TextModel) -> Self {
        let blank = blank_trie(text.vocab_len());
        let mut slices = vec![blank.alloc_token_set(); SLICES];
        let mut unused = blank.alloc_token_set();
        let mut arena = Vec::with_capacity(text.vocabulary().text_bytes());
        let mut words = Vec::with_capacity(text.vocab_len());
        for token in 0..text.vocab_len() as u32 {
            let (kind, start) = (text.vocabulary().kind(token), arena.len());
            unused.set(token as usize, kind == Kind::Unused);
            text.append_token_bytes(token, &mut arena);
            let bytes = &arena[start..];
            // The parser uses this marker byte for tokens that a grammar names. It never occurs in
            // UTF-8.
            let fits = (1..=u16::MAX.into()).contains(&bytes.len())
                && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
            if fits && kind != Kind::Control && !text.is_end(token) {
                let trie = trie_of(bytes);
                slices.get_mut(trie).into_iter().for_each(|slice| slice.allow_token(token));
                let bytes = start as u32..arena.len() as u32;
                words.push(Word { token, trie: trie as u8, bytes });
            }
        }

        let bytes = |word: &Word| &arena[word.bytes.start as usize..word.bytes.end as usize];
        words.sort_unstable_by_key(|word| (word.trie, bytes(word)));
        let trie = |number| {
            let own = words.iter().filter(|word| usize::from(word.trie) == number);
            build_trie(own.map(|word| (word.token, bytes(word))))
        };
        let (tries, ends) = ((0..=SLICES).map(trie).collect(), text.end_tokens().to_vec());
        Self { tries, slices, unused, ends, blank }
    }

    /// The peak memory, in bytes, that [`new`](Self::new) uses.
    pub fn peak_bytes(text: &TextModel) -> usize {
        let per_byte = 1 + size_of::<Node>();
        let per_token = 1 + size_of::<Word>();
        FIXED_BYTES + text.vocabulary().text_bytes() * per_byte + text.vocab_len() * per_token
    }

    /// An upper estimate of the index's heap memory, in bytes.
    pub fn heap_bytes(&self) -> usize {
        let nodes: usize = self.tries.iter().map(|trie| size_of_val(&**trie)).sum();
        FIXED_BYTES + nodes + (SLICES + 1) * size_of_val(self.unused.as_slice())
    }
}

impl BiasComputer for TokenIndex {
    fn compute_bias(&self, parser: &mut ParserRecognizer, _forced: &[u8]) -> SimpleVob {
        let (mut allowed, state) = (self.blank.alloc_token_set(), parser.lexer_state());
        let lexer = parser.lexer_mut();
        // Each pattern includes the one before, so none after a failure can be proved.
        let is_proved = |&slice: &usize| {
            lexer.subsume_possible(state)
                && lexer.check_subsume(state, slice, PROOF_FUEL, None).unwrap_or(false)
        };
        let proved = (0..SLICES).take_while(is_proved).count();
        self.slices[..proved].iter().for_each(|slice| allowed.or(slice));
        self.tries[proved..].iter().for_each(|trie| walk(trie, parser, &mut allowed));
        allowed
    }

    fn trie(&self) -> &TokTrie {
        &self.blank
    }
}

impl fmt::Debug for TokenIndex {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("TokenIndex").finish_non_exhaustive()
    }
}

/// The first slice whose pattern matches `bytes`, or else [`SLICES`].
fn trie_of(bytes: &[u8]) -> usize {
    let is_plain = |c: char| c != '"' && c != '\\' && !c.is_ascii_control();
    let plain = str::from_utf8(bytes).ok().filter(|text| text.chars().all(is_plain));
    plain.map_or(SLICES, |text| LENGTHS.partition_point(|&most| most < text.chars().count()))
}

/// `words` are in order of their bytes, and none is empty.
fn build_trie<'a>(words: impl Iterator<Item = (u32, &'a [u8])> + Clone) -> Vec<Node> {
    // A word that is spelt as the one before still gets a last node of its own.
    let words = words.scan(&[][..], |last, (token, bytes)| {
        let shared = last.iter().zip(&bytes[..bytes.len() - 1]).take_while(|(a, b)| a == b).count();
        *last = bytes;
        Some((token, bytes, shared))
    });
    let count = words.clone().map(|(_, bytes, shared)| bytes.len() - shared).sum();
    let (mut nodes, mut path) = (Vec::<Node>::with_capacity(count), Vec::<usize>::new());
    for (token, bytes, shared) in words {
        let next = nodes.len() as u32;
        path.drain(shared..).for_each(|left| nodes[left].end = next);
        for (depth, &byte) in bytes.iter().enumerate().skip(shared) {
            let token = if depth + 1 == bytes.len() { token } else { NO_TOKEN };
            path.push(nodes.len());
            nodes.push(Node { token, end: count as u32, depth: depth as u16, byte });
        }
    }
    nodes
}

/// Allows each token of `trie` whose bytes the parser takes.
fn walk(trie: &[Node], parser: &mut impl Recognizer, allowed: &mut SimpleVob) {
    let (mut next, mut pushed) = (0, 0);
    parser.trie_started("mask");
    while let Some(node) = trie.get(next) {
        parser.pop_bytes(pushed - usize::from(node.depth));
        let is_taken = parser.try_push_byte(node.byte);
        pushed = usize::from(node.depth) + usize::from(is_taken);
        next = if is_taken { next + 1 } else { node.end as usize };
        if is_taken && node.token != NO_TOKEN {
            allowed.allow_token(node.token);
        }
    }
    parser.trie_finished();
}
