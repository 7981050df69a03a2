//! Made-up blocks, a plain statement of what they compute, and the libraries to run them on.

use std::{
    env,
    io::{self, Write},
    process::Command,
    thread,
};

use ganglion_kernels::{Format, PANEL_ROWS, dequantize, interleave, quantize, to_bundle_row};
use ganglion_model::{Activation, Bundle, Cluster, ClusterLayout, Tensor};
use ganglion_npu::{Block, DenseBackend, Error, Job, Options, Provider, open};
use serde_json::json;

pub const ACTIVATIONS: [Activation; 6] = [
    Activation::Silu,
    Activation::Gelu,
    Activation::Relu,
    Activation::DoubleRelu,
    Activation::FatRelu { threshold: 0.375 },
    Activation::ShiftedRelu { shift: 0.25 },
];

/// Whether the environment names a library. If not the test is skipped, or under CI fails.
pub fn has(variable: &str) -> bool {
    let found = env::var_os(variable).is_some();
    if !found {
        assert!(env::var_os("CI").is_none(), "CI must set {variable}");
        // Past the harness, which hides what a passing test prints.
        _ = writeln!(io::stderr(), "skipped, for want of {variable}");
    }
    found
}

/// Runs the calling test again in a process of its own, as `prepare` sets it up, and there calls
/// `test`. Returns what that process wrote to its standard error, or nothing if this is it.
///
/// A test may have several such `case`s.
pub fn alone(case: &str, prepare: impl FnOnce(&mut Command), test: impl FnOnce()) -> String {
    if let Some(chosen) = env::var_os("GANGLION_TEST_CASE") {
        if chosen == case {
            test();
        }
        return String::new();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    prepare(command.env("GANGLION_TEST_CASE", case));
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && out.contains(" 1 passed"), "{case}: {out}{errors}");
    errors
}

/// The CPU provider, running the graphs that are written for `provider`.
pub fn on_cpu(provider: Provider) -> Option<Box<dyn DenseBackend>> {
    let mut options = Options::new(Provider::Cpu);
    options.graphs_of = Some(provider);
    has("ORT_DYLIB_PATH").then(|| open(&options).unwrap())
}

/// Numbers from -1 to 1.
pub fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| next()).collect()
}

/// Clusters as a pack has them, and the values of their weights.
pub struct Sample {
    pub hidden: usize,
    pub clusters: Vec<(Cluster, Vec<u8>)>,
    /// Each neuron's gate row, up row and down column.
    neurons: Vec<[Vec<f32>; 3]>,
}

/// `values` in `format`. If that has no quantizer, random blocks whose weights are about as large.
fn encode_like(format: Format, values: &[f32]) -> Vec<u8> {
    let mut encoded = vec![0; format.row_bytes(values.len())];
    if format.is_writable() {
        quantize(format, values, &mut encoded);
        return encoded;
    }
    let energy = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>();
    let mut decoded = vec![0.0; format.block_len()];
    let blocks = encoded.chunks_mut(format.block_bytes());
    for (block, values) in blocks.zip(values.chunks(format.block_len())) {
        let mut state = u64::from(values[0].to_bits());
        loop {
            block.fill_with(|| {
                state = state.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
                (state >> 56) as u8
            });
            dequantize(format, block, &mut decoded);
            if (0.4..2.0).contains(&(energy(&decoded) / energy(values))) {
                break;
            }
        }
    }
    encoded
}

impl Sample {
    /// A cluster for each of `parts`: its neurons, and the formats of gate, up and down.
    pub fn new(layout: ClusterLayout, hidden: usize, parts: &[(usize, [Format; 3])]) -> Self {
        let mut sample = Self { hidden, clusters: Vec::new(), neurons: Vec::new() };
        for &(neurons, formats) in parts {
            sample.push(layout, neurons, formats);
        }
        sample
    }

    fn push(&mut self, layout: ClusterLayout, neurons: usize, formats: [Format; 3]) {
        let (hidden, first) = (self.hidden, self.neurons.len());
        self.neurons.resize(first + neurons, Default::default());
        let bundles = layout == ClusterLayout::Bundles;
        let stride = Bundle::HEADER_BYTES
            + formats.iter().map(|it| it.bundle_row_bytes(hidden)).sum::<usize>();
        let mut bytes = vec![0; if bundles { neurons * stride } else { 0 }];
        let mut offset = if bundles { Bundle::HEADER_BYTES } else { 0 };
        let [gate, up, down] = [0, 1, 2].map(|matrix| {
            let (format, transposed) = (formats[matrix], matrix == 2 && !bundles);
            let (rows, cols) = if transposed { (hidden, neurons) } else { (neurons, hidden) };
            // Products with inputs from -1 to 1 then have a variance of 1.
            let mut values = noise(3 * first + matrix, rows * cols);
            values.iter_mut().for_each(|value| *value *= 3.0 / (hidden as f32).sqrt());
            let encoded = encode_like(format, &values);
            dequantize(format, &encoded, &mut values);
            for (index, neuron) in self.neurons[first..].iter_mut().enumerate() {
                let at = |i| if transposed { i * cols + index } else { index * cols + i };
                neuron[matrix] = (0..hidden).map(|i| values[at(i)]).collect();
            }

            let tensor = Tensor { format, rows, cols, offset: offset as u64 };
            let encoded: Vec<_> = encoded.chunks(format.row_bytes(cols)).collect();
            if bundles {
                let size = format.bundle_row_bytes(cols);
                for (row, bundle) in encoded.iter().zip(bytes.chunks_mut(stride)) {
                    to_bundle_row(format, row, &mut bundle[offset..][..size]);
                }
                offset += size;
            } else {
                bytes.resize(tensor.range().end, 0);
                let panels = bytes[offset..].chunks_mut(format.panel_bytes(cols));
                for (rows, panel) in encoded.chunks(PANEL_ROWS).zip(panels) {
                    interleave(format, rows.iter().copied(), panel);
                }
                offset = bytes.len();
            }
            tensor
        });
        let cluster = json!({
            "expert": self.clusters.len(), "first_neuron": 0, "neurons": neurons, "layout": layout,
            "extent": { "offset": 0, "len": bytes.len() }, "checksum": 0,
            "gate": gate, "up": up, "down": down,
        });
        self.clusters.push((serde_json::from_value(cluster).unwrap(), bytes));
    }

    pub fn borrowed(&self) -> Vec<(Cluster, &[u8])> {
        self.clusters.iter().map(|(cluster, bytes)| (*cluster, &bytes[..])).collect()
    }

    /// Rows that are each routed to some clusters, or none, and have some neurons masked.
    pub fn batch(&self, rows: usize) -> Batch {
        let mut scales = Vec::new();
        for row in 0..rows {
            for (index, (cluster, _)) in self.clusters.iter().enumerate() {
                let routed = row % 7 != 6 && (row + index) % 3 != 2;
                let weight = if routed { 1.0 / (1 + index) as f32 } else { 0.0 };
                let mask = noise(row + index, cluster.neurons);
                scales.extend(mask.iter().map(|&draw| if draw > -0.5 { weight } else { 0.0 }));
            }
        }
        Batch { rows, inputs: noise(rows + 1000, rows * self.hidden), scales }
    }

    /// The definition, neuron by neuron.
    pub fn expected(&self, activation: Activation, batch: &Batch) -> Vec<f32> {
        let mut outputs = vec![0.0; batch.inputs.len()];
        let rows = batch.inputs.chunks(self.hidden).zip(batch.scales.chunks(self.neurons.len()));
        for ((input, scales), output) in rows.zip(outputs.chunks_mut(self.hidden)) {
            let dot = |row: &[f32]| row.iter().zip(input).map(|(a, b)| a * b).sum::<f32>();
            for ([gate, up, down], scale) in self.neurons.iter().zip(scales) {
                let value = activation.of_gate(dot(gate)) * activation.of_up(dot(up)) * scale;
                output.iter_mut().zip(down).for_each(|(sum, weight)| *sum += value * weight);
            }
        }
        outputs
    }

    /// The relative errors of a back end's outputs, resident and streamed.
    pub fn errors(
        &self,
        backend: &mut dyn DenseBackend,
        activation: Activation,
        batch: &Batch,
    ) -> Result<[f32; 2], Error> {
        let block = Block { activation, hidden: self.hidden, clusters: &self.borrowed() };
        let graph = backend.load(block)?;
        let resident = batch.through(|job| backend.run(graph, job));
        backend.unload(graph);
        let streamed = batch.through(|job| backend.run_streamed(block, job));
        let expected = self.expected(activation, batch);
        Ok([resident?, streamed?].map(|found| distance(&found, &expected)))
    }
}

pub struct Batch {
    pub rows: usize,
    pub inputs: Vec<f32>,
    pub scales: Vec<f32>,
}

impl Batch {
    pub fn through(&self, run: impl FnOnce(Job) -> Result<(), Error>) -> Result<Vec<f32>, Error> {
        let Self { rows, inputs, scales } = self;
        let mut outputs = vec![f32::NAN; inputs.len()];
        run(Job { rows: *rows, inputs, scales, outputs: &mut outputs })?;
        Ok(outputs)
    }
}

/// The length of the difference, over that of what was expected.
pub fn distance(found: &[f32], expected: &[f32]) -> f32 {
    let difference: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (difference / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
}
