//! A file on the hub, streamed by range requests. A broken connection resumes where it stopped.

use std::{
    io::{self, Read},
    ops::Range,
    sync::atomic::AtomicBool,
};

use ureq::{Body, BodyReader, http::Response};

use super::{
    client::{self, Client, Failure, LINKED_ETAG, header},
    tally::Hash,
};
use crate::Result;

/// The minimum and maximum size of one request when downloading [in steps](Download::in_steps).
const SMALL_STEP_BYTES: (u64, u64) = (64 << 10, 8 << 20);

pub(super) struct RemoteFile {
    client: Client,
    pub name: String,
    /// Asked anew for each range, since the signed address that it redirects to expires.
    pub url: String,
    pub len: u64,
    /// The hash that came with its first byte.
    pub hash: Option<Hash>,
}

impl RemoteFile {
    pub fn open(client: Client, name: String, url: String) -> Result<Self> {
        let (len, hash) = client.retry(&name, client.retries(), None, || {
            let mut response = client.get(&name, &url, Some("bytes=0-0"))?;
            let (_, len) = span(&name, &response)?;
            let digits =
                header(response.headers(), LINKED_ETAG).unwrap_or_default().trim_matches('"');
            let hash = Hash::large_file(digits).or_else(|| Hash::git_blob(digits));
            // A connection is only used again once its body has been read.
            _ = response.body_mut().as_reader().take(2).read_to_end(&mut Vec::new());
            Ok((len, hash))
        })?;
        Ok(Self { client, name, url, len, hash })
    }

    pub fn download<'a>(
        &'a self,
        range: Range<u64>,
        cancel: Option<&'a AtomicBool>,
    ) -> Download<'a> {
        let (step, step_bytes) = (range.start..range.start, (u64::MAX, u64::MAX));
        Download { file: self, step, step_bytes, end: range.end, cancel, body: None }
    }

    /// A body that starts with the first byte of `range`, and whether it has all the rest of the file.
    fn connect(&self, range: &Range<u64>) -> Result<(BodyReader<'static>, bool), Failure> {
        let wanted = format!("bytes={}-{}", range.start, range.end - 1);
        let response = self.client.get(&self.name, &self.url, Some(&wanted))?;
        let (start, len) = span(&self.name, &response)?;
        if start > range.start || len != self.len {
            return Err(Failure::Transient("the hub sent the wrong byte range".to_owned()));
        }
        // A server may ignore the range, and send the whole file.
        let is_whole = response.status() == 200;
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(range.start - start), &mut io::sink()).map_err(passing)?;
        Ok((body, is_whole))
    }
}

/// Where in the file a response's body starts, and the size of the file.
fn span(name: &str, response: &Response<Body>) -> Result<(u64, u64), Failure> {
    let partial = || {
        let (range, len) =
            header(response.headers(), "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
        Some((range.split_once('-')?.0.parse().ok()?, len.parse().ok()?))
    };
    let span = match response.status().as_u16() {
        206 => partial(),
        // Not even the first byte is there.
        416 => Some((0, 0)),
        _ => response.body().content_length().map(|len| (0, len)),
    };
    span.ok_or_else(|| {
        Failure::Permanent(client::failed(name, "the reply has no size", "Check HF_ENDPOINT"))
    })
}

fn passing(cause: io::Error) -> Failure {
    Failure::Transient(cause.to_string())
}

pub(super) struct Download<'a> {
    file: &'a RemoteFile,
    /// What is left of the range that is asked for at once.
    step: Range<u64>,
    /// The least and the most that a step takes, within the client's limit.
    step_bytes: (u64, u64),
    end: u64,
    cancel: Option<&'a AtomicBool>,
    body: Option<BodyReader<'static>>,
}

impl Download<'_> {
    /// Asks for a little at first, for a reader that may stop at the end of a header.
    pub fn in_steps(self) -> Self {
        Self { step_bytes: SMALL_STEP_BYTES, ..self }
    }

    /// The offset of the next byte.
    pub fn position(&self) -> u64 {
        self.step.start
    }

    /// The body that the next byte comes from.
    fn take_body(&mut self) -> Result<BodyReader<'static>, Failure> {
        if let Some(body) = self.body.take() {
            return Ok(body);
        }
        self.step.end = self.next_step_end();
        let (body, is_whole) = self.file.connect(&self.step)?;
        // A server that ignores ranges would send the file from its start for every step.
        if is_whole {
            self.step.end = self.end;
        }
        Ok(body)
    }

    fn next_step_end(&self) -> u64 {
        let len = self.position().saturating_mul(3).clamp(self.step_bytes.0, self.step_bytes.1);
        self.end.min(self.position().saturating_add(len.min(self.file.client.max_range_bytes())))
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() || self.position() >= self.end {
            return Ok(0);
        }
        let file = self.file;
        let read = file.client.retry(&file.name, file.client.retries(), self.cancel, || {
            let mut body = self.take_body()?;
            let len = (self.step.end - self.step.start).min(buffer.len() as u64) as usize;
            let read = body.read(&mut buffer[..len]).map_err(passing)?;
            if read == 0 {
                return Err(Failure::Transient("the connection closed early".to_owned()));
            }
            self.body = Some(body);
            Ok(read)
        })?;
        self.step.start += read as u64;
        if let Some(mut body) = self.body.take_if(|_| self.step.is_empty()) {
            // Reading to the end of the body returns its connection to the pool.
            _ = body.read(&mut [0]);
        }
        Ok(read)
    }
}
