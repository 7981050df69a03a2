//! Trains on the dumps of `benches/t5_activations.py`, and evaluates on the dumps of another text.
//!
//! ```sh
//! cargo run --release -p ganglion_train --example dumps -- TRAINING_FOLDER HELD_OUT_FOLDER 0 3 5
//! ```

#![expect(clippy::print_stdout, reason = "the table is its result")]

use std::{
    env,
    error::Error,
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use bytemuck::cast_slice_mut;
use ganglion_train::{Options, Quality, Samples, Shape, train};

const RANK: usize = 128;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [training, held_out, layers @ ..] = &arguments[..] else {
        return Err("give a folder to train on, a held-out folder, and the layers".into());
    };
    let options = Options::new(RANK);
    let excess = |quality: Quality| quality.density / quality.true_density;

    println!("| Layer | Fire | Recall | Predicted | × true | × true at exactly 95% |");
    println!("|---|---|---|---|---|---|");
    let mut means = [0.0; 3];
    for layer in layers {
        let predictor = train(&mut load(training, layer)?, &options, || true)?;
        let scores = predictor.scores(&mut load(held_out, layer)?, options.threads)?;
        let (found, exact) = (scores.at_threshold(), scores.at_recall(options.recall));
        let [fire, recall, density] =
            [found.true_density, found.recall, found.density].map(|share| 100.0 * share);
        let (found, exact) = (excess(found), excess(exact));
        println!(
            "| {layer} | {fire:.2}% | {recall:.2}% | {density:.2}% | {found:.3} | {exact:.3} |"
        );
        for (mean, figure) in means.iter_mut().zip([recall, found, exact]) {
            *mean += figure / layers.len() as f64;
        }
    }
    let [recall, found, exact] = means;
    println!("| Mean | | {recall:.2}% | | {found:.3} | {exact:.3} |");
    Ok(())
}

fn load(folder: &str, layer: &str) -> Result<Samples> {
    let path = Path::new(folder).join(format!("{layer}.samples"));
    let file = File::open(&path).map_err(|cause| format!("{}: {cause}", path.display()))?;
    let mut file = BufReader::new(file);
    let mut header = [0_u32; 2];
    file.read_exact(cast_slice_mut(&mut header))?;
    let [inputs, neurons] = header.map(|size| size as usize);

    let mut samples = Samples::new_in(folder.as_ref(), Shape { inputs, neurons })?;
    let (mut input, mut fired) = (vec![0.0; inputs], vec![0; neurons.div_ceil(64)]);
    while !file.fill_buf()?.is_empty() {
        file.read_exact(cast_slice_mut(&mut input))?;
        file.read_exact(&mut cast_slice_mut(&mut fired)[..neurons.div_ceil(8)])?;
        samples.push(&input, &fired)?;
    }
    Ok(samples)
}
