//! The profiles in the cache folder. One that is missing, corrupt or cannot be written is only measured again.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use ganglion_flash::Destination;
use ganglion_model::{Cache, ModelFile, checksum};
use ganglion_plan::{ActivationProfile, Cores, DeviceProfile, ModelId};
use ganglion_runtime::{Config, Routing};

use crate::EngineBuilder;

pub(super) struct Store(PathBuf);

impl Store {
    /// The store in the builder's cache folder, or else in the user's, if there is one.
    pub fn of(builder: &EngineBuilder) -> Option<Self> {
        let cache =
            builder.cache_folder.as_ref().map(Cache::new).or_else(|| Cache::from_env().ok())?;
        Some(Self(cache.profiles_folder()))
    }

    pub fn is_writable(&self) -> bool {
        fs::create_dir_all(&self.0).and_then(|()| tempfile::tempfile_in(&self.0)).is_ok()
    }

    pub fn device(
        &self,
        file: &dyn ModelFile,
        cores: &Cores,
        config: &Config,
    ) -> Option<DeviceProfile> {
        DeviceProfile::load(self.device_path(file, cores, config)).ok()
    }

    pub fn keep_device(
        &self,
        file: &dyn ModelFile,
        cores: &Cores,
        config: &Config,
        device: &DeviceProfile,
    ) {
        _ = self.keep(&self.device_path(file, cores, config), &device.to_ron());
    }

    /// The measured profile that stands in for the `assumed` one.
    pub fn activation(
        &self,
        file: &dyn ModelFile,
        routing: Routing,
        assumed: &ActivationProfile,
    ) -> Option<ActivationProfile> {
        let text = fs::read_to_string(self.activation_path(file, routing)).ok()?;
        ActivationProfile::from_ron(&text, assumed)
    }

    pub fn keep_activation(
        &self,
        file: &dyn ModelFile,
        routing: Routing,
        activation: &ActivationProfile,
    ) {
        _ = self.keep(&self.activation_path(file, routing), &activation.to_ron());
    }

    /// A profile holds for one drive, one set of cores, and one way of using each.
    fn device_path(&self, file: &dyn ModelFile, cores: &Cores, config: &Config) -> PathBuf {
        let drive = cfg_select! {
            unix => file.windows()[0].0.metadata().ok().as_ref().map(std::os::unix::fs::MetadataExt::dev),
            _ => file.path().and_then(|path| fs::canonicalize(path).ok()?.ancestors().last().map(Path::to_owned)),
        };
        let reads = (config.flash.backend, config.flash.direct);
        let key = format!("{drive:?} {cores:?} {} {reads:?}", config.kernels.name());
        self.0.join(format!("device-{:08x}.ron", checksum(key.as_bytes())))
    }

    fn activation_path(&self, file: &dyn ModelFile, routing: Routing) -> PathBuf {
        let sticky = routing.sticky().map(|it| format!("-sticky-{}-{}", it.strength, it.size));
        let model = ModelId::of("", file.manifest()).key();
        self.0.join(format!("activation-{model}{}.ron", sticky.unwrap_or_default()))
    }

    fn keep(&self, path: &Path, text: &str) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        Destination::new(path)?.write(text.as_bytes())
    }
}
