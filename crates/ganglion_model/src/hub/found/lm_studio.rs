//! LM Studio's models folder, `OWNER/NAME/FILE`, which its settings may have moved.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{RepositoryCopy, Tool, names_below, names_in, read_json};
use crate::hub::saved;

/// A file in the user's home folder that holds the path of LM Studio's own.
const POINTER: &str = ".lmstudio-home-pointer";

/// What is known of LM Studio's folders before any file is read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct LmStudio {
    /// `LMSTUDIO_HOME`.
    pub named_home: Option<PathBuf>,
    pub user_home: Option<PathBuf>,
    /// Its folder among the applications' data, which may hold settings too.
    pub app_data: Option<PathBuf>,
}

impl LmStudio {
    pub fn copies(&self, is_wanted: &dyn Fn(&str) -> bool) -> Vec<RepositoryCopy> {
        let mut copies = Vec::new();
        for models in self.models_folders() {
            for owner in names_in(&models) {
                for name in names_in(&models.join(&owner)) {
                    let (id, folder) = (format!("{owner}/{name}"), models.join(&owner).join(name));
                    if is_wanted(&id) {
                        let files = saved::files_in(&folder).into_iter();
                        let paths = files.map(|file| (file.clone(), folder.join(file))).collect();
                        copies.push(RepositoryCopy::new(Tool::LmStudio, id, None, paths));
                    }
                }
            }
        }
        copies
    }

    /// A models folder may be one that has other uses, so only its repositories' files count.
    pub fn owns(&self, path: &Path) -> bool {
        let mut own_files = self.settings_files().chain(self.pointer());
        own_files.any(|file| same_file::is_same_file(file, path).unwrap_or(false))
            || self.models_folders().iter().any(|models| names_below(models, path).len() > 2)
    }

    /// Those that the settings name, then the usual one, where earlier downloads may still be.
    fn models_folders(&self) -> Vec<PathBuf> {
        let named = self.settings_files().filter_map(|file| {
            Some(PathBuf::from(read_json::<Value>(&file).ok()?["downloadsFolder"].as_str()?))
        });
        let mut folders: Vec<_> = named.chain(self.home().map(|it| it.join("models"))).collect();
        folders.dedup();
        folders
    }

    fn settings_files(&self) -> impl Iterator<Item = PathBuf> {
        let folders = self.home().into_iter().chain(self.app_data.clone());
        folders.map(|folder| folder.join("settings.json"))
    }

    fn pointer(&self) -> Option<PathBuf> {
        Some(self.user_home.as_ref()?.join(POINTER))
    }

    fn home(&self) -> Option<PathBuf> {
        let pointed = || {
            let text = fs::read_to_string(self.pointer().filter(|file| file.is_file())?).ok()?;
            let path = text.trim_start_matches('\u{feff}').trim();
            (!path.is_empty()).then(|| path.into())
        };
        let usual = || {
            let user = self.user_home.as_ref()?;
            let older = Some(user.join(".cache").join("lm-studio")).filter(|it| it.exists());
            Some(older.unwrap_or_else(|| user.join(".lmstudio")))
        };
        self.named_home.clone().or_else(pointed).or_else(usual)
    }
}
