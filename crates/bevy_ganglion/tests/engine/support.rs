use std::{fs, path::PathBuf};

use bevy_ganglion::{Completion, EngineBuilder, prelude::*};
use safetensors::SafeTensors;
use tempfile::TempDir;

pub fn asset(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../assets", name].iter().collect()
}

/// A cache folder of a test's own.
pub struct Cache(pub TempDir);

impl Cache {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn builder(&self, model: &str) -> EngineBuilder {
        Engine::builder(asset(model)).cache_folder(self.0.path()).memory(Bytes::mib(64))
    }

    /// The tiny Llama with another chat template, or none.
    pub fn with_template(&self, template: Option<&str>) -> EngineBuilder {
        let folder = self.path("model");
        fs::create_dir(&folder).unwrap();
        for name in ["config.json", "model.safetensors", "tokenizer.json"] {
            fs::copy(asset("tiny-llama").join(name), folder.join(name)).unwrap();
        }
        template.inspect(|text| fs::write(folder.join("chat_template.jinja"), text).unwrap());
        self.builder(folder.to_str().unwrap()).context(256)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn is_empty(&self) -> bool {
        fs::read_dir(&self.0).unwrap().next().is_none()
    }
}

/// A speed limit under which a reply gets its first token, and no more while a test lasts.
pub const CRAWL: f32 = 0.001;

/// A conversation whose replies are 12 tokens, and depend on `seed`.
pub fn character(seed: u64) -> Conversation {
    Conversation::new([Turn::system("You keep the inn, and you know all who pass.")])
        .with_sampling(Sampling::default().with_seed(seed))
        .with_max_tokens(12)
        .with_ignore_end(true)
}

/// Adds the user's turn, and then the reply to it.
pub fn say(engine: &Engine, conversation: &mut Conversation, text: &str) -> Completion {
    conversation.push(Turn::user(text));
    let completion = engine.reply(conversation).unwrap().finish().unwrap();
    conversation.push(Turn::assistant(&completion.text));
    completion
}

/// What `transformers` computes with a model.
pub struct Expected {
    pub tokens: Vec<u32>,
    pub logits: Vec<f32>,
    pub greedy: Vec<u32>,
}

impl Expected {
    pub fn of(model: &str) -> Self {
        let bytes = fs::read(asset(model).join("expected.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let words = |name| -> Vec<u32> {
            let data = file.tensor(name).unwrap().data();
            data.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
        };
        let logits = words("logits").into_iter().map(f32::from_bits).collect();
        Self { tokens: words("tokens"), logits, greedy: words("greedy") }
    }

    /// The request whose reply should be [`greedy`](Self::greedy).
    pub fn request(&self) -> Request {
        let request = Request::tokens(&self.tokens[..16]).sampling(Sampling::greedy());
        request.max_tokens(self.greedy.len()).ignore_end(true)
    }

    pub fn assert_reply_of(&self, engine: &Engine) {
        assert_eq!(engine.generate(self.request()).unwrap().finish().unwrap().tokens, self.greedy);
    }
}

/// Where the second section starts, as the format's page has it.
pub fn cache_offset(bytes: &[u8]) -> usize {
    24 + u64::from_le_bytes(bytes[16..24].try_into().unwrap()) as usize
}
