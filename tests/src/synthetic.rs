//! A seeded GGUF file whose experts are large enough to be cut into several clusters of each kind.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ganglion_kernels::{Format, quantize};

/// A Llama mixture of two layers, without a tokenizer. Each token takes two of three experts.
pub struct SyntheticGguf {
    /// The format of the experts: `F32` or `Q8_0`.
    pub experts: Format,
    /// The number of neurons in each.
    pub neurons: usize,
    /// Its `general.alignment`.
    pub alignment: usize,
    /// How many files it is split into.
    pub parts: usize,
}

struct Tensor {
    name: String,
    /// The length of a row comes first.
    dims: Vec<usize>,
    format: Format,
}

/// No size is a multiple of a slice's rows, and only the first is whole panels.
const HIDDEN: usize = 224;
const VOCAB: usize = 517;
const HEAD: usize = 56;

impl SyntheticGguf {
    /// Writes `model-00001-of-N.gguf` and the rest in `folder`, and returns their paths.
    pub fn write(&self, folder: &Path) -> Vec<PathBuf> {
        let tensors = self.tensors();
        let parts = tensors.chunks(tensors.len().div_ceil(self.parts));
        let write = |(number, tensors)| {
            let path = folder.join(format!("model-{number:05}-of-{:05}.gguf", self.parts));
            fs::write(&path, self.encode(tensors)).unwrap();
            path
        };
        (1..).zip(parts).map(write).collect()
    }

    fn tensors(&self) -> Vec<Tensor> {
        let (experts, neurons) = (self.experts, self.neurons);
        let in_layer = [
            ("attn_norm", vec![HIDDEN], Format::F16),
            ("attn_q", vec![HIDDEN, 4 * HEAD], Format::Q8_0),
            ("attn_k", vec![HIDDEN, HEAD], Format::F16),
            ("attn_v", vec![HIDDEN, HEAD], Format::F16),
            ("attn_output", vec![4 * HEAD, HIDDEN], Format::F32),
            ("ffn_norm", vec![HIDDEN], Format::F32),
            ("ffn_gate_inp", vec![HIDDEN, 3], Format::F16),
            ("ffn_gate_exps", vec![HIDDEN, neurons, 3], experts),
            ("ffn_up_exps", vec![HIDDEN, neurons, 3], experts),
            ("ffn_down_exps", vec![neurons, HIDDEN, 3], experts),
        ];
        let layer = |layer| {
            in_layer
                .clone()
                .map(|(name, dims, format)| (format!("blk.{layer}.{name}"), dims, format))
        };
        let outside = [
            ("output".into(), vec![HIDDEN, VOCAB], Format::F16),
            ("output_norm".into(), vec![HIDDEN], Format::F32),
            ("token_embd".into(), vec![HIDDEN, VOCAB], Format::Q8_0),
        ];
        let tensor = |(name, dims, format)| Tensor { name: format!("{name}.weight"), dims, format };
        (0..2).flat_map(layer).chain(outside).map(tensor).collect()
    }

    fn encode(&self, tensors: &[Tensor]) -> Vec<u8> {
        let numbers = [
            ("general.alignment", self.alignment),
            ("split.count", self.parts),
            ("llama.embedding_length", HIDDEN),
            ("llama.feed_forward_length", self.neurons),
            ("llama.block_count", 2),
            ("llama.context_length", 256),
            ("llama.attention.head_count", 4),
            ("llama.attention.head_count_kv", 1),
            ("llama.expert_count", 3),
            ("llama.expert_used_count", 2),
        ];
        let long = |number: usize| (number as u64).to_le_bytes().to_vec();
        let short = |number: usize| (number as u32).to_le_bytes().to_vec();
        let string = |text: &str| [long(text.len()), text.into()].concat();
        let mut header =
            [b"GGUF".into(), short(3), long(tensors.len()), long(1 + numbers.len())].concat();
        header.extend([string("general.architecture"), short(8), string("llama")].concat());
        header.extend(
            numbers.iter().flat_map(|&(key, value)| [string(key), short(4), short(value)].concat()),
        );

        let mut data = Vec::new();
        for tensor @ Tensor { name, dims, format } in tensors {
            data.resize(data.len().next_multiple_of(self.alignment), 0);
            let kind = [(Format::F32, 0), (Format::F16, 1), (Format::Q8_0, 8)]
                .into_iter()
                .find(|it| it.0 == *format);
            header.extend([string(name), short(dims.len())].concat());
            header.extend(dims.iter().copied().flat_map(long));
            header.extend([short(kind.unwrap().1), long(data.len())].concat());
            data.extend(weights(tensor));
        }
        header.resize(header.len().next_multiple_of(self.alignment), 0);
        [header, data].concat()
    }
}

/// Noise that depends on the tensor's name. Its period is a prime, so no two rows are alike.
fn weights(Tensor { name, dims, format }: &Tensor) -> Vec<u8> {
    const PERIOD: usize = 9973;
    let scale = if dims.len() == 1 { 2.0 } else { 3.0 / (dims[0] as f32).sqrt() };
    let mut state = ganglion_model::checksum(name.as_bytes());
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        scale * (state as f32 / u32::MAX as f32 - 0.5)
    };
    let values: Vec<f32> = (0..PERIOD * format.block_len()).map(|_| next()).collect();
    let mut period = vec![0; format.row_bytes(values.len())];
    quantize(*format, &values, &mut period);
    let len = format.row_bytes(dims.iter().product());
    period.repeat(len.div_ceil(period.len()))[..len].to_vec()
}
