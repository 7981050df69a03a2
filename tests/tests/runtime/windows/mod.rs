//! Models with a sliding window, whose old pages are freed.

mod memory;
mod reusing;
mod rewinding;
mod saving;

use ganglion_kernels::KvFormat;
use ganglion_plan::{Bytes, Footprint, PageKind};
use ganglion_runtime::{Owner, Runtime};
use ganglion_tests::Model;

use crate::{
    conversations::{prompt, task},
    support::{CONTEXT, family, turn},
};

/// Windows of 20, 24 and 44 positions. Some of Gemma's layers share an earlier one's keys, and
/// Mistral has no global layer.
const FAMILIES: [&str; 3] = ["gemma4", "gptoss", "mistral"];

fn families() -> impl Iterator<Item = Model> {
    FAMILIES.into_iter().map(family)
}

/// The size of this many pages of the global layers, and this many of the windowed ones.
fn pages(model: &Model, global: usize, window: usize) -> usize {
    let footprint = Footprint::of_file(&model.pack, KvFormat::F16);
    global * footprint.page_bytes(PageKind::Global)
        + window * footprint.page_bytes(PageKind::Window)
}

/// The least budget for a `context`, and room for this many more of a window's pages.
fn with_pages(model: &Model, context: usize, count: usize) -> Runtime {
    let mut config = model.config(&model.workload(context), 0.0);
    config.plan.pool += pages(model, 0, count);
    model.start(config)
}

fn no_free_memory() -> Option<Bytes> {
    Some(Bytes(0))
}

/// Room for snapshots, but none for old pages: the machine is said to have no memory to spare.
fn without_old_pages(model: &Model) -> Runtime {
    let mut config = model.config(&model.workload(CONTEXT), 1.0);
    config.free_memory = Some(no_free_memory);
    model.start(config)
}

/// A first turn of 200 tokens, with its reply of 150.
fn converse(runtime: &mut Runtime, owner: &Owner) -> Vec<u32> {
    [prompt(1, 200), turn(runtime, owner, &prompt(1, 200), task(150)).tokens].concat()
}
