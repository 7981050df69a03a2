use std::fs::{self, File};

use serde_json::Value;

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

    assert_eq!(sandbox.json("inspect owner/tiny-GGUF")["model"], "owner/tiny-GGUF:TINY-Q8_0");
    let first = sandbox.run("run owner/tiny-GGUF -p Hi -n 1").succeeded();
    assert!(first.stderr.contains("owner/tiny-GGUF:TINY-Q8_0"), "{first:?}");
    sandbox.run("run owner/tiny-GGUF:q8_0 -p Hi -n 1").succeeded();
    assert_eq!(listed(&sandbox)[0], "owner/tiny-GGUF:TINY-Q8_0 pack kept");
}
