//! Compiles a request's grammar in memory that the budget covers.

use std::sync::{Mutex, PoisonError};

use ganglion_text::Matcher;

use super::Encoded;
use crate::{Bytes, Error, Result, Tokenizer, engine::thread::EngineThread};

/// The memory that is reserved for compiling, if any is. One grammar at a time has all of it.
#[derive(Debug)]
pub(crate) struct Compiler(Option<Mutex<Bytes>>);

/// Where the memory comes from if none is reserved.
pub(crate) enum Lender<'a> {
    /// A running engine's cache of weights.
    Engine(&'a EngineThread),
    /// The pool of an engine that has yet to load, which is this large.
    Pool(usize),
}

impl Compiler {
    pub fn new(reserved: Option<Bytes>) -> Self {
        Self(reserved.map(Mutex::new))
    }

    /// Gives a request that has a grammar its matcher.
    pub fn compile(
        &self,
        mut request: Encoded,
        tokenizer: &Tokenizer,
        lender: Lender,
    ) -> Result<Encoded> {
        let Some(grammar) = request.grammar.take() else { return Ok(request) };
        let (parser, tokenizer) = (request.generation.parser.clone(), tokenizer.clone());
        let compile = move |bytes| Matcher::for_reply(&grammar, &parser, &tokenizer.0, bytes);
        let matcher = match (&self.0, lender) {
            (Some(reserved), _) => {
                let reserved = reserved.lock().unwrap_or_else(PoisonError::into_inner);
                compile(reserved.to_usize())
            }
            (None, Lender::Engine(thread)) => thread.call(|it| it.lend_to_compiler(compile))?,
            (None, Lender::Pool(bytes)) => compile(bytes),
        };
        request.generation.matcher = Some(Box::new(matcher.map_err(Error::grammar)?));
        Ok(request)
    }
}
