//! Real templates and vocabularies, which are not ours to keep in the repository. They are read
//! from `data/templates` and `data/vocab` in the folder that `GANGLION_SHARED` names.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ganglion_text::{Chat, TextModel};
use serde_json::{Map, Value};

use crate::fixtures::*;

fn data(folder: &str) -> Vec<PathBuf> {
    let shared =
        std::env::var_os("GANGLION_SHARED").expect("GANGLION_SHARED names the shared folder");
    list(&Path::new(&shared).join("data").join(folder))
}

fn list(folder: &Path) -> Vec<PathBuf> {
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty(), "{} is empty", folder.display());
    paths
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/templates"]
fn real_templates_render_byte_for_byte() {
    for folder in data("templates") {
        let mut files = files([("tokenizer.json", spec(&TOKENIZERS, "gpt2"))]);
        for name in ["tokenizer_config.json", "chat_template.jinja"] {
            files.extend(fs::read(folder.join(name)).map(|bytes| (name.into(), bytes)));
        }
        let model = TextModel::from_files(&files).unwrap();
        let seconds = parse(&read(folder.join("meta.json")))["clock_unix_secs"].as_u64();
        for case in list(&folder.join("cases")) {
            let mut chat: Chat = typed(&parse(&read(&case))["input"]);
            chat.clock =
                seconds.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
            let expected =
                folder.join("expected").join(case.file_name().unwrap()).with_extension("txt");
            let text = model.encode_chat(&chat).map(|encoded| encoded.text);
            assert_eq!(text, Ok(read(expected)), "{}", case.display());
        }
    }
}

#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/vocab"]
fn real_vocabularies_tokenize_id_for_id() {
    for inputs in
        data("vocab").iter().filter(|path| path.extension().is_some_and(|end| end == "inp"))
    {
        let mut keys = Metadata(&fs::read(inputs.with_extension("")).unwrap()).read();
        keys["tokenizer.ggml.add_bos_token"] = false.into();
        let model = TextModel::from_files(&files([("gguf_tokenizer.json", keys)])).unwrap();
        let (texts, rows) = (read(inputs), read(inputs.with_extension("out")));
        let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), rows.lines().count());
        for (text, row) in texts.into_iter().zip(rows.lines()) {
            let ids: Vec<u32> = row.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(model.encode_raw(text).unwrap(), ids, "{}: {text:?}", inputs.display());
            assert_eq!(model.decode(&ids), text);
        }
    }
}

/// Just enough of a GGUF reader for trusted files without weights.
struct Metadata<'a>(&'a [u8]);

impl Metadata<'_> {
    const STRING: u32 = 8;

    fn read(mut self) -> Value {
        let _magic_version_and_tensor_count = self.take::<16>();
        let entries = (0..self.length()).map(|_| {
            let (key, kind) = (typed(&self.value(Self::STRING)), u32::from_le_bytes(self.take()));
            (key, self.value(kind))
        });
        entries.collect::<Map<_, _>>().into()
    }

    fn value(&mut self, kind: u32) -> Value {
        match kind {
            4 | 5 => i32::from_le_bytes(self.take()).into(),
            6 => f32::from_le_bytes(self.take()).into(),
            7 => (self.take() == [1]).into(),
            Self::STRING => {
                let length = self.length();
                str::from_utf8(self.0.split_off(..length).unwrap()).unwrap().into()
            }
            9 => {
                let kind = u32::from_le_bytes(self.take());
                (0..self.length()).map(|_| self.value(kind)).collect()
            }
            other => panic!("GGUF value type {other}"),
        }
    }

    fn length(&mut self) -> usize {
        u64::from_le_bytes(self.take()) as usize
    }

    fn take<const N: usize>(&mut self) -> [u8; N] {
        self.0.split_off(..N).unwrap().try_into().unwrap()
    }
}
