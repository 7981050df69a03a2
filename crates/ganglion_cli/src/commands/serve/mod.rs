//! `ganglion serve`: the engine behind OpenAI's and Anthropic's APIs.
//!
//! [`net`] accepts connections and controls access, [`routes`] lists the endpoints, and [`api`]
//! turns JSON into requests and replies into JSON. The engine does the continuous batching and
//! prefix caching, so the server only has to stay within its [`limits`].

mod api;
mod error;
mod health;
mod limits;
mod net;
mod routes;

use std::{path::PathBuf, sync::Arc, time::SystemTime};

use bevy_ganglion::{Engine, EngineBuilder, ModelSource};
use clap::Args;

use crate::{
    failure::{Failure, Result},
    loading::{self, DEFAULT_MODEL, Loading},
    options::{GenerationOptions, note_missing_template},
    output::note,
    process::{self, GRAMMAR_CODE, SERVER_CODE},
};
use api::Store;
use error::ApiError;
use health::Health;
use limits::{Capacity, Limits};
use net::{Access, Guard};

/// How many finished requests keep their KV caches, memory allowing. A client sends its whole
/// conversation each time, and nothing says which of them will come back.
const KEPT_PROMPTS: usize = 32;

/// Serve a model over HTTP, with OpenAI- and Anthropic-compatible APIs and a chat page
#[derive(Args)]
pub struct Serve {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// Log each reply and each rejected generation request to standard error
    #[arg(short, long)]
    verbose: bool,
    /// Limit each reply to this many tokens/s [default: no limit]
    #[arg(long, value_name = "TOKENS")]
    speed_limit: Option<f32>,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    engine: GenerationOptions,
}

/// The state that all requests share.
struct Server {
    engine: Engine,
    /// The model's id in the API.
    name: String,
    /// In seconds since 1970.
    started: u64,
    capacity: Capacity,
    verbose: bool,
    store: Store,
    health: Health,
}

impl Server {
    /// Updates the health status, and logs the error if it is the server's fault or `--verbose` is
    /// set.
    fn report(&self, error: &ApiError) {
        self.health.note_failure(error);
        if self.verbose || error.status.is_server_error() {
            note(format_args!("{}: {}", error.status, error.message.escape_debug()));
        }
    }
}

impl Serve {
    pub fn execute(self) -> Result {
        let guard = Guard::new(&self.access)?;
        let reserved = process::own_memory_with([SERVER_CODE, GRAMMAR_CODE, self.limits.memory()]);
        let builder = self.engine.apply(loading::builder(&self.model))?;
        let builder = builder.host_memory(reserved).grammar_memory(self.limits.grammar_memory());
        let builder = builder.compiler_memory(limits::compiler_memory(self.limits.values()));
        let builder = builder.kept_prompts(KEPT_PROMPTS);
        let builder = self.speed_limit.into_iter().fold(builder, EngineBuilder::speed_limit);
        // Bind now, so that a port in use is reported before the download. Listening starts after
        // loading.
        let socket = self.access.bind()?;
        let engine = Loading::start(builder)?.finish()?;
        note_missing_template(engine.tokenizer());
        guard.note_exposure();

        let server = Arc::new(Server {
            engine,
            name: ModelSource::from(&self.model).label(),
            started: now(),
            capacity: Capacity::new(self.limits),
            verbose: self.verbose,
            store: Store::new(self.limits.stored()),
            health: Health::default(),
        });
        let serve = async {
            let listener = socket.listen(net::BACKLOG)?;
            let terminated = termination()?;
            let Server { name, engine, health, .. } = &*server;
            let (address, context) = (listener.local_addr()?, engine.context());
            note(format_args!(
                "Serving {name}, with a context of {context} tokens, at http://{address}/v1"
            ));
            let router = routes::router(Arc::clone(&server), guard);
            let stop = async {
                terminated.await;
                health.close();
            };
            net::serve(listener, router, self.limits, stop).await;
            Ok(())
        };
        // One thread does all the network I/O, and a second parses and tokenizes one request at a
        // time.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().max_blocking_threads(1).build();
        runtime
            .and_then(|runtime| runtime.block_on(serve))
            .map_err(|cause| Failure::Error(format!("cannot start the server: {cause}")))
    }
}

/// Waits for SIGTERM.
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    cfg_select! {
        unix => {
            use tokio::signal::unix::{SignalKind, signal};
            signal(SignalKind::terminate()).map(|mut signal| async move { _ = signal.recv().await })
        }
        _ => Ok(std::future::pending()),
    }
}

/// In seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
