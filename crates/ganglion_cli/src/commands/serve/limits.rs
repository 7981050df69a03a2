//! Limits on what clients can use, and the part of the memory budget that is reserved for the
//! server.
//!
//! The number of connections and the size of the stored responses are capped. One request at a time
//! is parsed, rendered and tokenized in a workspace, and has its grammar compiled. All other memory
//! that a request holds, from its body to its response, is reserved through a [`Lease`]. So are
//! compiled grammars, from memory that the engine sets aside for them.

use std::{
    mem,
    num::NonZero,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bevy_ganglion::Bytes;
use clap::Args;

use super::error::{ApiError, Result};

/// The workspace's size, as a multiple of `--max-body`. Tokenizing a text takes 11 times its size.
const WORKSPACE_BODIES: usize = 12;
/// The memory for each JSON value while the chat template is rendered. Rendering ends before a
/// grammar is compiled, so the compiler reuses this memory, plus [`SPARE_COMPILER_BYTES`].
const TEMPLATE_BYTES_PER_VALUE: usize = 1024;
const SPARE_COMPILER_BYTES: usize = 8 << 20;
/// Leases share this multiple of `--max-body`, plus [`PLACE_BYTES`] for each place in the queue.
const LEASED_BODIES: usize = 4;
const PLACE_BYTES: usize = 64 << 10;
/// The size of the store of responses, as a multiple of `--max-body`.
const STORED_BODIES: usize = 4;
/// A connection's buffers and task.
const CONNECTION_BYTES: usize = 32 << 10;
/// Compiled grammars can take this much for each place in the queue, and [`SPARE_GRAMMAR_BYTES`].
const PLACE_GRAMMAR_BYTES: usize = 512 << 10;
const SPARE_GRAMMAR_BYTES: usize = 4 << 20;
/// What the grammars of the replies that are running may grow by.
const GRAMMAR_GROWTH_BYTES: usize = 8 << 20;
/// A parsed JSON value takes the same memory however short its text is, so a body may have only one
/// value for this many bytes of `--max-body`.
const BYTES_PER_VALUE: usize = 64;

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// Maximum size of a request body. Larger requests get HTTP 413
    #[arg(long, value_name = "SIZE", default_value = "1MiB")]
    max_body: Bytes,
    /// Maximum number of replies running or waiting. Further requests get HTTP 429
    #[arg(long, value_name = "N", default_value = "64")]
    max_queue: NonZero<u16>,
    /// Disconnect a client that takes this long to send a request, or stops reading the response
    /// for this long
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    timeout: NonZero<u32>,
}

impl Limits {
    fn body(self) -> usize {
        self.max_body.to_usize()
    }

    pub fn check_body(self, bytes: u64) -> Result<()> {
        let most = self.max_body;
        if bytes > most.0 {
            let message = format!("the body is larger than {most}: send less, or raise --max-body");
            return Err(ApiError::too_large(message));
        }
        Ok(())
    }

    /// The size of the store of responses.
    pub fn stored(self) -> usize {
        self.body().saturating_mul(STORED_BODIES)
    }

    /// The maximum number of JSON values in a body.
    pub fn values(self) -> usize {
        self.body() / BYTES_PER_VALUE
    }

    pub fn queue(self) -> usize {
        self.max_queue.get().into()
    }

    /// The maximum number of open connections. It exceeds the queue, so that a client can be told
    /// that the queue is full.
    pub fn connections(self) -> usize {
        2 * self.queue() + 32
    }

    pub fn timeout(self) -> Duration {
        Duration::from_secs(self.timeout.get().into())
    }

    /// The server's part of the memory budget, except for [`compiler_memory`].
    pub fn memory(self) -> Bytes {
        let workspace = self.body().saturating_mul(WORKSPACE_BODIES + STORED_BODIES);
        let connections = self.connections() * CONNECTION_BYTES;
        workspace.saturating_add(self.leased()).saturating_add(connections).into()
    }

    /// The memory that the engine reserves for grammars: all that leases can take, plus room to
    /// grow.
    pub fn grammar_memory(self) -> Bytes {
        self.leased_to_grammars().saturating_add(GRAMMAR_GROWTH_BYTES).into()
    }

    fn leased_to_grammars(self) -> usize {
        self.queue().saturating_mul(PLACE_GRAMMAR_BYTES).saturating_add(SPARE_GRAMMAR_BYTES)
    }

    fn leased(self) -> usize {
        self.body().saturating_mul(LEASED_BODIES).saturating_add(self.queue() * PLACE_BYTES)
    }
}

/// What the engine is to set aside for compiling grammars, if a body may have this many `values`.
pub fn compiler_memory(values: usize) -> Bytes {
    values.saturating_mul(TEMPLATE_BYTES_PER_VALUE).saturating_add(SPARE_COMPILER_BYTES).into()
}

/// How much of the [`Limits`] is in use. Clones share one count.
#[derive(Clone)]
pub struct Capacity {
    pub limits: Limits,
    used: Arc<Used>,
}

#[derive(Default)]
struct Used {
    places: AtomicUsize,
    bytes: AtomicUsize,
    grammar_bytes: AtomicUsize,
}

impl Capacity {
    pub fn new(limits: Limits) -> Self {
        Self { limits, used: Arc::default() }
    }

    /// How many replies are running or waiting.
    pub fn queued(&self) -> usize {
        self.used.places.load(Relaxed)
    }

    /// An empty lease.
    pub fn lease(&self) -> Lease {
        Lease { capacity: self.clone(), places: 0, bytes: 0, grammar_bytes: 0 }
    }
}

/// Places in the queue and bytes of memory, which are free again when this is dropped.
pub struct Lease {
    capacity: Capacity,
    places: usize,
    bytes: usize,
    grammar_bytes: usize,
}

impl Lease {
    /// Increases the lease's places in the queue to `places`.
    pub fn queue(&mut self, places: usize) -> Result<()> {
        let (Capacity { limits, used }, more) = (&self.capacity, places - self.places);
        let taken = take(&used.places, &mut self.places, more, limits.queue());
        taken.map_err(|short| short.of("places in the queue", "--max-queue"))
    }

    /// Reserves memory for new work. A quarter of the total is kept back for replies that have
    /// already started.
    pub fn take(&mut self, bytes: usize) -> Result<()> {
        self.take_within(bytes, self.capacity.limits.leased() / 4 * 3)
    }

    /// Takes memory for a reply that has begun.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.take_within(bytes, self.capacity.limits.leased())
    }

    /// Takes memory for a compiled grammar.
    pub fn take_for_grammar(&mut self, bytes: usize) -> Result<()> {
        let Capacity { limits, used } = &self.capacity;
        let most = limits.leased_to_grammars();
        let taken = take(&used.grammar_bytes, &mut self.grammar_bytes, bytes, most);
        taken.map_err(|short| short.of("memory for grammars", "--max-queue"))
    }

    /// Releases the queue places and the grammar memory, but keeps the memory of the unsent
    /// response.
    pub fn leave_queue(&mut self) {
        let used = &self.capacity.used;
        used.places.fetch_sub(mem::take(&mut self.places), Relaxed);
        used.grammar_bytes.fetch_sub(mem::take(&mut self.grammar_bytes), Relaxed);
    }

    fn take_within(&mut self, bytes: usize, most: usize) -> Result<()> {
        let taken = take(&self.capacity.used.bytes, &mut self.bytes, bytes, most);
        taken.map_err(|short| short.of("memory for prompts and unsent responses", "--max-body"))
    }

    /// Keeps the lease for as long as `data` lives, which is until it has been sent.
    pub fn holding(self, data: Vec<u8>) -> axum::body::Bytes {
        struct Held {
            data: Vec<u8>,
            _lease: Lease,
        }
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.data
            }
        }
        axum::body::Bytes::from_owner(Held { data, _lease: self })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leave_queue();
        self.capacity.used.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// Why a lease could not grow.
enum LeaseError {
    /// Other leases hold too much.
    Busy,
    /// It would be too large even alone.
    TooLarge,
}

impl LeaseError {
    fn of(self, what: &str, flag: &str) -> ApiError {
        match self {
            Self::Busy => ApiError::busy(format!(
                "other requests are using the server's {what}: try again shortly, or raise {flag}"
            )),
            Self::TooLarge => ApiError::too_large(format!(
                "the request needs more {what} than the server has: ask for less, or raise {flag}"
            )),
        }
    }
}

/// Adds `more` to a lease's `own` count and to the shared `used` count, which may not exceed
/// `most`.
fn take(used: &AtomicUsize, own: &mut usize, more: usize, most: usize) -> Result<(), LeaseError> {
    let add = |count: usize| count.checked_add(more).filter(|&sum| sum <= most);
    let grown = add(*own).ok_or(LeaseError::TooLarge)?;
    used.fetch_update(Relaxed, Relaxed, add).map_err(|_| LeaseError::Busy)?;
    *own = grown;
    Ok(())
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;

    use super::*;

    #[test]
    fn newcomers_leave_memory_for_the_replies_that_have_begun() {
        let (max_queue, timeout) = (NonZero::new(16).unwrap(), NonZero::<u32>::MIN);
        // That is 5 MiB to lease.
        let capacity = Capacity::new(Limits { max_body: Bytes::mib(1), max_queue, timeout });
        let (mut first, mut second) = (capacity.lease(), capacity.lease());
        let status = |outcome: Result<()>| outcome.err().map(|error| error.status);

        assert_eq!(status(first.take(4 << 20)), Some(StatusCode::PAYLOAD_TOO_LARGE));
        assert_eq!(status(first.take(3 << 20)), None);
        assert_eq!(status(second.take(1 << 20)), Some(StatusCode::TOO_MANY_REQUESTS));
        assert_eq!(status(second.grow(2 << 20)), None);

        let sending = first.holding(Vec::new());
        assert_eq!(status(second.grow(1)), Some(StatusCode::TOO_MANY_REQUESTS));
        drop(sending);
        assert_eq!(status(second.grow(3 << 20)), None);
    }
}
