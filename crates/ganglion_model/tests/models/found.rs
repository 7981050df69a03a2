//! Models that other tools have downloaded, in folders laid out as those tools lay them out.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ganglion_model::{Cache, Conversion, FoundModel, HubSettings, Source, Tool, ToolFolders};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::*;

const HUB: &str = "hub/models--owner--tiny";
const LM_STUDIO: &str = ".lmstudio/models/owner/tiny";
const LIBRARY: &str = "registry.ollama.ai/library";

/// A user's home folder.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Only a file's first bytes are read to find it.
    fn gguf(&self, name: &str) -> PathBuf {
        self.put(name, "GGUF")
    }

    /// Gives Ollama a model with these layers, and returns the blob of its weights.
    fn ollama(&self, manifest: &str, layers: &[&str]) -> PathBuf {
        let digits = format!("{:064x}", ganglion_model::checksum(manifest.as_bytes()));
        let layer = |kind| {
            let kind = format!("application/vnd.ollama.image.{kind}");
            json!({"mediaType": kind, "digest": format!("sha256:{digits}"), "size": 4})
        };
        let layers: Value = layers.iter().map(layer).collect();
        self.put(&format!("ollama/manifests/{manifest}"), json!({"layers": layers}).to_string());
        self.gguf(&format!("ollama/blobs/sha256-{digits}"))
    }

    fn settings(&self) -> HubSettings {
        let var = |name: &str| match name {
            "LLAMA_CACHE" => Some(self.path("llama")),
            "OLLAMA_MODELS" => Some(self.path("ollama")),
            _ => None,
        };
        let mut hub = HubSettings::new("");
        (hub.cache, hub.offline) = (Some(self.path("hub")), true);
        hub.tools = ToolFolders::from_vars(Some(self.path("")), var);
        hub
    }

    fn open(&self, model: &str) -> ganglion_model::Result<Source> {
        Source::open_with(model, self.settings())
    }

    #[track_caller]
    fn assert_finds(&self, model: &str, files: &[&PathBuf]) {
        let found = self.open(model).unwrap().gguf_files().unwrap_or_default();
        assert_eq!(found.iter().collect::<Vec<_>>(), files, "{model}");
    }

    /// The listed names, after checking that each leads to the listed files.
    fn listed(&self) -> Vec<String> {
        let checked = |found: FoundModel| {
            let files = self.open(&found.model).unwrap().gguf_files();
            assert!(files.is_none_or(|files| files == found.files), "{found:?}");
            found.model
        };
        FoundModel::all(&self.settings()).into_iter().map(checked).collect()
    }
}

#[test]
fn a_hub_id_finds_its_file_in_each_tool_s_folder_and_no_other_quantization() {
    for (file, tool) in [
        (&*format!("{HUB}/snapshots/c0ffee/tiny-Q6_K.gguf"), Tool::HuggingFaceHub),
        ("llama/models--owner--tiny/snapshots/c0ffee/Q6_K/tiny-Q6_K.gguf", Tool::LlamaCpp),
        ("llama/owner_tiny_tiny-Q6_K.gguf", Tool::LlamaCpp),
        (&format!("{LM_STUDIO}/tiny-Q6_K.gguf"), Tool::LmStudio),
        (".cache/lm-studio/models/owner/tiny/tiny-Q6_K.gguf", Tool::LmStudio),
    ] {
        let home = Home::new();
        let path = home.gguf(file);
        for model in ["owner/tiny", "Owner/Tiny:q6_k", "owner/tiny:tiny-Q6_K.gguf"] {
            home.assert_finds(model, &[&path]);
        }
        for model in ["owner/tiny:Q4_K_M", "owner/tiny:Q6_K_L", "owner/tin", "owner/tiny@v2"] {
            home.assert_finds(model, &[]);
        }
        assert_eq!(home.listed(), ["owner/tiny:Q6_K"]);
        assert_eq!(home.open("owner/tiny").unwrap().found().unwrap().tool, tool);
    }
}

#[test]
fn what_is_partial_or_is_no_model_is_neither_found_nor_listed() {
    let home = Home::new();
    for name in [
        "downloading_tiny-Q4_0.gguf.part",
        "mmproj-tiny-F16.gguf",
        "tiny-draft-Q4_1.gguf",
        "tiny-Q5_0-00001-of-00003.gguf",
        "tiny-Q5_0-00003-of-00003.gguf",
    ] {
        home.gguf(&format!("{LM_STUDIO}/{name}"));
    }
    home.gguf("llama/owner_tiny_tiny-Q4_0.gguf.downloadInProgress");
    home.put(&format!("{HUB}/snapshots/aa/tiny-Q8_0.gguf"), "version https://git-lfs.github.com");
    home.put(&format!("{HUB}/snapshots/aa/tiny-Q2_K.gguf"), "");
    for tag in ["", ":Q4_0", ":F16", ":Q4_1", ":Q5_0", ":Q8_0", ":Q2_K"] {
        home.assert_finds(&format!("owner/tiny{tag}"), &[]);
    }
    assert_eq!(home.listed(), [""; 0]);

    let parts =
        [1, 2, 3].map(|n| home.gguf(&format!("{LM_STUDIO}/tiny-Q5_0-0000{n}-of-00003.gguf")));
    home.assert_finds("owner/tiny", &parts.each_ref());
}

#[test]
fn a_choice_that_needs_the_hub_s_list_is_not_made_on_disk() {
    let home = Home::new();
    let [_, _, _, _, mix] =
        ["a-draft-Q4_1", "x/a-1B-Q4_0", "x/a-3B-Q4_0", "a-UD-Q4_K_M", "a-UD-Q4_K_XL"].map(|stem| {
            match stem.contains("draft") {
                true => home.gguf(&format!("{HUB}/snapshots/aa/{stem}.gguf")),
                false => home.gguf(&format!("{LM_STUDIO}/{stem}.gguf")),
            }
        });
    for tag in ["Q4_1", "Q4_0", "Q4_K_M"] {
        home.assert_finds(&format!("owner/tiny:{tag}"), &[]);
    }
    home.assert_finds("owner/tiny:Q4_K_XL", &[&mix]);
    let tags = ["A-DRAFT-Q4_1", "UD-Q4_K_M", "UD-Q4_K_XL", "X/A-1B-Q4_0", "X/A-3B-Q4_0"];
    assert_eq!(home.listed(), tags.map(|tag| format!("owner/tiny:{tag}")));
}

#[test]
fn without_a_tag_safetensors_win_and_then_the_usual_quantization_of_any_tool() {
    let home = Home::new();
    home.put(&format!("{HUB}/refs/main"), "aa");
    home.gguf(&format!("{HUB}/snapshots/aa/tiny-Q2_K.gguf"));
    let usual = home.gguf(&format!("{LM_STUDIO}/tiny-Q4_K_M.gguf"));
    home.assert_finds("owner/tiny", &[&usual]);

    copy_into("tiny-llama", &home.path(&format!("{HUB}/snapshots/aa")));
    home.assert_finds("owner/tiny", &[]);
    assert_eq!(home.listed(), ["owner/tiny", "owner/tiny:Q2_K", "owner/tiny:Q4_K_M"]);
    home.put(&format!("{HUB}/snapshots/aa/config.json"), r#"{"model_type": "bert"}"#);
    assert_eq!(home.listed(), ["owner/tiny:Q2_K", "owner/tiny:Q4_K_M"]);
}

#[test]
fn a_revision_finds_its_own_snapshot_and_another_branch_is_never_taken_for_main() {
    let home = Home::new();
    home.put(&format!("{HUB}/refs/main"), "aa\n");
    home.put(&format!("{HUB}/refs/refs/pr/1"), "bb");
    let [main, branch, earlier, replaced] = ["aa/m-Q8_0", "bb/m-Q4_0", "cc/m-Q2_K", "cc/m-Q8_0"]
        .map(|file| home.gguf(&format!("{HUB}/snapshots/{file}.gguf")));
    for (suffix, file) in
        [(":Q8_0", &main), ("@refs/pr/1", &branch), (":Q2_K", &earlier), ("@cc:Q8_0", &replaced)]
    {
        home.assert_finds(&format!("owner/tiny{suffix}"), &[file]);
    }
    for model in ["owner/tiny:Q4_0", "owner/tiny@main:Q2_K"] {
        assert_says(home.open(model).unwrap().manifest(None), "HF_HUB_OFFLINE");
    }
    let suffixes = [":Q2_K", ":Q8_0", "@cc:Q8_0", "@refs/pr/1:Q4_0"];
    assert_eq!(home.listed(), suffixes.map(|suffix| format!("owner/tiny{suffix}")));
}

#[cfg(unix)]
#[test]
fn a_snapshot_s_links_are_followed_and_a_name_with_control_characters_is_left_out() {
    let home = Home::new();
    let blob = home.gguf(&format!("{HUB}/blobs/0b"));
    home.put(&format!("{HUB}/refs/main"), "aa");
    let link = |file: &str, target: &str| {
        let path = home.path(&format!("{HUB}/snapshots/{file}"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{target}"), &path).map(|()| path).unwrap()
    };
    let current = link("aa/m-Q8_0.gguf", "0b");
    _ = [link("bb/m-Q8_0.gguf", "0b"), link("aa/m-Q4_0.gguf", "deleted")];
    for name in ["owner/tiny/\x1b[2J-Q2_K.gguf", "owner/a\nb/m.gguf"] {
        home.gguf(&format!(".lmstudio/models/{name}"));
    }
    home.assert_finds("owner/tiny", &[&current]);
    assert_eq!(home.listed(), ["owner/tiny:Q8_0"]);

    std::os::unix::fs::symlink(blob, home.path("mine")).unwrap();
    assert_eq!(Tool::owning(&home.path("mine"), &home.settings()), Some(Tool::HuggingFaceHub));
}

#[test]
fn a_flat_name_that_two_repositories_could_have_needs_llama_cpp_s_manifest() {
    for manifest in ["manifest=owner=tiny_v2=latest.json", "manifest=owner_tiny_v2=Q8_0.json"] {
        let home = Home::new();
        let parts =
            [1, 2].map(|n| home.gguf(&format!("llama/owner_tiny_v2_Q8_0_m-0000{n}-of-00002.gguf")));
        home.assert_finds("owner/tiny", &[]);
        assert_eq!(home.listed().iter().map(Path::new).collect::<Vec<_>>(), [&parts[0]]);

        let listing = json!({"ggufFile": {"rfilename": "Q8_0/m-00001-of-00002.gguf"}});
        let manifest = home.put(&format!("llama/{manifest}"), listing.to_string());
        home.assert_finds("owner/tiny_v2:Q8_0", &parts.each_ref());
        home.assert_finds("owner/tiny", &[]);
        let owner = |path| Tool::owning(path, &home.settings());
        let trace = home.put("llama/trace.json", "{}");
        assert_eq!([owner(&manifest), owner(&trace)], [Some(Tool::LlamaCpp), None]);
    }
}

#[test]
fn lm_studio_s_folder_is_followed_where_it_has_been_moved() {
    let home = Home::new();
    home.put(".lmstudio-home-pointer", format!("{}\r\n", home.path("studio").display()));
    let usual = home.gguf("studio/models/owner/tiny/m-Q8_0.gguf");
    let moved = home.gguf("my modèls/owner/tiny/m-Q4_0.gguf");
    let settings = json!({"language": "en", "downloadsFolder": home.path("my modèls")});
    home.put("studio/settings.json", format!("\u{feff}{settings}"));
    home.assert_finds("owner/tiny:Q4_0", &[&moved]);
    home.assert_finds("owner/tiny:Q8_0", &[&usual]);
}

#[test]
fn ollama_s_names_mean_what_they_mean_there() {
    let home = Home::new();
    let models = [
        (&*format!("{LIBRARY}/tiny/latest"), "tiny:latest", &["tiny", "TINY", "library/tiny"][..]),
        (&format!("{LIBRARY}/tiny/1b-q8_0"), "tiny:1b-q8_0", &["tiny:1B-Q8_0"]),
        ("registry.ollama.ai/me/tiny/latest", "me/tiny:latest", &["me/tiny"]),
        ("hf.co/owner/tiny/Q4_0", "hf.co/owner/tiny:Q4_0", &["https://hf.co/owner/tiny:q4_0"]),
    ];
    let blobs = models.map(|(manifest, ..)| home.ollama(manifest, &["model", "license"]));
    home.put(&format!("ollama/manifests/{LIBRARY}/tiny/.DS_Store"), "");
    for ((_, listed, others), blob) in models.iter().zip(&blobs) {
        for name in others.iter().chain([listed]) {
            home.assert_finds(&format!("ollama:{name}"), &[blob]);
        }
    }
    let all = "ollama:hf.co/owner/tiny:Q4_0, ollama:tiny:1b-q8_0, ollama:tiny:latest, ollama:me/tiny:latest.";
    for name in ["tiny:7b", "hf.co/owner/tiny", "", "../library/tiny"] {
        assert_says(home.open(&format!("ollama:{name}")), &format!("Ollama has these: {all}"));
    }
    assert_eq!(home.listed().len(), models.len());
    assert_says(Home::new().open("ollama:tiny"), "Ollama has no models in");
}

#[test]
fn an_ollama_model_that_is_not_one_whole_gguf_file_is_refused_by_name() {
    let home = Home::new();
    let add = |name, layers: &[&str]| home.ollama(&format!("{LIBRARY}/{name}/latest"), layers);
    add("tuned", &["model", "adapter"]);
    add("mlx", &["tensor", "tensor"]);
    add("cloud", &[]);
    add("twice", &["model", "model"]);
    fs::write(add("short", &["model"]), "GG").unwrap();
    fs::remove_file(add("lost", &["model"])).unwrap();
    let outside =
        json!({"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../x"});
    home.put(
        &format!("ollama/manifests/{LIBRARY}/odd/latest"),
        json!({"layers": [outside]}).to_string(),
    );
    for (name, words) in [
        ("tuned", "ollama:tuned:latest: it has an adapter"),
        ("mlx", "not as GGUF"),
        ("cloud", "no weights on disk"),
        ("twice", "several layers"),
        ("short", "truncated"),
        ("lost", "ollama pull"),
        ("odd", "not SHA-256"),
    ] {
        assert_says(home.open(&format!("ollama:{name}")), words);
    }
    assert_eq!(home.listed(), [""; 0]);
}

#[test]
fn a_found_file_converts_as_its_path_does_and_shares_that_pack() {
    let home = Home::new();
    let blob = home.ollama(&format!("{LIBRARY}/tiny/latest"), &["model", "params", "template"]);
    fs::write(&blob, fs::read(asset("tiny-llama.gguf")).unwrap()).unwrap();
    let (source, cache) = (home.open("ollama:tiny").unwrap(), Cache::new(home.path("cache")));
    let pack = cache.convert(&source, Conversion::default()).unwrap();
    assert!(pack.manifest() == Converted::new(asset("tiny-llama.gguf"), None).pack.manifest());
    assert_eq!(cache.find(&open(&blob).unwrap(), None).unwrap().unwrap().path(), pack.path());
    assert_eq!(cache.entries().unwrap()[0].model, "ollama:tiny:latest");
    assert!(cache.notices(&source, None)[1].ends_with("not applied: template, parameters"));
}
