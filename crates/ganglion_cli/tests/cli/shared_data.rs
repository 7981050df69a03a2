//! Real templates and vocabularies, from the folder that `GANGLION_SHARED` names. The tests of
//! `ganglion_text` try every case; here they are read from their own files, by the command.

use std::{env, fs, path::PathBuf};

use serde_json::{Value, json};

use crate::support::Sandbox;

fn shared(path: &str) -> PathBuf {
    PathBuf::from(env::var_os("GANGLION_SHARED").expect("GANGLION_SHARED is set")).join(path)
}

#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/vocab"]
fn a_gguf_file_without_weights_tokenizes_id_for_id() {
    let sandbox = Sandbox::new();
    for (name, bos) in [("gpt-2", None), ("refact", None), ("llama-spm", Some(1))] {
        let file = |end| shared(&format!("data/vocab/{name}.gguf{end}"));
        let [texts, rows] = [".inp", ".out"].map(|end| fs::read_to_string(file(end)).unwrap());
        sandbox.write("vocab.gguf", fs::read(file("")).unwrap());
        sandbox.write("text", texts.split_terminator("\n__ggml_vocab_test__\n").last().unwrap());
        let ids = rows.lines().last().unwrap().split_whitespace().map(|id| id.parse().unwrap());
        let expected: Vec<u32> = bos.into_iter().chain(ids).collect();
        let found = sandbox.json("tokenize vocab.gguf --prompt-file text");
        assert_eq!(found["tokens"], json!(expected), "{name}");
    }
}

#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/templates"]
fn a_real_template_renders_each_of_its_chats_byte_for_byte() {
    let (sandbox, folder) = (Sandbox::new(), shared("data/templates/qwen3-0.6b"));
    let config = fs::read(folder.join("tokenizer_config.json")).unwrap();
    sandbox.write("llama/tokenizer_config.json", config);
    let cases: Vec<_> = fs::read_dir(folder.join("cases")).unwrap().flatten().collect();
    assert!(!cases.is_empty());
    for case in cases {
        let json: Value = serde_json::from_slice(&fs::read(case.path()).unwrap()).unwrap();
        sandbox.write("chat.json", json["input"].to_string());
        let expected = folder.join("expected").join(case.file_name()).with_extension("txt");
        let found = sandbox.json("tokenize llama --messages chat.json");
        assert_eq!(found["text"], fs::read_to_string(expected).unwrap(), "{case:?}");
    }
}
