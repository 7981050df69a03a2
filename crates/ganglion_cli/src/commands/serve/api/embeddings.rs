//! `/v1/embeddings`.
//!
//! The answer can be many times the size of the request, so each batch is computed only once the one
//! before has been sent.

use std::{io, net::IpAddr, sync::Arc};

use axum::{
    body::Body,
    extract::{Extension, State},
    http::HeaderMap,
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bevy_ganglion::Embedding;
use futures_lite::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{RequestContext, read_request, sender};
use crate::commands::serve::{
    Server,
    error::{ApiError, Result},
    limits::Lease,
    routes::json_response,
};

const INPUT: &str = "input";
/// OpenAI's limit.
const MAX_TEXTS: usize = 2048;
const BATCH_TEXTS: usize = 16;
/// What a value takes as a float, and in the batch that is being written and the one being sent.
const VALUE_BYTES: usize = 4 + 2 * 16;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

struct Job {
    server: Arc<Server>,
    client: Arc<str>,
    /// The texts that remain to be embedded. `done` counts the finished ones.
    texts: Vec<String>,
    done: usize,
    tokens: usize,
    dimensions: Option<usize>,
    encoding: Encoding,
    lease: Lease,
}

pub async fn embed(
    State(server): State<Arc<Server>>,
    Extension(address): Extension<IpAddr>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let mut job = read_request(&server, sender(address, &headers), body, Job::read).await?;
    // Most failures occur in the first batch, so compute it while the HTTP status can still report
    // them.
    let first = job.next_part().await?;
    let rest = stream::try_unfold(job, async |mut job| {
        if job.texts.is_empty() {
            return Ok(None);
        }
        job.next_part()
            .await
            .map(|part| Some((part, job)))
            .map_err(|it| io::Error::other(it.message))
    });
    Ok(json_response(Body::from_stream(stream::once(Ok(first)).chain(rest))))
}

impl Job {
    fn read(
        RequestContext { server, fields, client }: &RequestContext,
        lease: Lease,
    ) -> Result<Self> {
        let inside = fields.raw(INPUT).and_then(|json| json.strip_prefix('[')).map(str::trim_start);
        if inside.is_some_and(|json| json.starts_with(|it: char| it == '[' || it.is_ascii_digit()))
        {
            let problem = "send text, not token ids, which come from OpenAI's tokenizer. In \
                           LangChain, set check_embedding_ctx_length=False";
            return Err(ApiError::invalid(INPUT, problem));
        }
        let texts = fields.strings(INPUT)?;
        if !(1..=MAX_TEXTS).contains(&texts.len()) {
            return Err(ApiError::invalid(
                INPUT,
                format!("there must be from 1 to {MAX_TEXTS} texts"),
            ));
        }
        Ok(Self {
            dimensions: fields.count("dimensions", 1..=usize::MAX)?,
            encoding: fields.get("encoding_format")?.unwrap_or_default(),
            tokens: server.engine.check_embeddings(&texts)?,
            server: Arc::clone(server),
            client: Arc::clone(client),
            texts,
            done: 0,
            lease,
        })
    }

    async fn next_part(&mut self) -> Result<String> {
        self.write_batch().await.inspect_err(|error| self.server.report(error))
    }

    async fn write_batch(&mut self) -> Result<String> {
        let batch: Vec<_> = self.texts.drain(..self.texts.len().min(BATCH_TEXTS)).collect();
        let (server, client) = (Arc::clone(&self.server), Arc::clone(&self.client));
        let started = spawn_blocking(move || server.engine.embed_for_client(client, batch));
        let pending = started.await.map_err(ApiError::internal)??;
        let embeddings = self.server.health.unless_closing(async { Ok(pending.await?) }).await?;

        let mut part = String::new();
        if self.done == 0 {
            self.lease.grow(embeddings.iter().map(|it| VALUE_BYTES * it.len()).sum())?;
            let (model, tokens) = (json!(self.server.name), self.tokens);
            let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
            part = format!(r#"{{"object":"list","model":{model},"usage":{usage},"data":["#);
        }
        for embedding in embeddings {
            let (index, values) = (self.done, self.encode(embedding)?);
            let comma = if index > 0 { "," } else { "" };
            part.extend([
                comma,
                &format!(r#"{{"object":"embedding","index":{index},"embedding":{values}}}"#),
            ]);
            self.done += 1;
        }
        if self.texts.is_empty() {
            part += "]}";
            self.lease.leave_queue();
        }
        Ok(part)
    }

    fn encode(&self, embedding: Embedding) -> Result<String> {
        let (size, wanted) = (embedding.len(), self.dimensions.unwrap_or(embedding.len()));
        if wanted > size {
            return Err(ApiError::invalid("dimensions", format!("the maximum here is {size}")));
        }
        let embedding = embedding.truncated(wanted);
        match self.encoding {
            Encoding::Float => serde_json::to_string(&embedding).map_err(ApiError::internal),
            Encoding::Base64 => {
                let bytes: Vec<_> = embedding.iter().flat_map(|it| it.to_le_bytes()).collect();
                Ok(format!("\"{}\"", BASE64_STANDARD.encode(bytes)))
            }
        }
    }
}
