//! A plain forward pass over a pack gives the logits that `transformers` gave for its source.

use std::{fs, path::Path};

use ganglion_kernels::Format;
use ganglion_model::{Attention, Embedding, Ffn, LayerLayout, Part, Quant, Tensor, Vector};

use crate::{
    fixtures::{Converted, asset, copy_of},
    writers::Safetensors,
};

/// A row for each token.
type Rows = Vec<Vec<f32>>;

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn times(matrix: &Rows, x: &[f32]) -> Vec<f32> {
    matrix.iter().map(|row| dot(row, x)).collect()
}

fn add(sum: &mut [f32], x: &[f32], scale: f32) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += x * scale);
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let max = scores.iter().copied().fold(f32::MIN, f32::max);
    let sum: f32 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter().map(|score| (score - max).exp() / sum).collect()
}

impl Converted {
    fn vector(&self, vector: Vector) -> Vec<f32> {
        floats(&self.extent(self.pack.manifest().layout.fixed)[vector.range()])
    }

    fn product(&self, tensor: Tensor, xs: &Rows) -> Rows {
        let matrix = self.rows(self.pack.manifest().layout.fixed, tensor);
        xs.iter().map(|x| times(&matrix, x)).collect()
    }

    fn project(&self, layer: &LayerLayout, [weight, bias]: [Part; 2], xs: &Rows) -> Rows {
        let bias = layer.weights.get(&bias).map(|&bias| self.values(bias)).unwrap_or_default();
        let mut ys = self.product(layer.weights[&weight], xs);
        ys.iter_mut().for_each(|y| add(y, &bias, 1.0));
        ys
    }

    fn values(&self, Tensor { rows, offset, .. }: Tensor) -> Vec<f32> {
        self.vector(Vector { len: rows, offset })
    }

    fn norm(&self, weights: Tensor, xs: &[Vec<f32>]) -> Rows {
        let (weights, eps) = (self.values(weights), self.pack.manifest().architecture.norm_eps);
        let norm = |x: &Vec<f32>| {
            let rms = (dot(x, x) / x.len() as f32 + eps).sqrt();
            x.iter().zip(&weights).map(|(x, weight)| x / rms * weight).collect()
        };
        xs.iter().map(norm).collect()
    }

    fn attend(&self, spec: Attention, layer: &LayerLayout, xs: &Rows) -> Rows {
        let (rope, size) = (&self.pack.manifest().architecture.ropes[spec.rope], spec.head_dim);
        let [mut queries, mut keys, values] = [
            [Part::Query, Part::QueryBias],
            [Part::Key, Part::KeyBias],
            [Part::Value, Part::ValueBias],
        ]
        .map(|parts| self.project(layer, parts, xs));
        for (position, row) in queries.iter_mut().enumerate().chain(keys.iter_mut().enumerate()) {
            for head in row.chunks_mut(size) {
                for (i, frequency) in rope.frequencies.iter().enumerate() {
                    let (sin, cos) = (position as f32 * frequency).sin_cos();
                    let (a, b) = (head[i] * rope.magnitude, head[i + size / 2] * rope.magnitude);
                    (head[i], head[i + size / 2]) = (a * cos - b * sin, a * sin + b * cos);
                }
            }
        }
        let mut mixed = vec![vec![0.0; spec.heads * size]; xs.len()];
        for (position, (query, mixed)) in queries.iter().zip(&mut mixed).enumerate() {
            for (head, (query, mixed)) in query.chunks(size).zip(mixed.chunks_mut(size)).enumerate()
            {
                let start = head / (spec.heads / spec.kv_heads) * size;
                let scores: Vec<_> = keys[..=position]
                    .iter()
                    .map(|key| dot(query, &key[start..]) * spec.scale)
                    .collect();
                softmax(&scores)
                    .iter()
                    .zip(&values)
                    .for_each(|(&share, value)| add(mixed, &value[start..], share));
            }
        }
        self.project(layer, [Part::MixerOutput, Part::MixerOutputBias], &mixed)
    }

    fn feed_forward(&self, spec: Ffn, layer: &LayerLayout, xs: &Rows) -> Rows {
        let mut shares = vec![vec![1.0]; xs.len()];
        if let (Some(routing), Some(&router)) = (spec.routing, layer.weights.get(&Part::Router)) {
            assert!(routing.normalize);
            let choose = |scores: &Vec<f32>| {
                let is_chosen =
                    |score| scores.iter().filter(|&&other| other > score).count() < routing.active;
                softmax(
                    &scores
                        .iter()
                        .map(|&s| if is_chosen(s) { s } else { f32::MIN })
                        .collect::<Vec<_>>(),
                )
            };
            shares = self.product(router, xs).iter().map(choose).collect();
        }
        let mut ys = vec![vec![0.0; xs[0].len()]; xs.len()];
        for cluster in &layer.clusters {
            let [gate, up, down] =
                [cluster.gate, cluster.up, cluster.down].map(|t| self.rows(cluster.extent, t));
            let tokens =
                xs.iter().zip(&mut ys).zip(shares.iter().map(|shares| shares[cluster.expert]));
            for ((x, y), share) in tokens.filter(|&(_, share)| share > 0.0) {
                let pairs = times(&gate, x).into_iter().zip(times(&up, x));
                let neurons: Vec<_> =
                    pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
                add(y, &times(&down, &neurons), share);
            }
        }
        ys
    }

    fn logits(&self, tokens: &[usize]) -> Rows {
        let (model, layout) = (&self.pack.manifest().architecture, &self.pack.manifest().layout);
        let table = match layout.embedding {
            Embedding::Tied => self.rows(layout.fixed, layout.output),
            Embedding::Table(table) => self.rows(table.extent, table.tensor),
        };
        let scaled = |row: &[f32], scale: f32| row.iter().map(|value| value * scale).collect();
        let mut xs: Rows =
            tokens.iter().map(|&token| scaled(&table[token], model.embedding_scale)).collect();
        for (spec, layer) in model.layers.iter().zip(&layout.layers) {
            let attention = *spec.mixer.attention().unwrap();
            let ys =
                self.attend(attention, layer, &self.norm(layer.weights[&Part::MixerNorm], &xs));
            xs.iter_mut().zip(ys).for_each(|(x, y)| add(x, &y, model.residual_scale));
            let ys =
                self.feed_forward(spec.ffn, layer, &self.norm(layer.weights[&Part::FfnNorm], &xs));
            xs.iter_mut().zip(ys).for_each(|(x, y)| add(x, &y, model.residual_scale));
        }
        let logits =
            self.product(layout.output, &self.norm(layout.final_norm.unwrap().into(), &xs));
        logits.iter().map(|row| scaled(row, model.logit_scale)).collect()
    }
}

/// The root mean square error of the logits over the first `count` tokens, as a share of their own.
fn error(model: impl AsRef<Path>, quant: Option<Quant>, expected: &str, count: usize) -> f32 {
    let expected = Safetensors::read(asset(expected)).0;
    let (_, shape, tokens) = &expected["tokens"];
    let width = tokens.len() / shape[0].as_u64().unwrap() as usize;
    let tokens: Vec<_> =
        tokens.chunks(width).map(|id| usize::from(u16::from_le_bytes([id[0], id[1]]))).collect();
    let ours = Converted::new(model, quant).logits(&tokens[..count.min(tokens.len())]);

    // Some files keep only the last positions' logits.
    let theirs = floats(&expected["logits"].2);
    let skipped = tokens.len() - theirs.len() / ours[0].len();
    let mut errors = ours[skipped..].concat();
    add(&mut errors, &theirs, -1.0);
    (dot(&errors, &errors) / dot(&theirs[..errors.len()], &theirs)).sqrt()
}

const ROUNDING: f32 = 1e-4;

#[test]
fn checkpoints_and_their_gguf_twins_give_the_logits_of_transformers() {
    for name in ["tiny-llama", "tiny-granite"] {
        let expected = format!("{name}/expected.safetensors");
        assert!(error(asset(name), Some(Quant::F32), &expected, 40) < ROUNDING, "{name}");
        assert!(
            error(asset(&format!("{name}.gguf")), None, &expected, 40) < ROUNDING,
            "{name}.gguf"
        );
    }
}

#[test]
fn linear_and_yarn_scaling_give_the_logits_of_transformers() {
    for kind in ["linear", "yarn"] {
        let (folder, variant) = (copy_of("tiny-llama"), format!("tiny-llama/variants/{kind}"));
        fs::copy(asset(&variant).join("config.json"), folder.path().join("config.json")).unwrap();
        let expected = format!("{variant}/expected.safetensors");
        assert!(error(&folder, Some(Quant::F32), &expected, usize::MAX) < ROUNDING, "{kind}");
    }
}

#[test]
fn quantized_weights_keep_their_values_whatever_is_asked_for() {
    for quant in [None, Some(Quant::F32)] {
        let error = error(asset("tiny-mixed.gguf"), quant, "tiny-mixed.expected.safetensors", 12);
        assert!(error < ROUNDING, "{quant:?}");
    }
}

#[test]
fn low_bit_weights_keep_their_values_when_cut_into_clusters() {
    let error = error(asset("tiny-low-bit.gguf"), None, "tiny-low-bit.expected.safetensors", 62);
    assert!(error < ROUNDING, "{error}");
}

#[test]
fn quantizing_to_eight_bits_stays_near_the_logits() {
    let error =
        error(asset("tiny-llama"), Some(Quant::Q8_0), "tiny-llama/expected.safetensors", 12);
    assert!((ROUNDING..0.1).contains(&error), "{error}");
}

#[test]
fn by_default_a_gguf_keeps_its_formats_and_a_checkpoint_is_quantized() {
    let formats = |name| {
        let layer = &Converted::new(asset(name), None).pack.manifest().layout.layers[0].clone();
        (layer.weights[&Part::Query].format, layer.clusters[0].down.format)
    };
    assert_eq!(formats("tiny-llama"), (Format::Q5_0, Format::Q4K));
    assert!(!formats("tiny-llama.gguf").0.is_quantized());
}
