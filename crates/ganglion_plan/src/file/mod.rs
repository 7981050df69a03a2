//! A plan as a file that people read, edit and ship. `docs/planning.md` describes it.
//!
//! Whatever can be checked from the text alone is checked during parsing. `check` does the rest, once
//! the model is known.

mod check;
mod print;
mod syntax;

use std::{fmt, path::Path};

use ganglion_model::{Manifest, checksum};
use serde::Deserialize;
use syntax::{Document, Lines};

use crate::{
    Bytes, DenseDevice, DenseRequest,
    document::{self, Fault},
};

/// A plan for one model and one budget.
#[derive(Clone, Debug)]
pub struct PlanFile {
    text: String,
    path: Option<String>,
    document: Document,
    lines: Lines,
}

/// Why a plan cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct PlanFileError {
    /// The file's path, if it was read from one.
    pub file: Option<String>,
    /// The line at fault, counting from 1.
    pub line: Option<usize>,
    /// What is wrong, and what to do about it.
    pub problem: String,
}

impl fmt::Display for PlanFileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        document::describe(f, "use the plan", (self.file.as_deref(), self.line), &self.problem)
    }
}

impl PlanFile {
    /// The version of the file format that this crate reads and writes.
    pub const VERSION: u32 = 1;

    /// The maximum number of threads in a plan.
    pub const MAX_THREADS: usize = 4096;

    /// Reads the plan at `path`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, and as [`from_ron`](Self::from_ron).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PlanFileError> {
        let name = path.as_ref().display().to_string();
        Self::parse(document::read(path.as_ref()), Some(name))
    }

    /// Reads a plan from RON in UTF-8, or in UTF-16 with a byte-order mark.
    ///
    /// # Errors
    ///
    /// For another version, an unknown or missing key, or a value out of range.
    pub fn from_ron(bytes: impl AsRef<[u8]>) -> Result<Self, PlanFileError> {
        Self::parse(Ok(bytes), None)
    }

    fn parse(
        bytes: Result<impl AsRef<[u8]>, Fault>,
        path: Option<String>,
    ) -> Result<Self, PlanFileError> {
        let parsed = bytes.and_then(|bytes| {
            let text = document::decode(bytes.as_ref())?;
            let (document, lines) = syntax::parse(&text)?;
            Ok(Self { text, path: path.clone(), document, lines })
        });
        parsed.map_err(|Fault { line, problem }| PlanFileError { file: path, line, problem })
    }

    /// The file's text.
    pub fn as_ron(&self) -> &str {
        &self.text
    }

    /// The budget that it is for.
    pub fn memory(&self) -> Bytes {
        self.document.memory.0
    }

    /// The context that it asks for, if any.
    pub fn context(&self) -> Option<usize> {
        self.document.context.map(usize::from)
    }

    /// How many threads compute.
    pub fn threads(&self) -> usize {
        self.document.threads
    }

    /// The accelerator that it turns on, if any.
    pub fn dense(&self) -> Option<DenseRequest> {
        let (device, memory) = match self.document.dense {
            syntax::Dense::Cpu => return None,
            syntax::Dense::Onnx { provider, sessions } => {
                (DenseDevice::Onnx(provider), Some(sessions))
            }
            syntax::Dense::Gpu { memory } => (DenseDevice::Gpu, memory),
        };
        Some(DenseRequest { sessions: memory.map(|it| it.0), ..DenseRequest::new(device) })
    }

    fn refuse(&self, line: usize, problem: impl fmt::Display) -> PlanFileError {
        PlanFileError { file: self.path.clone(), line: Some(line), problem: problem.to_string() }
    }
}

/// The identity of a model's weights. It is the same for every copy of a pack, whatever its name.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelId {
    /// For display only, and never compared with a model's.
    name: String,
    layers: usize,
    clusters: usize,
    /// The total size of the clusters, which is known before a conversion.
    bytes: u64,
    /// A checksum over the weights' checksums, as a pack stores them.
    checksum: u32,
}

impl ModelId {
    /// The identity of a pack's model, which is the same with and without its MTP head.
    pub fn of(name: &str, manifest: &Manifest) -> Self {
        if manifest.architecture.head_layer().is_some() {
            let mut headless = manifest.clone();
            headless.drop_draft_head();
            return Self::of(name, &headless);
        }
        let layout = &manifest.layout;
        let sums: Vec<u8> = layout.extents().flat_map(|(_, sum)| sum.to_le_bytes()).collect();
        let (layers, clusters) = (layout.layers.len(), layout.clusters().count());
        let bytes = layout.clusters().map(|cluster| cluster.extent.len).sum();
        Self { name: name.into(), layers, clusters, bytes, checksum: checksum(&sums) }
    }

    /// A string that identifies this model in the names of cache files.
    pub fn key(&self) -> String {
        format!("{}-{}-{:08x}", self.layers, self.clusters, self.checksum)
    }
}
