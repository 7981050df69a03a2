use std::{
    fs,
    io::Write,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;

/// The variables that would lead to the user's own models.
const OTHER_FOLDERS: [&str; 9] = [
    "APPDATA",
    "HF_HUB_CACHE",
    "HF_TOKEN_PATH",
    "HUGGINGFACE_HUB_CACHE",
    "LLAMA_CACHE",
    "LMSTUDIO_HOME",
    "LOCALAPPDATA",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
];

/// A folder to work in, with copies of the models `llama/` and `granite.gguf`, and its own cache.
pub struct Sandbox(TempDir);

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        let this = Self(TempDir::new().unwrap());
        let assets = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../assets");
        fs::copy(assets.join("tiny-granite.gguf"), this.path("granite.gguf")).unwrap();
        fs::create_dir(this.path("llama")).unwrap();
        for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        {
            fs::copy(assets.join("tiny-llama").join(name), this.path("llama").join(name)).unwrap();
        }
        this
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn edit(&self, name: &str, from: &str, to: &str) {
        let text = fs::read_to_string(self.path(name)).unwrap();
        assert!(text.contains(from), "{name} lacks {from}");
        self.write(name, text.replace(from, to));
    }

    pub fn has_cache(&self) -> bool {
        self.path("cache").exists()
    }

    /// `ganglion` with these arguments, which are separated by single spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ganglion"));
        command.args(arguments.split(' '));
        self.confine(command)
    }

    /// Keeps `command` to this folder, which has its home folder too, and off the network.
    pub fn confine(&self, mut command: Command) -> Command {
        command.current_dir(&self.0);
        command.env("GANGLION_CACHE", "cache").env("HF_HOME", "hub").env("HF_HUB_OFFLINE", "1");
        // Without this one, Ollama's service would be looked for outside the home folder.
        command.env("OLLAMA_MODELS", "ollama");
        command.env("HOME", self.path("home")).env("USERPROFILE", self.path("home"));
        for name in OTHER_FOLDERS {
            command.env_remove(name);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        self.pipe("", arguments)
    }

    pub fn pipe(&self, input: &str, arguments: &str) -> Outcome {
        let mut child = self.command(arguments).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        Outcome::of(child)
    }

    pub fn json(&self, arguments: &str) -> Value {
        self.run(&format!("{arguments} --json")).json()
    }
}

impl Outcome {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded().stdout).unwrap()
    }

    /// Asserts that it printed nothing but a message with all these words.
    #[track_caller]
    pub fn assert_refused(&self, code: i32, words: &[&str]) {
        assert_eq!((self.code, self.stdout.as_str()), (Some(code), ""), "{self:?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{self:?}");
    }
}

pub fn len(array: &Value) -> usize {
    array.as_array().unwrap().len()
}

/// Checks the peak memory in a command's JSON against its budget.
#[track_caller]
#[expect(clippy::print_stderr, reason = "a skipped check says so")]
pub fn assert_peak_within(result: &serde_json::Value, budget: u64) {
    let peak = result["peak_rss_bytes"].as_u64().unwrap();
    assert!(peak > 1 << 20, "{result}");
    if cfg!(windows) && std::env::var_os("WINELOADER").is_some() {
        return eprintln!(
            "skipped: the peak against the budget, since it includes Wine's own memory"
        );
    }
    assert!(peak <= budget, "{result}");
}
