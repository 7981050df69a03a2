//! Which accelerator to open, and where its libraries are.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

/// The rows of the static graphs on ONNX Runtime: for decoding, for a few sequences or drafted
/// tokens, and for prefill. On an NPU each holds a copy of a block's weights, so they are few.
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

    /// The one that this target would try first.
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
    /// What computes the graphs.
    pub provider: Provider,
    /// ONNX Runtime's library. Without it, `ORT_DYLIB_PATH`, and then the system's search.
    pub library: Option<PathBuf>,
    /// QNN's plugin library. Without it, `GANGLION_QNN_PATH`, and then the folder of ONNX Runtime's.
    pub plugin: Option<PathBuf>,
    /// For tests: the provider whose graphs are written, if not the one that runs them. The
    /// [costs](Provider::costs) do not hold for such a pair.
    pub graphs_of: Option<Provider>,
    /// For tests: the version of Hexagon, such as 75, for QNN to simulate on an x86 machine. The
    /// simulator has one version at a time, for the whole process.
    pub simulate: Option<u32>,
}

impl Options {
    /// Opens `provider`, with the libraries that the environment names.
    pub const fn new(provider: Provider) -> Self {
        Self { provider, library: None, plugin: None, graphs_of: None, simulate: None }
    }
}
