//! The costs, against the resident size of a process that does nothing else.

use std::{
    fs,
    io::{self, Write},
};

use ganglion_kernels::Format::{self, *};
use ganglion_model::{
    Activation,
    ClusterLayout::{self, Bundles, Panels},
};
use ganglion_npu::{Block, Job, Options, Provider, open};

use crate::support::{Sample, alone, has, noise};

const MIB: i64 = 1 << 20;

/// A block of copies of one cluster.
#[derive(Clone, Copy, Debug)]
struct Case {
    layout: ClusterLayout,
    format: Format,
    hidden: usize,
    neurons: usize,
    clusters: usize,
}

const GRANITE: Case =
    Case { layout: Panels, format: Q4_0, hidden: 1024, neurons: 512, clusters: 8 };
const SMOLLM2: Case = Case { hidden: 2048, neurons: 256, ..GRANITE };

fn status(key: &str) -> i64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn resident() -> i64 {
    status("VmRSS:") << 10
}

/// By how much `work` raises the resident size: for good, and at its peak.
fn growth(work: impl FnOnce()) -> (i64, i64) {
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = resident();
    work();
    (resident() - before, (status("VmHWM:") << 10) - before)
}

/// With `prompt`, the allocator has the settings that the CLI gives it, and each cost holds by itself.
fn check(provider: Provider, case: Case, prompt: bool) {
    let Case { layout, format, hidden, neurons, clusters } = case;
    let sample = Sample::new(layout, hidden, &[(neurons, [format; 3])]);
    let (activation, clusters) = (Activation::Silu, &sample.borrowed().repeat(clusters));
    let block = Block { activation, hidden, clusters };
    let costs = provider.costs(block.shape());
    // Batches of every size.
    let rows = 37;
    let (inputs, scales) = (&noise(0, rows * hidden), &vec![1.0; rows * block.shape().neurons()]);
    let outputs = &mut inputs.clone();
    let mut options = Options::new(provider);
    options.simulate = Some(75);

    let (start, threads) = (resident(), status("Threads:"));
    let (mut backend, mut graphs) = (None, Vec::new());
    let (_, peak) = growth(|| {
        let backend = backend.insert(open(&options).unwrap());
        for _ in 0..2 {
            let graph = backend.load(block).unwrap();
            backend.run(graph, Job { rows, inputs, scales, outputs }).unwrap();
            backend.run_streamed(block, Job { rows, inputs, scales, outputs }).unwrap();
            graphs.push(graph);
        }
    });
    let mut backend = backend.unwrap();
    let mut figures =
        vec![("all", peak, provider.library_bytes() + 2 * costs.resident + costs.passing())];
    if prompt {
        let (kept, loading) = growth(|| graphs.push(backend.load(block).unwrap()));
        let job = Job { rows, inputs, scales, outputs };
        let (_, run) = growth(|| backend.run(graphs[2], job).unwrap());
        let job = Job { rows, inputs, scales, outputs };
        let (_, streamed) = growth(|| backend.run_streamed(block, job).unwrap());
        figures.extend([
            ("resident", kept, costs.resident),
            ("resident and load", loading, costs.resident + costs.load),
            ("run", run, costs.run),
            ("streamed", streamed, costs.streamed),
        ]);
    }
    graphs.into_iter().for_each(|graph| backend.unload(graph));
    let kept_by_allocator = if prompt { 0 } else { costs.load / 2 };
    figures.push(("unloaded", resident() - start, provider.library_bytes() + kept_by_allocator));

    for (name, found, bound) in figures {
        let [found_mib, bound_mib] = [found, bound as i64].map(|bytes| bytes as f64 / MIB as f64);
        _ = writeln!(io::stderr(), "  {name}: {found_mib:.1} of {bound_mib:.1} MiB");
        assert!(found <= bound as i64, "{name} is over its bound");
    }
    if provider != Provider::Cpu {
        drop(backend);
    }
    assert_eq!(status("Threads:"), threads, "threads were left running");
}

fn check_alone(provider: Provider, case: Case, prompt: bool) {
    let name = format!("{provider}, {case:?}, prompt: {prompt}");
    let settings = prompt.then_some(("MALLOC_MMAP_THRESHOLD_", "131072"));
    let figures =
        alone(&name, |command| _ = command.envs(settings), || check(provider, case, prompt));
    #[expect(clippy::print_stdout, reason = "the figures in the manual")]
    if !figures.is_empty() {
        println!("{name}\n{figures}");
    }
}

#[test]
fn the_cpu_provider_stays_within_its_costs() {
    if has("ORT_DYLIB_PATH") {
        check_alone(Provider::Cpu, GRANITE, true);
        check_alone(Provider::Cpu, GRANITE, false);
        check_alone(Provider::Cpu, Case { format: Q8_0, clusters: 4, ..SMOLLM2 }, true);
        check_alone(Provider::Cpu, Case { format: F16, clusters: 2, ..SMOLLM2 }, true);
    }
}

#[test]
#[ignore = "takes minutes"]
fn every_kind_of_block_stays_within_its_costs() {
    let sparse = Case { layout: Bundles, hidden: 4096, neurons: 150, ..GRANITE };
    let small = Case { hidden: 576, clusters: 1, ..GRANITE };
    let formats = [Q4K, F16].map(|format| Case { format, ..SMOLLM2 });
    let cases =
        [GRANITE, Case { clusters: 32, ..SMOLLM2 }, sparse, small].into_iter().chain(formats);
    if has("ORT_DYLIB_PATH") && has("GANGLION_QNN_PATH") {
        for (case, prompt) in cases.flat_map(|case| [(case, true), (case, false)]) {
            check_alone(Provider::Cpu, case, prompt);
            if prompt {
                check_alone(Provider::Qnn, Case { clusters: case.clusters.min(4), ..case }, prompt);
            }
        }
    }
}
