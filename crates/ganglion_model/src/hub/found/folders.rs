//! Where llama.cpp, LM Studio and Ollama keep models, from the variables that they read.

use std::{env, path::PathBuf};

use super::lm_studio::LmStudio;

/// Where Ollama's installer for Linux has its service keep models.
const OLLAMA_SERVICE: &str = "/usr/share/ollama/.ollama/models";

/// The folders to search for llama.cpp, LM Studio and Ollama models. The default value searches none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolFolders {
    pub(super) llama_cpp: Option<PathBuf>,
    pub(super) lm_studio: LmStudio,
    pub(super) ollama: Vec<PathBuf>,
}

impl ToolFolders {
    /// The folders that the tools would use in this process's environment. No file is read yet.
    pub fn from_env() -> Self {
        Self::from_vars(env::home_dir(), |name| env::var_os(name).map(PathBuf::from))
    }

    /// The folders for a user with this `home` folder. `var` looks up an environment variable.
    pub fn from_vars(home: Option<PathBuf>, var: impl Fn(&str) -> Option<PathBuf>) -> Self {
        Self::on(env::consts::OS, home, var)
    }

    fn on(os: &str, home: Option<PathBuf>, var: impl Fn(&str) -> Option<PathBuf>) -> Self {
        let var = |name| var(name).filter(|value| !value.as_os_str().is_empty());
        let in_home = |folder| Some(home.as_ref()?.join(folder));
        let (caches, settings) = match os {
            "windows" => (var("LOCALAPPDATA"), var("APPDATA").or(in_home("AppData/Roaming"))),
            "macos" => (in_home("Library/Caches"), in_home("Library/Application Support")),
            _ => (
                var("XDG_CACHE_HOME").or(in_home(".cache")),
                var("XDG_CONFIG_HOME").or(in_home(".config")),
            ),
        };
        let service = (os == "linux").then(|| OLLAMA_SERVICE.into());
        Self {
            llama_cpp: var("LLAMA_CACHE").or(caches.map(|caches| caches.join("llama.cpp"))),
            ollama: match var("OLLAMA_MODELS").map(unquoted) {
                Some(folder) => vec![folder],
                None => in_home(".ollama/models").into_iter().chain(service).collect(),
            },
            lm_studio: LmStudio {
                named_home: var("LMSTUDIO_HOME"),
                user_home: home,
                app_data: settings.map(|settings| settings.join("LM Studio")),
            },
        }
    }
}

/// Ollama drops the quotes that `set X="..."` leaves in a variable on Windows.
fn unquoted(value: PathBuf) -> PathBuf {
    value.to_str().map(|text| text.trim().trim_matches(['"', '\'']).into()).unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(os: &str, vars: &[(&str, &str)]) -> ToolFolders {
        let var = |name: &str| vars.iter().find(|it| it.0 == name).map(|it| it.1.into());
        ToolFolders::on(os, Some("/u".into()), var)
    }

    #[test]
    fn each_system_has_the_folders_that_the_tools_use_there() {
        let vars = [("LOCALAPPDATA", "/local"), ("APPDATA", "/roaming"), ("LLAMA_CACHE", "")];
        let user = "/u/.ollama/models";
        for (os, llama_cpp, lm_studio, ollama) in [
            ("linux", "/u/.cache", "/u/.config", &[user, "/usr/share/ollama/.ollama/models"][..]),
            ("macos", "/u/Library/Caches", "/u/Library/Application Support", &[user]),
            ("windows", "/local", "/roaming", &[user]),
        ] {
            let found = folders(os, &vars);
            assert_eq!(found.llama_cpp, Some(format!("{llama_cpp}/llama.cpp").into()));
            assert_eq!(found.lm_studio.app_data, Some(format!("{lm_studio}/LM Studio").into()));
            assert_eq!(found.ollama, ollama.iter().map(PathBuf::from).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_variable_replaces_the_usual_folders() {
        let found = folders("linux", &[("OLLAMA_MODELS", " \"/o m\""), ("XDG_CACHE_HOME", "/x")]);
        assert_eq!(found.ollama, [PathBuf::from("/o m")]);
        assert_eq!(found.llama_cpp, Some("/x/llama.cpp".into()));
        assert_eq!(folders("macos", &[("LLAMA_CACHE", "/l")]).llama_cpp, Some("/l".into()));
    }
}
