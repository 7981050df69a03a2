use std::fs::{self, File};

use serde_json::{Value, json};

use crate::support::Sandbox;

/// Each entry's model, kind and quantization.
fn listed(sandbox: &Sandbox) -> Vec<String> {
    let describe = |entry: &Value| {
        ["model", "kind", "quant"].map(|key| entry[key].as_str().unwrap_or("-")).join(" ")
    };
    sandbox.json("cache")["entries"].as_array().unwrap().iter().map(describe).collect()
}

fn converted() -> Sandbox {
    let sandbox = Sandbox::new();
    for model in ["llama", "llama --quant f16", "granite.gguf"] {
        sandbox.run(&format!("pack {model} -o {}.pack --split 8MiB", &model[..5])).succeeded();
    }
    sandbox
}

#[test]
fn packs_are_listed_and_removed_by_the_name_that_runs_them() {
    let sandbox = converted();
    let all = ["granite pack kept", "llama pack f16", "llama pack q4_k_m"];
    assert_eq!(listed(&sandbox), all);
    let entry = &sandbox.json("cache list")["entries"][0];
    let path = sandbox.path(entry["path"].as_str().unwrap());
    assert_eq!(entry["bytes"], fs::metadata(&path).unwrap().len());
    let table = sandbox.run("cache").succeeded().stdout;
    assert!(table.contains(path.file_name().unwrap().to_str().unwrap()), "{table}");

    sandbox.run("cache remove llama absent").assert_refused(1, &["absent", "not in the cache"]);
    sandbox.run("cache remove").assert_refused(2, &["--all"]);
    assert_eq!(listed(&sandbox), all);
    sandbox.run("cache remove ./llama/ llama").succeeded();
    assert_eq!(listed(&sandbox), ["granite pack kept"]);
    assert!(sandbox.path("llama/model.safetensors").exists());
}

#[test]
fn removing_all_spares_other_files_and_a_conversion_under_way() {
    let sandbox = converted();
    fs::create_dir_all(sandbox.path("cache/profiles")).unwrap();
    let (others, busy) =
        (["mine.pack", "profiles/device-mine.ron"], "b-0000000b.f16.0000000b.pack");
    for name in ["profiles/device-0123abcd.ron", "a-0000000a.f16.0000000a.pack.partial"] {
        sandbox.write(&format!("cache/{name}"), "ours");
    }
    others.iter().for_each(|name| sandbox.write(&format!("cache/{name}"), "theirs"));
    let lock = File::create(sandbox.path(&format!("cache/{busy}.partial"))).unwrap();
    lock.lock().unwrap();
    let entries = listed(&sandbox);
    assert_eq!(entries[..2], ["a partial f16", "b converting f16"]);
    assert_eq!(entries[5..], ["device-0123abcd profile -"]);

    sandbox.run("cache remove b").assert_refused(1, &["being converted"]);
    sandbox.run("cache remove cache/mine.pack").assert_refused(1, &["not in the cache"]);
    sandbox.run("cache remove --all").succeeded();
    assert_eq!(listed(&sandbox), ["b converting f16"]);
    assert!(others.iter().all(|name| sandbox.path("cache").join(name).exists()));
}

#[test]
fn listing_makes_no_cache() {
    let sandbox = Sandbox::new();
    assert!(sandbox.run("cache").succeeded().stdout.starts_with("Nothing is kept"));
    sandbox.run("cache remove --all").succeeded();
    assert!(!sandbox.has_cache());
}

#[cfg(unix)]
#[test]
fn a_path_that_looks_like_a_tagged_id_is_a_path() {
    let sandbox = Sandbox::new();
    fs::rename(sandbox.path("granite.gguf"), sandbox.path("llama/tiny:q8_0")).unwrap();
    assert_eq!(sandbox.json("inspect llama/tiny:q8_0")["architecture"], "granitemoe");
}

#[test]
fn a_hub_id_takes_a_tag_and_one_without_says_which_it_got() {
    let sandbox = Sandbox::new();
    let repository = "hub/hub/models--owner--tiny-GGUF";
    for folder in ["refs", "snapshots/c0ffee"] {
        fs::create_dir_all(sandbox.path(&format!("{repository}/{folder}"))).unwrap();
    }
    sandbox.write(&format!("{repository}/refs/main"), "c0ffee");
    let file = sandbox.path(&format!("{repository}/snapshots/c0ffee/tiny-Q8_0.gguf"));
    fs::copy(sandbox.path("granite.gguf"), file).unwrap();

    let shown = sandbox.json("inspect owner/tiny-GGUF");
    assert!(
        shown["model"].as_str().unwrap().ends_with("tiny-Q8_0.gguf") && shown["in_place"] == true
    );
    sandbox.run("run owner/tiny-GGUF -p Hi -n 1").succeeded();
    assert!(!sandbox.has_cache());
    let first = sandbox.run("run owner/tiny-GGUF --quant q8_0 -p Hi -n 1").succeeded();
    assert!(first.stderr.contains("owner/tiny-GGUF:TINY-Q8_0"), "{first:?}");
    sandbox.run("run owner/tiny-GGUF:q8_0 --quant q8_0 -p Hi -n 1").succeeded();
    assert_eq!(listed(&sandbox)[0], "owner/tiny-GGUF:TINY-Q8_0 pack q8_0");
}

const MANIFEST: &str = "ollama/manifests/registry.ollama.ai/library/tiny/latest";
const IN_LM_STUDIO: &str = "home/.lmstudio/models/owner/tiny-GGUF/tiny-Q4_0.gguf";

/// A sandbox in which each tool has a model, and the paths of the tools' files.
fn with_tools() -> (Sandbox, Vec<String>) {
    let (sandbox, digits) = (Sandbox::new(), "ab".repeat(32));
    let layer = |kind| {
        let (kind, digest) =
            (format!("application/vnd.ollama.image.{kind}"), format!("sha256:{digits}"));
        json!({"mediaType": kind, "digest": digest})
    };
    let manifest = json!({"layers": [layer("model"), layer("system")]}).to_string();
    let weights = fs::read(sandbox.path("granite.gguf")).unwrap();
    let files = [
        (MANIFEST, manifest.as_bytes()),
        (&format!("ollama/blobs/sha256-{digits}"), &weights),
        (IN_LM_STUDIO, &weights),
        ("home/.lmstudio/settings.json", b"{}"),
        ("hub/hub/models--owner--tiny/refs/main", b"c0ffee"),
        ("hub/hub/models--owner--tiny/snapshots/c0ffee/tiny-Q8_0.gguf", &weights),
    ];
    for (name, bytes) in files {
        fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
        sandbox.write(name, bytes);
    }
    (sandbox, files.map(|(name, _)| name.to_owned()).into())
}

#[test]
fn other_tools_models_are_listed_apart_under_names_that_run() {
    let (sandbox, _) = with_tools();
    let listing = sandbox.json("cache");
    assert_eq!((&listing["entries"], &listing["bytes"]), (&json!([]), &json!(0)));
    let reply = |model: &str| sandbox.json(&format!("run {model} -p Hi -n 4 --temp 0"));
    let expected = &reply("granite.gguf")["tokens"];
    let table = sandbox.run("cache").succeeded().stdout;
    let names = [
        ("owner/tiny:Q8_0", "huggingface_hub"),
        ("owner/tiny-GGUF:Q4_0", "LM Studio"),
        ("ollama:tiny:latest", "Ollama"),
    ];
    assert_eq!(listing["found"].as_array().unwrap().len(), names.len());
    for (found, (model, tool)) in listing["found"].as_array().unwrap().iter().zip(names) {
        assert_eq!([&found["model"], &found["tool"]], [model, tool]);
        assert!(table.lines().any(|row| row.starts_with(model) && row.contains(tool)), "{table}");
        assert_eq!(&reply(model)["tokens"], expected);
    }
}

#[test]
fn a_command_says_whose_file_it_uses_and_what_it_leaves_out() {
    let (sandbox, _) = with_tools();
    let notes = sandbox.run("tokenize ollama:tiny -p Hi").succeeded().stderr;
    assert!(
        notes.contains("Ollama's file") && notes.contains("not applied: system prompt"),
        "{notes}"
    );
    let notes = sandbox.run("pack owner/tiny-GGUF -o a.pack").succeeded().stderr;
    assert!(notes.contains("owner/tiny-GGUF:TINY-Q4_0 is LM Studio's"), "{notes}");
    assert!(!notes.contains("Downloading"), "{notes}");
    sandbox.run("inspect ollama:tiny:7b").assert_refused(1, &["these: ollama:tiny:latest"]);
}

#[test]
fn no_removal_and_no_output_touches_another_tool_s_file() {
    let (sandbox, files) = with_tools();
    let contents =
        || files.iter().map(|it| fs::read(sandbox.path(it)).unwrap()).collect::<Vec<_>>();
    let before = contents();
    sandbox.run("pack ollama:tiny --quant q8_0 -o a.pack --split 8MiB").succeeded();
    assert_eq!(listed(&sandbox), ["ollama:tiny:latest pack q8_0"]);
    sandbox.run("cache remove ollama:tiny").succeeded();
    assert_eq!(fs::read_dir(sandbox.path("cache")).unwrap().count(), 0);

    sandbox.run("cache remove ollama:tiny").assert_refused(1, &["Ollama's"]);
    for model in ["owner/tiny-GGUF", IN_LM_STUDIO] {
        sandbox.run(&format!("cache remove {model}")).assert_refused(1, &["LM Studio's"]);
    }
    sandbox.run("cache remove --all").succeeded();
    sandbox.run("cache prune").succeeded();
    for file in &files {
        for command in ["run llama -p Hi --trace", "pack llama -o"] {
            sandbox.run(&format!("{command} {file}")).assert_refused(1, &["would replace"]);
        }
    }
    assert!(contents() == before);
}

#[test]
fn pruning_removes_the_packs_of_a_deleted_source_and_names_one_that_it_cannot_judge() {
    let sandbox = converted();
    let unknown = "old-0000000a.f16.0000000b.pack";
    sandbox.write(&format!("cache/{unknown}"), "a pack");
    fs::remove_dir_all(sandbox.path("llama")).unwrap();
    let notes = sandbox.run("cache prune --dry-run").succeeded().stderr;
    assert_eq!((notes.matches("llama has gone").count(), listed(&sandbox).len()), (2, 4));
    let notes = sandbox.run("cache prune").succeeded().stderr;
    assert_eq!(listed(&sandbox), ["granite pack kept", "old pack f16"]);
    assert!(notes.contains(&format!("not known. `ganglion cache remove {unknown}`")), "{notes}");
    sandbox.run(&format!("cache remove {unknown}")).succeeded();
}
