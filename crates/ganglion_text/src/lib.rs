//! Tokenizers, chat templates and sampling for the Ganglion engine.
