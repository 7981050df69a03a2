//! The GPU's queue beside the CPU's, on two synthetic models that it writes for itself. It needs no
//! network.
//!
//! `cargo run --release -p ganglion_benches --features gpu --example gpu [LAYERS] [PROMPT] [REPLY]`
//!
//! The first has SmolLM2-1.7B's shape, and fits in memory. The second has the layers of Qwen3-30B-A3B,
//! with room on the GPU for a quarter of its experts, while most of the others stream from flash. They
//! take 40 and 350 MB a layer in `TMPDIR`, which should be on the drive that is to be timed.

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{
    fs::File,
    ops::Range,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use bevy_ganglion::{Dense, EngineBuilder, SharedGpu, Usage, prelude::*, wgpu};
use futures_lite::future::block_on;
use ganglion_benches::{Dice, Outcome, argument, spread};
use ganglion_flash::{Flash, Options};
use ganglion_kernels::{Format, quantize};
use ganglion_model::{Architecture, Conversion, MatrixId, Part, TextFiles, Weights};
use serde_json::{Value, json};

const FRAME: Duration = Duration::from_nanos(1_000_000_000 / 60);
const HIDDEN: usize = 2048;
const VOCAB: usize = 49_152;
/// How many blocks of weights there are before they repeat. It is a prime, so that rows differ.
const PERIOD: usize = 65_521;

fn main() -> Outcome {
    let (layers, prompt, reply) = (argument(1, 24)?, argument(2, 2048)?, argument(3, 128)?);
    let (folder, noise) = (tempfile::tempdir()?, Noise::new());
    let pack = folder.path().join("synthetic.pack");
    let text = TextFiles::from([(
        "tokenizer.json".into(),
        include_bytes!("../../assets/tiny-llama/tokenizer.json").into(),
    )]);
    let routing = json!({ "experts": 128, "active": 8, "normalize": true });
    for (name, heads, neurons, routing) in
        [("dense", [32, 64], 8192, Value::Null), ("mixture", [4, 128], 768, routing)]
    {
        let ffn = json!({ "neurons": neurons, "activation": "silu", "routing": routing });
        ganglion_model::assemble(
            &architecture(layers, heads, &ffn)?,
            &text,
            &noise,
            &pack,
            Conversion::default(),
        )?;
        let builder =
            || Engine::builder(pack.as_path()).context(prompt + reply).preload().no_drafts();
        let info = builder().inspect()?;
        println!(
            "A synthetic {name} model of {layers} layers and {}: {prompt} tokens of prompt, {reply} of reply",
            info.weights
        );
        let settings = |dense| match routing.is_null() {
            true => builder().dense(dense),
            false => {
                let (quarter, pinned) = (info.feed_forward.0 / 4, info.memory.pinned.0);
                // The rest of that is for activations and the KV cache.
                let on_gpu = info.weights.0 - 3 * quarter + Bytes::mib(256).0;
                builder()
                    .dense(dense)
                    .dense_memory(Bytes(on_gpu))
                    .memory(Bytes(pinned + on_gpu + Bytes::mib(768).0))
            }
        };
        let flash = flash_limit(&pack)?;
        for dense in [Dense::Cpu, Dense::Gpu] {
            println!("  {dense:?}: {}", time(settings(dense), (prompt, reply), flash)?);
        }
        println!("  A frame's wait: {}", frame_waits(settings(Dense::Gpu), (prompt, reply))?);
    }
    Ok(())
}

/// How long each of a game's frames waits for its queue, while an engine that shares it writes a reply.
fn frame_waits(builder: EngineBuilder, lengths: (usize, usize)) -> Outcome<String> {
    let fastest = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = block_on(wgpu::Instance::default().request_adapter(&fastest))?;
    let (device, queue) = block_on(adapter.request_device(&Default::default()))?;
    let engine = builder.shared_gpu(SharedGpu::new(device.clone(), queue.clone())).build()?;
    let (mut dice, mut waits) = (Dice::new(0), Vec::new());
    generate(&engine, &mut dice, (lengths.0.min(128), 2))?;
    thread::scope(|scope| {
        let reply = scope.spawn(|| generate(&engine, &mut dice, lengths).is_ok());
        while !reply.is_finished() {
            let (start, submission_index) = (Instant::now(), Some(queue.submit([])));
            _ = device.poll(wgpu::PollType::Wait { submission_index, timeout: None });
            waits.push(start.elapsed());
            thread::sleep(FRAME.saturating_sub(start.elapsed()));
        }
    });
    Ok(format!(
        "{}, against a share of {:?}, with {:.0}% of the work",
        spread(&waits),
        FRAME / 4,
        100.0 * engine.accelerated_share()
    ))
}

fn generate(
    engine: &Engine,
    dice: &mut Dice,
    (prompt, reply): (usize, usize),
) -> bevy_ganglion::Result<Usage> {
    let tokens: Vec<_> = (0..prompt).map(|_| dice.below(VOCAB) as u32).collect();
    Ok(engine.generate(Request::tokens(tokens).max_tokens(reply).ignore_end(true))?.finish()?.usage)
}

fn time(
    builder: EngineBuilder,
    (prompt, reply): (usize, usize),
    flash_limit: f64,
) -> Outcome<String> {
    let (engine, mut dice) = (builder.build()?, Dice::new(0));
    // This compiles the shaders.
    generate(&engine, &mut dice, (prompt.min(128), 2))?;
    let before = engine.stats().flash_bytes.0;
    let usage = generate(&engine, &mut dice, (prompt, reply))?;
    let (prefill, decode) = (usage.prefill_tokens_per_second(), usage.decode_tokens_per_second());
    let read = (engine.stats().flash_bytes.0 - before - usage.decode_flash_bytes()) as f64
        * prefill
        / prompt as f64;
    let mut lines = vec![format!(
        "prefill {prefill:.1} tokens/s, with flash at {:.0}% of its {:.1} GB/s; decode {decode:.2} tokens/s",
        100.0 * read / flash_limit,
        flash_limit / 1e9,
    )];
    lines.extend(engine.gpu_rates().map(|rates| {
        format!("{:.0}% of the work, at {rates}", 100.0 * engine.accelerated_share())
    }));
    lines.extend(engine.notices().iter().cloned());
    Ok(lines.join("\n       "))
}

/// In bytes a second.
fn flash_limit(pack: &Path) -> Outcome<f64> {
    let file = File::open(pack)?;
    let mut flash = Flash::open(&file, 0, file.metadata()?.len(), Options::default())?;
    Ok(ganglion_flash::measure(&mut flash, 1 << 20, 16, Duration::from_millis(400))?)
}

fn architecture(
    layers: usize,
    [kv_heads, head_dim]: [usize; 2],
    ffn: &Value,
) -> serde_json::Result<Architecture> {
    let frequencies: Vec<_> =
        (0..head_dim / 2).map(|pair| 1e5_f32.powf(-2.0 * pair as f32 / head_dim as f32)).collect();
    let attention =
        json!({ "heads": 32, "kv_heads": kv_heads, "head_dim": head_dim, "scale": 0.1, "rope": 0 });
    serde_json::from_value(json!({
        "name": "synthetic",
        "vocab": VOCAB,
        "hidden": HIDDEN,
        "context": 1 << 17,
        "norm_eps": 1e-5,
        "embedding_scale": 50.0,
        "residual_scale": 0.2,
        "logit_scale": 1.0,
        "ropes": [{ "frequencies": frequencies, "magnitude": 1.0 }],
        "layers": vec![json!({ "mixer": { "attention": attention }, "ffn": ffn }); layers],
    }))
}

/// Random weights, as floats and in `Q4_0`.
struct Noise([Vec<u8>; 2]);

impl Noise {
    fn new() -> Self {
        let mut dice = Dice::new(1);
        let floats: Vec<_> =
            (0..32 * PERIOD).map(|_| (dice.below(2001) as f32 - 1000.0) / 30_000.0).collect();
        Self([Format::F32, Format::Q4_0].map(|format| {
            let mut bytes = vec![0; format.row_bytes(floats.len())];
            quantize(format, &floats, &mut bytes);
            bytes
        }))
    }
}

impl Weights for Noise {
    fn format(&self, MatrixId { part, .. }: MatrixId) -> Option<Format> {
        use Part::*;

        match part {
            MixerNorm | FfnNorm | FinalNorm | Router => Some(Format::F32),
            Embedding | Output | Query | Key | Value | MixerOutput | Gate | Up | Down => {
                Some(Format::Q4_0)
            }
            _ => None,
        }
    }

    fn read(&self, id: MatrixId, rows: Range<usize>, out: &mut [u8]) -> ganglion_model::Result<()> {
        let period = if id.part.is_vector() {
            &1_f32.to_le_bytes()[..]
        } else {
            &self.0[usize::from(id.part != Part::Router)]
        };
        let block = (period.len() / PERIOD).max(4);
        let matrix = (id.layer * 128 + id.expert) * Part::ALL.len() + id.part as usize;
        let start = (matrix * 7919 * block + rows.start * out.len() / rows.len()) % period.len();
        out.iter_mut()
            .zip(period[start..].iter().chain(period.iter().cycle()))
            .for_each(|(out, byte)| *out = *byte);
        Ok(())
    }
}
