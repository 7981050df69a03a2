//! The flat cache of llama.cpp's older releases: `OWNER_NAME_FILE`, with `_` for every slash.
//!
//! A repository's name may have underscores too, so `a_b_v2_m.gguf` could be from `a/b` or from
//! `a/b_v2`. A file counts as a repository's only if a manifest says so or its name leaves no doubt.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use serde_json::Value;

use super::{RepositoryCopy, Tool, names_below, names_in, read_json};
use crate::{hub::tags, source::gguf::Split};

const MANIFEST: &str = "manifest=";

/// A repository's id, and the name of a file in it.
type Origin = (String, String);

pub(super) fn copies(cache: &Path, is_wanted: &dyn Fn(&str) -> bool) -> Vec<RepositoryCopy> {
    let names = names_in(cache);
    let flat = |(id, file): &Origin| format!("{id}/{file}").replace('/', "_");
    let listed = names.iter().filter_map(|name| in_manifest(cache, name)).flatten();
    let mut listed: HashMap<_, _> = listed.map(|origin| (flat(&origin), origin)).collect();
    let mut repositories = BTreeMap::<_, BTreeMap<_, _>>::new();
    for name in names.iter().filter(|name| name.ends_with(".gguf")) {
        let origin = listed.remove(name).or_else(|| from_name(name));
        let (id, file) = origin.unwrap_or((String::new(), name.clone()));
        repositories.entry(id).or_default().insert(file, cache.join(name));
    }
    let wanted = repositories.into_iter().filter(|(id, _)| is_wanted(id));
    wanted.map(|(id, paths)| RepositoryCopy::new(Tool::LlamaCpp, id, None, paths)).collect()
}

/// A model has `.etag` or `.json` beside it, and `.downloadInProgress` until it is whole.
pub(super) fn owns(cache: &Path, path: &Path) -> bool {
    let is_its_name = |name: &str| name.starts_with(MANIFEST) || name.contains(".gguf");
    matches!(&names_below(cache, path)[..], [name] if is_its_name(name))
}

/// The parts of the model that `manifest=OWNER=NAME=TAG.json` or `manifest=OWNER_NAME=TAG.json` names.
fn in_manifest(cache: &Path, name: &str) -> Option<Vec<Origin>> {
    let (id, _tag) = name.strip_prefix(MANIFEST)?.strip_suffix(".json")?.rsplit_once('=')?;
    let (owner, repository) = id.split_once('=').or_else(|| id.split_once('_'))?;
    let manifest: Value = read_json(&cache.join(name)).ok()?;
    let file = manifest["ggufFile"]["rfilename"].as_str()?;
    let parts = Split::of(file).map_or(vec![file.to_owned()], |split| split.names().collect());
    Some(parts.into_iter().map(|part| (format!("{owner}/{repository}"), part)).collect())
}

/// A repository's name is taken to end with `GGUF`, or else at the only underscore that it can.
fn from_name(name: &str) -> Option<Origin> {
    let (owner, rest) = name.split_once('_')?;
    let after_gguf = rest.to_ascii_uppercase().find("GGUF_").map(|at| at + "GGUF".len());
    let only_underscore = || {
        let at = rest.find('_')?;
        let file = rest[at + 1..].to_ascii_uppercase();
        let format = tags::format_in(&name.to_ascii_uppercase()).unwrap_or_default();
        (file.contains(&format) && !file.replacen(&format, "", 1).contains('_')).then_some(at)
    };
    let (repository, file) = rest.split_at(after_gguf.or_else(only_underscore)?);
    Some((format!("{owner}/{repository}"), file[1..].to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_repository_only_where_it_can_have_no_other() {
        let origin = |name| from_name(name).map(|(id, file)| format!("{id} {file}"));
        assert_eq!(origin("a_b_m-Q4_K_M.gguf").unwrap(), "a/b m-Q4_K_M.gguf");
        assert_eq!(origin("a_X_b-GGUF_X_b-Q8_0.gguf").unwrap(), "a/X_b-GGUF X_b-Q8_0.gguf");
        for name in ["a_b_v2_m-Q8_0.gguf", "m-Q4_K_M.gguf", "my_m-Q8_0.gguf", "m.gguf"] {
            assert_eq!(origin(name), None, "{name}");
        }
    }
}
