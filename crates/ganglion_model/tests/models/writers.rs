//! Safetensors and GGUF files taken apart and put together again, from the formats' own rules.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Map, Value, json};

/// Each tensor's type, shape and bytes.
#[derive(Clone, Default)]
pub struct Safetensors(pub BTreeMap<String, (Value, Value, Vec<u8>)>);

impl Safetensors {
    pub fn read(path: impl AsRef<Path>) -> Self {
        let bytes = fs::read(path).unwrap();
        let (len, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
        header.remove("__metadata__");
        let tensor = |(name, info): (String, Value)| {
            let [start, end] = [0, 1].map(|i| info["data_offsets"][i].as_u64().unwrap() as usize);
            (name, (info["dtype"].clone(), info["shape"].clone(), data[start..end].to_vec()))
        };
        Self(header.into_iter().map(tensor).collect())
    }

    pub fn write(&self, path: impl AsRef<Path>) {
        let (mut header, mut data) = (Map::new(), Vec::new());
        for (name, (dtype, shape, bytes)) in &self.0 {
            let offsets = [data.len(), data.len() + bytes.len()];
            header.insert(
                name.clone(),
                json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}),
            );
            data.extend_from_slice(bytes);
        }
        let header = serde_json::to_vec(&header).unwrap();
        fs::write(path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat())
            .unwrap();
    }

    /// Changes the `model.safetensors` in `folder`.
    pub fn edit(folder: impl AsRef<Path>, change: impl FnOnce(&mut Self)) {
        let path = folder.as_ref().join("model.safetensors");
        let mut file = Self::read(&path);
        change(&mut file);
        file.write(path);
    }

    pub fn rename(&mut self, rename: impl Fn(&str) -> String) {
        self.0 = self.0.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
    }

    pub fn duplicate(&mut self, from: &str, to: &str) {
        self.0.insert(to.to_owned(), self.0[from].clone());
    }

    /// Replaces the `model.safetensors` in `folder` with two shards and an index.
    pub fn shard(folder: &Path) {
        let (mut shards, mut map) = ([Self::default(), Self::default()], Map::new());
        let name = |shard: usize| format!("model-{:05}-of-00002.safetensors", shard + 1);
        for (index, tensor) in
            Self::read(folder.join("model.safetensors")).0.into_iter().enumerate()
        {
            map.insert(tensor.0.clone(), name(index % 2).into());
            shards[index % 2].0.extend([tensor]);
        }
        shards.iter().enumerate().for_each(|(index, shard)| shard.write(folder.join(name(index))));
        let index = json!({"weight_map": map}).to_string();
        fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
        fs::remove_file(folder.join("model.safetensors")).unwrap();
    }
}

#[derive(Clone, Default)]
pub struct Gguf {
    /// Each key's type and value, as the file has them.
    pub keys: BTreeMap<String, Vec<u8>>,
    pub tensors: Vec<GgufTensor>,
}

#[derive(Clone)]
pub struct GgufTensor {
    pub name: String,
    /// The length of a row comes first.
    pub dims: Vec<u64>,
    pub kind: u32,
    pub bytes: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    pub fn set(&mut self, key: &str, value: Value) -> &mut Self {
        let (kind, bytes): (u32, Vec<u8>) = match (value.as_str(), value.as_u64(), value.as_f64()) {
            (Some(text), ..) => (8, string(text)),
            (_, Some(whole), _) => (4, (whole as u32).to_le_bytes().into()),
            (.., Some(number)) => (6, (number as f32).to_le_bytes().into()),
            _ => (7, vec![u8::from(value == true)]),
        };
        self.keys.insert(key.to_owned(), [&kind.to_le_bytes()[..], &bytes].concat());
        self
    }

    /// Adds F32 weights, each of which is its own index.
    pub fn add_counting(&mut self, name: &str, dims: &[u64]) {
        let bytes =
            (0..dims.iter().product()).flat_map(|i: u64| (i as f32).to_le_bytes()).collect();
        self.tensors.push(GgufTensor {
            name: name.to_owned(),
            dims: dims.to_vec(),
            kind: 0,
            bytes,
        });
    }

    /// A Llama of one layer, with two heads.
    pub fn llama(hidden: u64, head_dim: u64, neurons: u64) -> Self {
        let mut file = Self::default();
        file.set("general.architecture", json!("llama"))
            .set("llama.embedding_length", json!(hidden))
            .set("llama.feed_forward_length", json!(neurons))
            .set("llama.block_count", json!(1))
            .set("llama.context_length", json!(1024))
            .set("llama.attention.head_count", json!(2))
            .set("llama.attention.key_length", json!(head_dim));
        for norm in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            file.add_counting(&format!("{norm}.weight"), &[hidden]);
        }
        for projection in ["q", "k", "v"] {
            file.add_counting(&format!("blk.0.attn_{projection}.weight"), &[hidden, 2 * head_dim]);
        }
        file.add_counting("blk.0.attn_output.weight", &[2 * head_dim, hidden]);
        file.add_counting("blk.0.ffn_gate.weight", &[hidden, neurons]);
        file.add_counting("blk.0.ffn_up.weight", &[hidden, neurons]);
        file.add_counting("blk.0.ffn_down.weight", &[neurons, hidden]);
        file.add_counting("token_embd.weight", &[hidden, 21]);
        file
    }

    pub fn encode(&self, alignment: usize) -> Vec<u8> {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend(
            [self.tensors.len(), self.keys.len()].map(|n| (n as u64).to_le_bytes()).concat(),
        );
        for (key, value) in &self.keys {
            header.extend([&string(key)[..], value].concat());
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            header.extend(string(&tensor.name));
            header.extend((tensor.dims.len() as u32).to_le_bytes());
            header.extend(tensor.dims.iter().flat_map(|dim| dim.to_le_bytes()));
            header.extend(tensor.kind.to_le_bytes());
            data.resize(data.len().next_multiple_of(alignment), 0);
            header.extend((data.len() as u64).to_le_bytes());
            data.extend_from_slice(&tensor.bytes);
        }
        header.resize(header.len().next_multiple_of(alignment), 0);
        [header, data].concat()
    }
}
