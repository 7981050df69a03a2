//! How many of a folder's JSON schemas are accepted, and the memory that compiling them takes.
//!
//! `cargo run --release --example schema_coverage FOLDER [COUNT] [SEED]`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use bevy_ganglion::prelude::*;
use ganglion_benches::{Dice, Outcome, argument, mib};
use peak_alloc::PeakAlloc;

const USAGE: &str = "usage: schema_coverage FOLDER [COUNT] [SEED]";

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

fn main() -> Outcome {
    let mut paths = Vec::new();
    find_schemas(Path::new(&env::args_os().nth(1).ok_or(USAGE)?), &mut paths)?;
    paths.sort();
    let (count, mut dice) = (argument(2, 300)?.min(paths.len()), Dice::new(argument(3, 1)?));
    let (mut bounds, mut peaks) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let path = paths.swap_remove(dice.below(paths.len()));
        match measure(&path) {
            Ok((bound, peak)) => {
                bounds.push(bound);
                peaks.push(peak);
            }
            Err(error) => println!("{}: {error}", path.display()),
        }
    }
    let share = 100.0 * bounds.len() as f64 / count as f64;
    println!("{} of {count} are accepted: {share:.1}%", bounds.len());
    let over = bounds.iter().zip(&peaks).filter(|(bound, peak)| peak > bound).count();
    for (name, mut sizes) in [("memory set aside", bounds), ("peak of the heap", peaks)] {
        sizes.sort();
        let last = sizes.len().checked_sub(1).ok_or(USAGE)?;
        let [median, p95, most] = [50, 95, 100].map(|percent| mib(sizes[last * percent / 100]));
        println!("{name}: median {median}, P95 {p95}, most {most}");
    }
    println!("{over} took more than was set aside");
    Ok(())
}

/// What the schema in this file is given to compile in, and what it takes.
fn measure(path: &Path) -> Outcome<(Bytes, Bytes)> {
    let grammar = Grammar::json_schema(&serde_json::from_slice(&fs::read(path)?)?)?;
    let before = HEAP.current_usage();
    HEAP.reset_peak_usage();
    let (bound, _) = grammar.needs(Grammar::MAX_COMPILER_MEMORY)?.ok_or("it needs too much")?;
    Ok((bound, (HEAP.peak_usage() - before).into()))
}

fn find_schemas(folder: &Path, paths: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            find_schemas(&path, paths)?;
        } else if path.extension().is_some_and(|extension| extension == "json") {
            paths.push(path);
        }
    }
    Ok(())
}
