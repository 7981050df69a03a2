//! Ollama's models. `manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, and each layer is a
//! file `blobs/sha256-DIGEST`. One of them is a GGUF file, and the others come from its Modelfile.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{FoundModel, Tool, names_below, names_in, read_json};
use crate::{Error, Result, hub::is_hex};

pub(super) const PREFIX: &str = "ollama:";

/// What a name means by leaving these out.
const HOST: &str = "registry.ollama.ai";
const NAMESPACE: &str = "library";
const TAG: &str = "latest";

const LAYER_TYPE: &str = "application/vnd.ollama.image.";

/// The layers that change Ollama's replies and are not applied, with what to call each.
const UNUSED: [(&str, &str); 6] = [
    ("system", "system prompt"),
    ("template", "template"),
    ("prompt", "template"),
    ("params", "parameters"),
    ("messages", "messages"),
    ("projector", "vision projector"),
];

#[derive(Deserialize)]
struct Manifest {
    /// `null` for a model that runs in Ollama's cloud.
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: Option<u64>,
}

/// A manifest on disk.
struct Installed<'a> {
    folder: &'a Path,
    /// `HOST/NAMESPACE/MODEL/TAG`.
    path: String,
}

/// The models that can be opened.
pub(super) fn list(folders: &[PathBuf]) -> Vec<FoundModel> {
    installed(folders).iter().filter_map(|model| model.open().ok()).collect()
}

/// The model that Ollama calls `name`. As there, case does not matter.
pub(super) fn find(folders: &[PathBuf], name: &str) -> Result<FoundModel> {
    let (all, path) = (installed(folders), manifest_path(name));
    if let Some(model) = all.iter().find(|model| model.path.eq_ignore_ascii_case(&path)) {
        return model.open();
    }
    let names: Vec<_> = all.iter().map(Installed::name).collect();
    let shown: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
    let mut advice = match (&names[..], &shown[..]) {
        (_, []) => "Ollama's folder is not known".to_owned(),
        ([], _) => format!("Ollama has no models in {}", shown.join(" or ")),
        _ => format!("Ollama has these: {}", names.join(", ")),
    };
    for folder in folders {
        let listing = fs::read_dir(folder.join("manifests"));
        if listing.is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied) {
            advice += &format!(". You lack the permission to read {}", folder.display());
        }
    }
    advice += ". Fetch it with `ollama pull`, or set OLLAMA_MODELS to the folder that has it";
    Err(Error::missing(format!("{PREFIX}{name}"), advice))
}

pub(super) fn owns(folder: &Path, path: &Path) -> bool {
    // Either of the two may be a link to another disk.
    ["manifests", "blobs"].iter().any(|own| !names_below(&folder.join(own), path).is_empty())
}

/// Where the manifest of `[[HOST/]NAMESPACE/]MODEL[:TAG]` would be. A host may have a port.
fn manifest_path(name: &str) -> String {
    let name = name.split_once("://").map_or(name, |(_scheme, rest)| rest);
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (model, tag) = tagged.unwrap_or((name, TAG));
    match model.matches('/').count() {
        0 => format!("{HOST}/{NAMESPACE}/{model}/{tag}"),
        1 => format!("{HOST}/{model}/{tag}"),
        _ => format!("{model}/{tag}"),
    }
}

/// Of two manifests with one name, the earlier folder's.
fn installed(folders: &[PathBuf]) -> Vec<Installed<'_>> {
    let mut all = Vec::<Installed>::new();
    for folder in folders {
        let manifests = folder.join("manifests");
        let children = |path: &String| -> Vec<_> {
            let names = names_in(&manifests.join(path));
            names.iter().map(|name| format!("{path}/{name}")).collect()
        };
        let hosts = names_in(&manifests);
        let paths = (0..3).fold(hosts, |paths, _| paths.iter().flat_map(children).collect());
        for path in paths {
            // No part of a name begins with a dot, as `.DS_Store` does.
            let is_model = !path.contains("/.") && manifests.join(&path).is_file();
            if is_model && !all.iter().any(|model| model.path.eq_ignore_ascii_case(&path)) {
                all.push(Installed { folder, path });
            }
        }
    }
    all
}

impl Installed<'_> {
    /// As `ollama list` has it, after our prefix.
    fn name(&self) -> String {
        let in_registry = self.path.strip_prefix(&format!("{HOST}/"));
        let in_library = in_registry.and_then(|path| path.strip_prefix(&format!("{NAMESPACE}/")));
        let path = in_library.or(in_registry).unwrap_or(&self.path);
        let (model, tag) = path.rsplit_once('/').unwrap_or((path, TAG));
        format!("{PREFIX}{model}:{tag}")
    }

    fn open(&self) -> Result<FoundModel> {
        let (model, path) = (self.name(), self.folder.join("manifests").join(&self.path));
        let layers = read_json::<Manifest>(&path)?.layers.unwrap_or_default();
        let of_type = |kind: &str| -> Vec<_> {
            let is_of_it = |it: &&Layer| it.media_type.strip_prefix(LAYER_TYPE) == Some(kind);
            layers.iter().filter(is_of_it).collect()
        };
        let refuse = |problem, advice| Err(Error::unsupported(&model, problem, advice));
        if !of_type("adapter").is_empty() {
            return refuse(
                "it has an adapter (LoRA), and adapters are not supported",
                "Merge the adapter into the weights, or name the model that it was made from",
            );
        }
        let choose = "Choose a model that is one GGUF file";
        let weights = match of_type("model")[..] {
            [weights] => weights,
            [] if !of_type("tensor").is_empty() => {
                return refuse("Ollama keeps it as separate tensors, not as GGUF", choose);
            }
            [] => {
                return refuse("it has no weights on disk, like a model in Ollama's cloud", choose);
            }
            _ => return refuse("it has several layers of weights", choose),
        };
        let blob = weights.blob(self.folder);
        let blob = blob.ok_or_else(|| Error::damaged(path.display(), "a digest is not SHA-256"))?;
        let file = format!("{}, the weights of {model}", blob.display());
        let metadata = blob.metadata().map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::missing(&file, "Fetch it again with `ollama pull`"),
            _ => Error::io("open", &file)(cause),
        })?;
        Error::check_len(&format!("{file},"), weights.size.unwrap_or(0), metadata.len())?;

        let unused = UNUSED.iter().filter(|(kind, _)| !of_type(kind).is_empty());
        let mut unused: Vec<_> = unused.map(|&(_, what)| what).collect();
        unused.dedup();
        Ok(FoundModel { model, tool: Tool::Ollama, files: vec![blob], unused })
    }
}

impl Layer {
    /// `None` unless its digest is one, so that it cannot lead out of the folder.
    fn blob(&self, folder: &Path) -> Option<PathBuf> {
        let digits = self.digest.strip_prefix("sha256")?.strip_prefix([':', '-'])?;
        (digits.len() == 64 && is_hex(digits))
            .then(|| folder.join("blobs").join(format!("sha256-{digits}")))
    }
}
