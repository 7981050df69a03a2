//! Stubs for builds without the `grammar` feature, so that other crates need no `cfg`. Creating a
//! matcher always fails.

#![expect(missing_docs, reason = "the real types have them")]

use super::{Grammar, GrammarError};
use crate::{ReplyParser, TextModel, ToolCall, calls::Tool};

#[derive(Debug, Clone)]
pub enum Matcher {}

impl Matcher {
    pub fn new(_: &Grammar, _: &TextModel) -> Result<Self, GrammarError> {
        Err(GrammarError::NotBuilt)
    }

    pub fn for_reply(
        _: &Grammar,
        _: &ReplyParser,
        _: &TextModel,
        _: usize,
    ) -> Result<Self, GrammarError> {
        Err(GrammarError::NotBuilt)
    }

    pub(super) fn compile(
        _: &Grammar,
        _: Option<&TextModel>,
        _: &[Tool],
        _: usize,
    ) -> Result<Self, GrammarError> {
        Err(GrammarError::NotBuilt)
    }

    pub fn allowed(&mut self, _: &TokenIndex, _: bool) -> Result<&[u32], GrammarError> {
        match *self {}
    }

    pub fn advance(&mut self, _: &TextModel, _: u32) -> Result<bool, GrammarError> {
        match *self {}
    }

    pub fn may_follow(&mut self, _: &TextModel, _: impl Iterator<Item = u32>) -> bool {
        match *self {}
    }

    pub fn check_call(&self, _: &ToolCall) -> Result<(), GrammarError> {
        match *self {}
    }

    pub fn heap_bytes(&self) -> usize {
        match *self {}
    }
}

#[derive(Debug)]
pub struct TokenIndex;

impl TokenIndex {
    pub fn new(_: &TextModel) -> Self {
        Self
    }

    pub fn peak_bytes(_: &TextModel) -> usize {
        0
    }

    pub fn heap_bytes(&self) -> usize {
        0
    }
}
