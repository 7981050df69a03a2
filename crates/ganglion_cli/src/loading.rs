//! Loads an engine for a command, with Ctrl-C handling and a progress bar, and returns freed heap
//! memory to the system between the stages.

use std::path::Path;

use bevy_ganglion::{Cancel, Engine, EngineBuilder, PlanReport, PreparedEngine};

use crate::{failure::Result, interrupt, output::note, process, progress};

/// The model that is used when none is named.
pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// A builder whose budget covers the whole process.
pub fn builder(model: &Path) -> EngineBuilder {
    let builder = Engine::builder(model).host_memory(process::OWN_MEMORY);
    // A notice may arrive in the middle of a line of the reply.
    let builder = builder.on_notice(|notice| note(format_args!("\nnote: {notice}")));
    builder.on_progress(progress::reporter())
}

/// An engine that is prepared but not loaded. Nothing has been written to disk when it is created.
pub struct Loading {
    pub engine: PreparedEngine,
    cancel: Cancel,
}

impl Loading {
    pub fn start(builder: EngineBuilder) -> Result<Self> {
        let cancel = Cancel::new();
        Ok(Self { engine: builder.cancel_on(cancel.clone()).prepare()?, cancel })
    }

    /// Converts the model if it needs that.
    pub fn convert(self) -> Result<Self> {
        let Self { engine, cancel } = self;
        process::release_heap();
        let engine = interrupt::cancelling(cancel.clone(), || engine.convert())?;
        process::release_heap();
        Ok(Self { engine, cancel })
    }

    pub fn plan(self) -> Result<PlanReport> {
        let Self { engine, cancel } = self.convert()?;
        note("Measuring the model and the device");
        Ok(interrupt::cancelling(cancel, || engine.plan())?)
    }

    pub fn finish(self) -> Result<Engine> {
        let engine = self.convert()?.engine.load()?;
        engine.notices().iter().for_each(|notice| note(format_args!("note: {notice}")));
        Ok(engine)
    }
}
