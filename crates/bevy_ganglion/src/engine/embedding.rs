//! Text embeddings, for semantic search.

use std::{
    ops::Deref,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use ganglion_runtime::Task;
use serde::{Deserialize, Serialize};

use super::{
    reply::Vectors,
    request::{check_length, prompt_bytes},
};
use crate::{Engine, Error, Request, Result};

/// How many texts are tokenized and queued at once. The budget's allowance for prompts holds this many
/// even if each fills the context.
pub(crate) const TEXTS_PER_BATCH: usize = 32;

/// A text's embedding, at unit length. It dereferences to its values.
///
/// Two embeddings are comparable only if they come from the same model and
/// [pooling](crate::EngineBuilder::pooling).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Embedding(pub(crate) Vec<f32>);

/// The result of [`Engine::embed_for_client`], to be awaited. Dropping it cancels the work.
#[derive(Debug)]
#[must_use = "dropping it cancels the work"]
pub struct PendingEmbeddings(Vectors);

impl Future for PendingEmbeddings {
    type Output = Result<Vec<Embedding>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let vectors = self.0.advance(|updates| updates.poll(context));
        vectors.map_ok(|all| all.into_iter().map(Embedding).collect())
    }
}

impl Embedding {
    /// Keeps the first `dimensions` values, and normalises them to unit length. This preserves quality
    /// only if the model was trained for it (Matryoshka embeddings).
    #[must_use]
    pub fn truncated(mut self, dimensions: usize) -> Self {
        if dimensions < self.len() {
            self.0.truncate(dimensions);
            let length = self.similarity(&self).sqrt().max(f32::MIN_POSITIVE);
            self.0.iter_mut().for_each(|value| *value /= length);
        }
        self
    }

    /// The cosine similarity with `other`, from -1 to 1. It is 0 if their dimensions differ.
    pub fn similarity(&self, other: &Self) -> f32 {
        let products = self.iter().zip(other.iter()).map(|(own, other)| own * other);
        if self.len() == other.len() { products.sum() } else { 0.0 }
    }

    /// The indices of `others`, each with its [`similarity`](Self::similarity) to this, from the
    /// most similar down.
    pub fn rank<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> Vec<(usize, f32)> {
        let mut ranked: Vec<_> =
            others.into_iter().map(|it| self.similarity(it)).enumerate().collect();
        ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        ranked
    }
}

impl Deref for Embedding {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0
    }
}

impl Engine {
    /// Returns an embedding for each text, in order. They are batched with each other and with any
    /// replies, which does not change a bit of the results.
    ///
    /// No chat template or instruction is added, and control tokens in a text are treated as plain text.
    ///
    /// # Errors
    ///
    /// If a text is empty or longer than the context, or the model's files ask for a
    /// [pooling](crate::Pooling) that is not implemented.
    pub fn embed(&self, texts: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Embedding>> {
        let (mut texts, mut embeddings) = (texts.into_iter().peekable(), Vec::new());
        while texts.peek().is_some() {
            let batch =
                self.start_embedding(texts.by_ref().take(TEXTS_PER_BATCH), embeddings.len())?;
            embeddings.extend(batch.wait()?.into_iter().map(Embedding));
        }
        Ok(embeddings)
    }

    /// Validates `texts` without embedding them, and returns their total number of tokens.
    ///
    /// # Errors
    ///
    /// As [`embed`](Self::embed).
    pub fn check_embeddings(&self, texts: impl IntoIterator<Item: AsRef<str>>) -> Result<usize> {
        self.embedding_tasks(texts.into_iter(), 0)?.map(|task| Ok(task?.0.len())).sum()
    }

    /// Starts to embed `texts` on behalf of a `client` of your server, as [`Request::for_client`] does
    /// for a reply. All the texts are queued at once, so pass a few dozen at most.
    ///
    /// # Errors
    ///
    /// As [`embed`](Self::embed).
    pub fn embed_for_client(
        &self,
        client: impl Into<Arc<str>>,
        texts: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<PendingEmbeddings> {
        let tasks = self.embedding_tasks(texts.into_iter(), 0)?.collect::<Result<_>>()?;
        self.submit_all(tasks, Some(&Request::tokens([]).for_client(client, 0)))
            .map(PendingEmbeddings)
    }

    /// Starts one batch. An error names its text by an index that counts from `first`.
    pub(crate) fn start_embedding(
        &self,
        texts: impl Iterator<Item: AsRef<str>>,
        first: usize,
    ) -> Result<Vectors> {
        self.submit_all(self.embedding_tasks(texts, first)?.collect::<Result<_>>()?, None)
    }

    fn embedding_tasks(
        &self,
        texts: impl Iterator<Item: AsRef<str>>,
        first: usize,
    ) -> Result<impl Iterator<Item = Result<(Vec<u32>, Task)>>> {
        let (model, context) = (&self.tokenizer.0, self.context());
        let pooling = self.pooling.map_or_else(|| model.pooling(), Ok).map_err(Error::text)?;
        let task = move |text: &str| {
            prompt_bytes::check_text(&self.tokenizer, text, context)?;
            let tokens = model.encode_plain(text).map_err(Error::text)?;
            check_length(tokens.len(), context)?;
            let tokens = model.as_whole_text(tokens);
            check_length(tokens.len(), context).map(|()| (tokens, Task::Embed(pooling)))
        };
        Ok(texts.zip(first..).map(move |(text, index)| {
            task(text.as_ref()).map_err(|error| error.about(&format!("text {index}")))
        }))
    }
}
