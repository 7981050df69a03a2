//! Loads ONNX Runtime, and creates sessions on one of its providers.
//!
//! ONNX Runtime allows a process to create one environment, so that is kept in a static. Everything
//! else belongs to a session and is freed with it.

use std::{
    env::{self, consts},
    error::Error as _,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use ort::{
    environment::Environment,
    ep::{
        CPU, CoreML,
        coreml::{ComputeUnits, ModelFormat},
    },
    logging::LogLevel,
    memory::DeviceType,
    session::{
        Session,
        builder::{GraphOptimizationLevel, SessionBuilder},
    },
};

use super::memory;
use crate::{Error, Options, Provider};

const QNN: &str = "QNNExecutionProvider";

/// The library that this process has loaded.
static LOADED: Mutex<Option<Loaded>> = Mutex::new(None);

struct Loaded {
    path: PathBuf,
    environment: Environment,
    /// QNN's plugin, once it is registered.
    plugin: Option<PathBuf>,
}

/// The loaded library, with a provider that is known to be available.
pub struct Library {
    environment: Environment,
    provider: Provider,
    plugin: Option<PathBuf>,
    simulate: Option<u32>,
}

impl Library {
    pub fn open(options: &Options) -> Result<Self, Error> {
        let Options { provider, simulate, .. } = *options;
        let unavailable = |cause| Error::Provider { provider, cause };
        let path =
            locate(&options.library, "ORT_DYLIB_PATH", "onnxruntime").map_err(Error::Library)?;
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = match &mut *loaded {
            Some(loaded) if loaded.path == path => loaded,
            Some(Loaded { path: other, .. }) => {
                return Err(Error::Library(format!(
                    "this process has already loaded {} and cannot load another",
                    other.display()
                )));
            }
            empty => empty.insert(Loaded { environment: start(&path)?, path, plugin: None }),
        };
        if provider == Provider::Qnn && loaded.plugin.is_none() {
            loaded.plugin = Some(register_qnn(&loaded.environment, options).map_err(|cause| {
                unavailable(format!(
                    "{cause}; install `onnxruntime-qnn` and set GANGLION_QNN_PATH to its plugin library"
                ))
            })?);
        }
        let (environment, plugin) = (loaded.environment.clone(), loaded.plugin.clone());
        let library = Self { environment, provider, plugin, simulate };
        library.builder().map_err(|error| unavailable(error.to_string()))?;
        Ok(library)
    }

    /// Compiles a model. On an NPU, an operator that the provider does not take is an error.
    pub fn session(&self, model: &[u8]) -> Result<Session, Error> {
        let session = self.builder().and_then(|mut builder| builder.commit_from_memory(model));
        session
            .map_err(|error| Error::Failed(format!("{} refused a graph: {error}", self.provider)))
    }

    fn builder(&self) -> ort::Result<SessionBuilder> {
        // With one thread there is no pool. Without an arena or a pattern, a run keeps no memory.
        // The optimiser would only fold F16 constants into F32 ones.
        let builder = SessionBuilder::new(&self.environment)?
            .with_intra_threads(1)?
            .with_inter_threads(1)?
            .with_env_allocators()?
            .with_memory_pattern(false)?
            .with_optimization_level(GraphOptimizationLevel::Disable)?
            .with_execution_providers([CPU::default()
                .with_arena_allocator(false)
                .build()
                .error_on_failure()])?;
        let devices =
            |name| self.environment.devices().filter(move |it| it.ep().ok() == Some(name));
        Ok(match self.provider {
            // Unless it is selected explicitly, any registered plugin would take priority over it.
            Provider::Cpu => builder.with_devices(devices("CPUExecutionProvider").take(1), None)?,
            Provider::Qnn => {
                let npu = devices(QNN).find(|it| it.hardware_device().ty() == DeviceType::NPU);
                let device = (npu.or_else(|| devices(QNN).find(|_| self.simulate.is_some())))
                    .ok_or_else(|| ort::Error::new("this machine has no Hexagon NPU"))?;
                builder
                    .with_disable_cpu_fallback()?
                    .with_devices([device], Some(&self.qnn_options()))?
            }
            Provider::CoreMl => {
                // Only the newer format has F16, and weights that are inputs.
                let provider = CoreML::default()
                    .with_model_format(ModelFormat::MLProgram)
                    .with_compute_units(ComputeUnits::CPUAndNeuralEngine)
                    .with_static_input_shapes(true);
                let provider = provider.build().error_on_failure();
                builder.with_disable_cpu_fallback()?.with_execution_providers([provider])?
            }
        })
    }

    fn qnn_options(&self) -> Vec<(String, String)> {
        let beside = self.plugin.as_ref().map(|plugin| plugin.with_file_name(file_name("QnnHtp")));
        let backend = match beside.filter(|path| path.is_absolute() && path.exists()) {
            Some(path) => ("backend_path", path.display().to_string()),
            None => ("backend_type", "htp".into()),
        };
        // Its default, to quantize inputs on the CPU, conflicts with having no fallback.
        let options = [backend, ("offload_graph_io_quantization", "0".into())].into_iter();
        let version = self.simulate.map(|version| ("htp_arch", version.to_string()));
        options.chain(version).map(|(key, value)| (format!("{QNN}.{key}"), value)).collect()
    }
}

/// The path that was given, or the one in a variable, or else a bare name to be searched for.
fn locate(given: &Option<PathBuf>, variable: &str, stem: &str) -> Result<PathBuf, String> {
    let named = || env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = given.clone().or_else(named).unwrap_or_else(|| file_name(stem).into());
    if path.file_name() == Some(path.as_os_str()) {
        return Ok(path);
    }
    match std::path::absolute(&path) {
        Ok(path) if path.is_file() => Ok(path),
        _ => Err(format!("{} is not a file", path.display())),
    }
}

fn file_name(stem: &str) -> String {
    format!("{}{stem}{}", consts::DLL_PREFIX, consts::DLL_SUFFIX)
}

fn start(path: &Path) -> Result<Environment, Error> {
    // The uploader starts with the environment, before the call that turns events off.
    if !env::var_os("ORT_DISABLE_TELEMETRY").is_some_and(|value| value == "1" || value == "0") {
        return Err(Error::Telemetry);
    }
    let builder = ort::init_from(path).map_err(|error| match &error {
        ort::LoadDynamicError::Dlopen { error: failure, .. } => {
            Error::Library(failure.source().map_or(error.to_string(), ToString::to_string))
        }
        _ => Error::Library(error.to_string()),
    })?;
    let silent = builder.with_name("ganglion").with_logger(Arc::new(|_, _, _, _, _| {}));
    let environment = silent.with_telemetry(false).build();
    let environment = environment.and_then(|it| memory::register(&it).map(|()| it));
    let environment = environment.map_err(|error| Error::Library(error.to_string()))?;
    environment.set_log_level(LogLevel::Fatal);
    Ok(environment)
}

fn register_qnn(environment: &Environment, options: &Options) -> Result<PathBuf, String> {
    let path = locate(&options.plugin, "GANGLION_QNN_PATH", "onnxruntime_providers_qnn")?;
    environment.register_ep_library(QNN, &path).map_err(|error| error.to_string())?;
    Ok(path)
}
