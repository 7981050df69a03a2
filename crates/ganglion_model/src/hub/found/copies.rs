//! Maps Hub ids to the GGUF files that other tools have on disk, and back.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use super::{FoundModel, Tool};
use crate::{
    hub::{
        HubName,
        saved::Commit,
        tags::{self, GgufVariant},
    },
    source::{
        safetensors::{INDEX, WEIGHTS},
        sniff::{self, FileKind},
    },
};

/// The files that a tool has of one repository, at one commit.
pub(super) struct RepositoryCopy {
    tool: Tool,
    /// `owner/name`, or empty if that is not known.
    id: String,
    /// `None` if the tool does not record it.
    commit: Option<Commit>,
    has_safetensors: bool,
    /// The models that have all their parts.
    uploads: Vec<GgufVariant>,
    paths: BTreeMap<String, PathBuf>,
}

impl RepositoryCopy {
    /// `paths` has where each file is, by its name in the repository.
    pub fn new(
        tool: Tool,
        id: String,
        commit: Option<Commit>,
        mut paths: BTreeMap<String, PathBuf>,
    ) -> Self {
        let has_safetensors = paths.contains_key(WEIGHTS) || paths.contains_key(INDEX);
        // Each tool gives a download another ending until it is whole.
        paths.retain(|name, path| {
            name.ends_with(".gguf") && !name.contains(char::is_control) && is_gguf(path)
        });
        let mut uploads = tags::uploads(&paths.keys().cloned().collect::<Vec<_>>());
        uploads.retain(|upload| upload.parts.iter().all(|part| paths.contains_key(part)));
        Self { tool, id, commit, has_safetensors, uploads, paths }
    }

    fn is_of(&self, name: &HubName) -> bool {
        let revision = name.revision();
        self.id.eq_ignore_ascii_case(name.id())
            && self.commit.as_ref().map_or(revision.is_none(), |commit| commit.is_at(revision))
    }

    fn files(&self, upload: &GgufVariant) -> Vec<PathBuf> {
        upload.parts.iter().map(|part| self.paths[part].clone()).collect()
    }

    fn found(&self, upload: &GgufVariant, model: String) -> FoundModel {
        FoundModel { model, tool: self.tool, files: self.files(upload), unused: Vec::new() }
    }

    /// The names that may mean `upload`, shortest first.
    fn names(&self, upload: &GgufVariant) -> impl Iterator<Item = HubName> {
        let revisions = self.commit.iter().flat_map(|it| it.refs.iter().chain([&it.hash]));
        let at_revisions = revisions.map(|revision| format!("{}@{revision}", self.id));
        let ids = [self.id.clone()].into_iter().chain(at_revisions);
        ids.filter_map(|id| HubName::parse(&id))
            .flat_map(|id| [id.with(&upload.tag), id.with(&upload.stem)])
    }
}

/// The model that `name` means among `copies`, which are in order of preference.
pub(super) fn find(copies: &[RepositoryCopy], name: &HubName) -> Option<FoundModel> {
    let copies = copies.iter().filter(|copy| copy.is_of(name));
    if name.tag().is_none() && copies.clone().any(|copy| copy.has_safetensors) {
        return None;
    }
    let chosen = copies.filter_map(|copy| {
        Some((copy, tags::choose_among_some(name.id(), &copy.uploads, name.tag())?))
    });
    let (copy, upload) = chosen.min_by_key(|(_, upload)| upload.default_rank())?;
    Some(copy.found(&upload, name.with(&upload.stem).as_str().to_owned()))
}

/// Every model in `copies`, under a name by which [`find`] gives its very files.
pub(super) fn list(copies: &[RepositoryCopy]) -> Vec<FoundModel> {
    let named = |copy: &RepositoryCopy, upload: &GgufVariant| {
        let files = copy.files(upload);
        let is_its_own = |name: &HubName| find(copies, name).is_some_and(|it| it.files == files);
        let name = copy.names(upload).find(is_its_own).map(|name| name.as_str().to_owned());
        copy.found(upload, name.unwrap_or_else(|| files[0].display().to_string()))
    };
    copies.iter().flat_map(|copy| copy.uploads.iter().map(move |it| named(copy, it))).collect()
}

/// False for a link to nothing, an empty file and a Git LFS pointer. True for a file that cannot be
/// opened, so that the user hears of that and the model is not downloaded again.
fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file()
        && File::open(path).ok().is_none_or(|mut file| {
            file.read_exact(&mut magic).is_ok()
                && matches!(sniff::identify("", &magic), Ok(FileKind::Gguf))
        })
}
