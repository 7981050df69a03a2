//! A model as an asset.
//!
//! The asset holds only the file's location. None of its bytes pass through the `AssetServer`, since
//! the engine reads the weights in place as it needs them.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use bevy_app::App;
use bevy_asset::{
    Asset, AssetApp, AssetLoadError, AssetLoader, AssetMode, AssetPlugin, AssetServer, Assets,
    Handle, LoadContext, LoadState,
    io::{
        AssetReader, AssetReaderError, AssetSourceBuilders, AssetSourceId, ErasedAssetReader,
        PathStream, Reader, VecReader, file::FileAssetReader,
    },
};
use bevy_ecs::{
    change_detection::DetectChangesMut,
    system::{If, Res},
};
use bevy_reflect::TypePath;

use super::AllModels;
use crate::{Error, ErrorKind, ModelSource, Result};

const EXTENSIONS: [&str; 2] = ["pack", "gguf"];
const IS_ANDROID: bool = cfg!(target_os = "android");

/// A pack or a GGUF file among the app's assets. Load it with [`ModelSource::asset`].
#[derive(Asset, TypePath, Clone, Debug)]
pub struct ModelAsset(ModelSource);

impl ModelAsset {
    /// The model's location, for building an [`Engine`](crate::Engine) yourself.
    pub fn source(&self) -> &ModelSource {
        &self.0
    }
}

impl ModelSource {
    /// The model of an asset, which need not have loaded yet. Only the plugin can load this source.
    ///
    /// On Android, add [`GanglionPlugin`](crate::GanglionPlugin) before `DefaultPlugins`, and store the
    /// file uncompressed.
    pub fn asset(handle: Handle<ModelAsset>) -> Self {
        Self::of_handle(Arc::new(handle))
    }
}

#[derive(TypePath)]
struct ModelLoader {
    /// The folder of the default asset source.
    root: PathBuf,
}

impl AssetLoader for ModelLoader {
    type Asset = ModelAsset;
    type Settings = ();
    type Error = io::Error;

    async fn load(
        &self,
        _: &mut dyn Reader,
        (): &(),
        context: &mut LoadContext<'_>,
    ) -> io::Result<ModelAsset> {
        if *context.path().source() != AssetSourceId::Default {
            let message = "a model is read in place, so it has to be in the default asset source";
            return Err(io::Error::other(message));
        }
        locate(&self.root, context.path().path()).map(ModelAsset)
    }

    fn extensions(&self) -> &[&str] {
        &EXTENSIONS
    }
}

#[cfg(not(target_os = "android"))]
fn locate(root: &Path, asset: &Path) -> io::Result<ModelSource> {
    std::path::absolute(root.join(asset)).map(ModelSource::from)
}

/// An asset that is stored uncompressed is a range of the APK.
#[cfg(target_os = "android")]
fn locate(_: &Path, asset: &Path) -> io::Result<ModelSource> {
    let app = bevy_android::ANDROID_APP.get().ok_or_else(|| io::Error::other("no activity"))?;
    let name = std::ffi::CString::new(asset.as_os_str().as_encoded_bytes())?;
    let opened = app.asset_manager().open(&name).ok_or(io::ErrorKind::NotFound)?;
    let range = opened.open_file_descriptor().map_err(|_| {
        io::Error::other("it is compressed in the APK: add its extension to Gradle's `noCompress`")
    })?;
    Ok(ModelSource::embedded(range.fd.into(), range.offset as u64, range.size as u64))
}

/// Hands a loader an empty file for each model. Bevy's reader for Android copies a whole asset into
/// memory before any loader sees it.
struct SkipModels(Box<dyn ErasedAssetReader>);

impl AssetReader for SkipModels {
    async fn read<'a>(&'a self, path: &'a Path) -> Result<Box<dyn Reader + 'a>, AssetReaderError> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // The parts of a split pack end in a number.
        let extension = name.rsplit('.').find(|it| it.parse::<u32>().is_err());
        match extension.is_some_and(|it| it != name && EXTENSIONS.contains(&it)) {
            true => Ok(Box::new(VecReader::new(Vec::new()))),
            false => self.0.read(path).await,
        }
    }

    async fn read_meta<'a>(
        &'a self,
        path: &'a Path,
    ) -> Result<Box<dyn Reader + 'a>, AssetReaderError> {
        self.0.read_meta(path).await
    }

    async fn read_directory<'a>(
        &'a self,
        path: &'a Path,
    ) -> Result<Box<PathStream>, AssetReaderError> {
        self.0.read_directory(path).await
    }

    async fn is_directory<'a>(&'a self, path: &'a Path) -> Result<bool, AssetReaderError> {
        self.0.is_directory(path).await
    }
}

/// Puts [`SkipModels`] around the default source, which can only be done before the `AssetPlugin` is added.
fn skip_models(app: &mut App) {
    let usual = AssetPlugin::default();
    let mut sources = app.world_mut().get_resource_or_init::<AssetSourceBuilders>();
    sources.init_default_source(&usual.file_path, Some(&usual.processed_file_path));
    let Some(source) = sources.get_mut(AssetSourceId::Default) else { return };
    for reader in source.processed_reader.iter_mut().chain([&mut source.reader]) {
        let mut inner =
            std::mem::replace(reader, Box::new(|| unreachable!("it is replaced at once")));
        *reader = Box::new(move || Box::new(SkipModels(inner())));
    }
}

/// Runs as the plugin is built.
pub(in crate::plugin) fn build(app: &mut App) {
    match (app.world().contains_resource::<AssetServer>(), IS_ANDROID) {
        (false, true) => skip_models(app),
        (false, false) => {}
        // Too late to wrap the reader. Register no loader, so that loading a model fails before it is
        // copied into memory.
        (true, true) => _ = app.init_asset::<ModelAsset>(),
        (true, false) => finish(app),
    }
}

/// Runs once every plugin has been built.
pub(in crate::plugin) fn finish(app: &mut App) {
    let Some(&settings) = app.get_added_plugins::<AssetPlugin>().first() else { return };
    let root = FileAssetReader::get_base_path().join(match settings.mode {
        AssetMode::Unprocessed => &settings.file_path,
        AssetMode::Processed => &settings.processed_file_path,
    });
    if !app.world().contains_resource::<Assets<ModelAsset>>() {
        app.init_asset::<ModelAsset>().register_asset_loader(ModelLoader { root });
    }
}

/// Continues each load whose assets have been located, and fails those whose assets cannot be.
pub(in crate::plugin) fn resolve_assets(
    server: If<Res<AssetServer>>,
    assets: If<Res<Assets<ModelAsset>>>,
    mut models: AllModels,
) {
    for (_, mut model) in models.iter_mut() {
        let Some(loading) = &mut model.bypass_change_detection().loading else { continue };
        let Some(builder) = &mut loading.unresolved else { continue };
        let is_first_look = !std::mem::replace(&mut loading.has_looked, true);
        let resolve = |source: &mut _| resolve(source, &server, &assets, is_first_look);
        match resolve(&mut builder.model)
            .and_then(|()| builder.draft_model.iter_mut().try_for_each(resolve))
        {
            Ok(()) => loading.go_on_if_resolved(),
            Err(error) => loading.fail(error),
        }
    }
}

fn resolve(
    source: &mut ModelSource,
    server: &AssetServer,
    assets: &Assets<ModelAsset>,
    is_first_look: bool,
) -> Result<()> {
    let Some(handle) = source.handle().and_then(|it| it.downcast_ref::<Handle<ModelAsset>>())
    else {
        return Ok(());
    };
    if let Some(asset) = assets.get(handle) {
        *source = asset.0.clone();
        return Ok(());
    }
    match (server.load_state(handle), handle.path()) {
        // The failure may be of an earlier try, and the file there by now.
        (LoadState::Failed(_), Some(path)) if is_first_look => _ = server.load::<ModelAsset>(path),
        (LoadState::Failed(cause), _) => return Err(failure(&cause)),
        (LoadState::NotLoaded, None) => {
            let message = "the model's handle refers to no asset: check that its path is inside the asset folder";
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        _ => {}
    }
    Ok(())
}

fn failure(cause: &AssetLoadError) -> Error {
    let (kind, advice) = match cause {
        AssetLoadError::AssetReaderError(AssetReaderError::NotFound(_)) => {
            (ErrorKind::NotFound, "Check that it is in the asset folder")
        }
        AssetLoadError::MissingAssetLoader { .. } => {
            (ErrorKind::Unsupported, "On Android, add `GanglionPlugin` before `DefaultPlugins`")
        }
        _ => (ErrorKind::System, "Check the asset"),
    };
    Error::new(kind, format_args!("cannot open the model: {cause}. {advice}"))
}

#[cfg(test)]
mod tests {
    use bevy_asset::io::{
        AssetSourceBuilder,
        memory::{Dir, MemoryAssetReader},
    };
    use futures_lite::future::block_on;

    use super::*;

    #[test]
    fn a_reader_that_would_copy_a_model_is_asked_only_for_other_assets() {
        let (mut app, root) = (App::new(), Dir::default());
        let names = ["a.pack", "b.Q4_0.GGUF", "c.pack.001", "ui.pack.png"];
        names.iter().for_each(|name| root.insert_asset_text(Path::new(name), "bytes"));
        let memory =
            AssetSourceBuilder::new(move || Box::new(MemoryAssetReader { root: root.clone() }));
        skip_models(app.register_asset_source(AssetSourceId::Default, memory));
        app.add_plugins(AssetPlugin::default());

        let source =
            app.world().resource::<AssetServer>().get_source(AssetSourceId::Default).unwrap();
        let lengths = names.map(|name| {
            let mut reader = block_on(source.reader().read(Path::new(name))).unwrap();
            block_on(reader.read_to_end(&mut Vec::new())).unwrap()
        });
        assert_eq!(lengths, [0, 0, 0, 5]);
    }
}
