//! Traces a made-up engine, whose work and reads are timed waits, and draws it in every way.
//!
//! `cargo run --example made_up_trace -- FOLDER [TOKENS [LAYERS [CLUSTERS [MISS_PERCENT]]]]`

use std::error::Error;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use ganglion_trace::*;

const TEXT: [&str; 6] = [" The", " sky", " is", " </script>", " <svg onload=f()>&", "\u{202e}\n"];

struct Engine {
    layers: usize,
    clusters: usize,
    miss_percent: usize,
    /// Whether cached clusters are computed while the others are read.
    overlaps: bool,
}

fn wait(micros: u64) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_micros(micros) {}
}

impl Engine {
    fn run(&self, tokens: usize) -> Recorder {
        let recorder = Recorder::new(4 << 20);
        recorder.describe("model", "made up <b>&</b>");
        recorder.describe("device", "simulated");
        recorder.set_grid(self.layers, self.clusters);
        for token in 0..tokens {
            let start = Instant::now();
            recorder.step(if token == 0 { Phase::Prefill } else { Phase::Decode }, 1);
            (0..self.layers).for_each(|layer| self.layer(&recorder, token, layer));
            let _span = span!(recorder, "logits");
            wait(600);
            recorder.counter("cache bytes", (token << 20) as f64);
            recorder.token(0, TEXT[token % TEXT.len()], start.elapsed());
        }
        recorder
    }

    fn layer(&self, recorder: &Recorder, token: usize, layer: usize) {
        let work = |name, micros, read| {
            let _span = recorder.span(name, [("layer", layer)]).follows(read);
            wait(micros);
        };
        work("attend", 60, ReadId::NONE);
        work("predict", 8, ReadId::NONE);
        let (mut hits, mut misses) = (0, 0);
        for choice in 0..4 {
            let noise = (token * 7919 + layer * 104_729 + choice * 1_299_709).pow(2) / 97 % 100;
            let is_miss = noise < self.miss_percent;
            *if is_miss { &mut misses } else { &mut hits } += 1;
            let cluster = (layer * 5 + choice + token * noise % if is_miss { 128 } else { 9 })
                % self.clusters;
            recorder.cluster_use(
                layer,
                cluster,
                if is_miss { ClusterUse::Miss } else { ClusterUse::Hit },
            );
        }

        let (submitted, started) = (recorder.now(), Instant::now());
        let compute_hits = || {
            let _queue = queue_span!(recorder, "dense", "dense compute", layer = layer);
            (0..hits).for_each(|_| work("cluster", 30, ReadId::NONE));
        };
        if self.overlaps {
            compute_hits();
        }
        for miss in 1..=misses {
            let stall = stall!(recorder, "demand read", layer = layer);
            wait((60 + 70 * miss as u64).saturating_sub(started.elapsed().as_micros() as u64));
            drop(stall);
            let read = recorder.flash_span("read", submitted, recorder.now(), [("layer", layer)]);
            let _queue = queue_span!(recorder, "sparse", "sparse compute", layer = layer);
            work("cluster", 30, read);
        }
        if !self.overlaps {
            compute_hits();
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let folder = Path::new(args.first().ok_or("name a folder to write to")?);
    let number = |index: usize, default| args.get(index).map_or(Ok(default), |it| it.parse());
    let (layers, clusters, miss_percent) = (number(2, 24)?, number(3, 32)?.max(1), number(4, 25)?);
    let engine = |overlaps| Engine { layers, clusters, miss_percent, overlaps };

    fs::create_dir_all(folder)?;
    let recorder = engine(true).run(number(1, 10)?);
    recorder.write_html(File::create(folder.join("trace.html"))?)?;
    recorder.write_chrome(File::create(folder.join("trace.json"))?)?;
    let runs = [("Blocking reads", &engine(false).run(4)), ("Overlapped reads", &recorder)];
    let timeline = timeline_svg(&runs, Window::Layers { step: 2, layers: 4..10 });
    Ok(fs::write(folder.join("timeline.svg"), timeline)?)
}
