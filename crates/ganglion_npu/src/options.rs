//! Which accelerator to open, and where its libraries are.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

/// The batch sizes of the static ONNX graphs: for decoding, for a few sequences or draft tokens,
/// and for prefill. There are few because on an NPU each needs its own copy of a block's weights.
pub const BATCH_SIZES: [usize; 3] = [1, 4, 32];

/// One of ONNX Runtime's execution providers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Provider {
    /// ONNX Runtime's own kernels, on one core: for tests, and for trying the back end out.
    Cpu,
    /// Qualcomm's Hexagon NPU.
    Qnn,
    /// Apple's Neural Engine.
    CoreMl,
}

impl Provider {
    /// Every provider.
    pub const ALL: &[Self] = &[Self::Cpu, Self::Qnn, Self::CoreMl];

    /// The preferred provider for the target platform.
    pub const fn native() -> Self {
        if cfg!(target_vendor = "apple") {
            Self::CoreMl
        } else if cfg!(all(target_arch = "aarch64", any(target_os = "android", windows))) {
            Self::Qnn
        } else {
            Self::Cpu
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "CPU",
            Self::Qnn => "QNN",
            Self::CoreMl => "CoreML",
        })
    }
}

/// How to [`open`](crate::open) the back end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The execution provider that runs the graphs.
    pub provider: Provider,
    /// The path of the ONNX Runtime library. Defaults to `ORT_DYLIB_PATH`, then the system's search
    /// path.
    pub library: Option<PathBuf>,
    /// The path of the QNN plugin. Defaults to `GANGLION_QNN_PATH`, then ONNX Runtime's folder.
    pub plugin: Option<PathBuf>,
    /// For tests: builds the graphs of this provider, but runs them on `provider`. The
    /// [memory bounds](Provider::costs) do not apply if the two differ.
    pub graphs_of: Option<Provider>,
    /// For tests: the version of Hexagon, such as 75, for QNN to simulate on an x86 machine. The
    /// simulator has one version at a time, for the whole process.
    pub simulate: Option<u32>,
}

impl Options {
    /// Options for `provider`, with the library paths taken from the environment.
    pub const fn new(provider: Provider) -> Self {
        Self { provider, library: None, plugin: None, graphs_of: None, simulate: None }
    }
}
