//! The tiny models, and scratch folders in which to spoil copies of them.

use std::{
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
};

use ganglion_kernels::{Kernels, Matrix};
use ganglion_model::{Conversion, Extent, HubSettings, Pack, Quant, Result, Source, Tensor};
use serde_json::Value;
use tempfile::TempDir;

pub fn asset(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../assets").join(name)
}

/// Opens a model with no way to the network or the user's own files.
pub fn open(model: impl AsRef<Path>) -> Result<Source> {
    let mut hub = HubSettings::new("");
    hub.offline = true;
    Source::open_with(model, hub)
}

/// A copy of the files in an asset's folder.
pub fn copy_of(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    copy_into(name, folder.path());
    folder
}

pub fn copy_into(name: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for path in fs::read_dir(asset(name)).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_file() && !path.ends_with("expected.safetensors") {
            fs::copy(&path, folder.join(path.file_name().unwrap())).unwrap();
        }
    }
}

/// A copy whose `config.json` has `changes` merged into it.
pub fn configured(name: &str, changes: Value) -> TempDir {
    let folder = copy_of(name);
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, config.to_string()).unwrap();
    folder
}

pub fn files_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).collect()
}

/// A verified pack, and all of its bytes.
pub struct Converted {
    pub pack: Pack,
    pub bytes: Vec<u8>,
}

impl Converted {
    pub fn new(model: impl AsRef<Path>, quant: Option<Quant>) -> Self {
        Self::of(&open(&model).unwrap(), quant)
    }

    pub fn of(source: &Source, quant: Option<Quant>) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.pack");
        let pack = source.convert(&path, Conversion { quant, ..Conversion::default() }).unwrap();
        pack.verify().unwrap();
        Self { pack, bytes: fs::read(path).unwrap() }
    }

    pub fn extent(&self, extent: Extent) -> &[u8] {
        &self.bytes[extent.offset as usize..][..extent.len as usize]
    }

    pub fn rows(&self, extent: Extent, tensor: Tensor) -> Vec<Vec<f32>> {
        let matrix = Matrix::new(tensor.format, tensor.cols, &self.extent(extent)[tensor.range()]);
        let mut rows = vec![vec![0.0; tensor.cols]; tensor.rows];
        for (index, row) in rows.iter_mut().enumerate() {
            Kernels::SCALAR.matrix_row(matrix, index, row);
        }
        rows
    }
}

/// Manifests hold the weights' checksums, so equal manifests mean equal models.
#[track_caller]
pub fn assert_same_model(model: impl AsRef<Path>, original: &str) {
    let (ours, theirs) = (Converted::new(model, None), Converted::new(asset(original), None));
    assert!(ours.pack.manifest() == theirs.pack.manifest(), "it differs from {original}");
}

#[track_caller]
pub fn assert_says<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "`{words}` is not in: {message}");
}

/// The model is refused with `words`, and nothing is left where its pack would have been.
#[track_caller]
pub fn assert_refused(model: impl AsRef<Path>, words: &str) {
    let out = TempDir::new().unwrap();
    let path = out.path().join("new/folder/model.pack");
    assert_says(open(&model).and_then(|source| source.convert(path, Conversion::default())), words);
    assert_eq!(files_in(out.path()), [""; 0]);
}
