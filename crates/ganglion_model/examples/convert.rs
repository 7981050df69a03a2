//! Converts a model to a pack: `convert MODEL OUT.pack [QUANT [THREADS]]`.

#![expect(clippy::print_stdout, reason = "an example reports to its user")]

use std::{env, error::Error, time::Instant};

use ganglion_model::{Conversion, Progress, Source};

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [model, out, options @ ..] = &args[..] else {
        return Err("usage: convert MODEL OUT.pack [QUANT [THREADS]]".into());
    };

    let mut read = 0;
    let mut progress = |progress: Progress| read = progress.done;
    let mut conversion = Conversion { progress: Some(&mut progress), ..Conversion::default() };
    conversion.quant = options.first().map(|quant| quant.parse()).transpose()?;
    if let Some(threads) = options.get(1) {
        conversion.threads = threads.parse()?;
    }

    let start = Instant::now();
    let pack = Source::open(model)?.convert(out, conversion)?;
    let seconds = start.elapsed().as_secs_f64();
    let clusters = pack.manifest().layout.clusters().count();
    println!("{} MiB in {clusters} clusters", pack.len() >> 20);
    println!("{seconds:.1} s, reading {:.0} MB/s", read as f64 / 1e6 / seconds);
    Ok(pack.verify()?)
}
