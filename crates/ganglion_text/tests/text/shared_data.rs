//! Real templates and vocabularies, which are not ours to keep in the repository. They are read
//! from `data/templates` and `data/vocab` in the folder that `GANGLION_SHARED` names.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ganglion_text::{Chat, Message, Steering, TextModel, ToolCall};
use serde_json::{Map, Value, json};

use crate::families::{self, parser, question};
use crate::fixtures::*;
use crate::requests::generated::assert_any_history_is_rendered;
use crate::requests::round_of_calls;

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

fn with_template_of(folder: &Path) -> TextModel {
    let mut files = files([("tokenizer.json", spec(&TOKENIZERS, "gpt2"))]);
    for name in ["tokenizer_config.json", "chat_template.jinja"] {
        files.extend(fs::read(folder.join(name)).map(|bytes| (name.into(), bytes)));
    }
    TextModel::from_files(&files).unwrap()
}

#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/templates"]
fn calls_go_through_real_templates_and_come_back() {
    let arguments = json!({"city": "\"Å\" 1", "days": 3, "hours": [1.5], "metric": true});
    let turn =
        Message::assistant("").with_tool_calls(&[ToolCall::new("a", "weather", arguments.clone())]);
    for folder in data("templates") {
        let (model, name, mut chat) = (with_template_of(&folder), folder.display(), question());
        let render = |chat: &Chat| {
            let encoded = model.encode_request(chat, &Steering::default());
            encoded.unwrap_or_else(|error| panic!("{name}: {error}")).text
        };
        chat.clock = Some(SystemTime::UNIX_EPOCH);
        let (prompt, parser) = (render(&chat), parser(&model, &chat, &Steering::default()));
        chat.messages.push(turn.clone());
        chat.add_generation_prompt = false;
        let whole = render(&chat);
        // The prompt may end with a thought that the turn lacks.
        let same = whole.chars().zip(prompt.chars()).take_while(|(a, b)| a == b);
        let shared: usize = same.map(|(it, _)| it.len_utf8()).sum();
        let reply = &whole[if shared == prompt.len() {
            shared
        } else {
            whole[..shared].rfind(['\n', '>']).unwrap() + 1
        }..];
        let ends = [
            "<|im_end|>",
            "</s>",
            "<|end_of_text|>",
            "<|end|>",
            "<|eot_id|>",
            "<|call|>",
            "<turn|>",
            "<end_of_turn>",
            "<｜end▁of▁sentence｜>",
            "<SPECIAL_12>",
            "<|tool_response>",
        ];
        let end = ends.iter().filter_map(|end| reply.find(end)).min().unwrap_or(reply.len());
        let parsed = families::read(&model, &parser, &reply[..end]);
        assert_eq!(parsed, json!(["", "", [["weather", arguments]]]), "{name}");

        (chat.messages, chat.add_generation_prompt) = (round_of_calls(), true);
        chat.messages.insert(0, Message::new("developer", "Be brief."));
        let text = render(&chat);
        assert!(["Oslo", "noon", "-3"].iter().all(|it| text.contains(it)), "{name}: {text}");
    }
}

#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/templates"]
fn any_history_reaches_a_real_template_whole() {
    for folder in data("templates") {
        assert_any_history_is_rendered(&folder.to_string_lossy(), &with_template_of(&folder), 256);
    }
}

#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/templates"]
fn real_templates_render_byte_for_byte() {
    for folder in data("templates") {
        let model = with_template_of(&folder);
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
