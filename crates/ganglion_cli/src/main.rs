//! The `ganglion` command. Each subcommand is a module of [`commands`], built on
//! [`bevy_ganglion::Engine`] as any other program would be.
//!
//! Results go to standard output, and everything else to standard error.

mod commands;
mod corpus;
mod failure;
mod found;
mod grammar;
mod help;
mod input;
mod interrupt;
mod loading;
mod options;
mod output;
mod paths;
mod process;
mod progress;
mod prompt;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use commands::{
    bench, cache, chat, completions, inspect, pack, perplexity, plan, replay, run, serve, tokenize,
    tradeoff, train_predictor,
};

/// Run language models that are larger than the memory you give them.
#[derive(Parser)]
#[command(name = "ganglion", version, max_term_width = 100)]
enum Command {
    Run(run::Run),
    Chat(chat::Chat),
    Serve(serve::Serve),
    Pack(pack::Pack),
    Perplexity(perplexity::Perplexity),
    Tradeoff(tradeoff::Tradeoff),
    Tokenize(tokenize::Tokenize),
    Inspect(inspect::Inspect),
    Plan(plan::Plan),
    Bench(bench::Bench),
    Replay(replay::Replay),
    TrainPredictor(train_predictor::TrainPredictor),
    Cache(cache::Cache),
    Completions(completions::Completions),
}

fn main() -> ExitCode {
    process::keep_heap_small();
    process::forbid_telemetry();
    let (command, matches) = help::parse();
    // Usage errors have their own exit code, so they are checked before the paths are.
    let usage = if let Command::Plan(plan) = &command { plan.check_usage() } else { Ok(()) };
    let checked = usage.and_then(|()| paths::check(&matches));
    let outcome = checked.map(|()| found::announce(&matches)).and_then(|()| execute(command));
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}

fn execute(command: Command) -> failure::Result {
    match command {
        Command::Run(command) => command.execute(),
        Command::Chat(command) => command.execute(),
        Command::Serve(command) => command.execute(),
        Command::Pack(command) => command.execute(),
        Command::Perplexity(command) => command.execute(),
        Command::Tradeoff(command) => command.execute(),
        Command::Tokenize(command) => command.execute(),
        Command::Inspect(command) => command.execute(),
        Command::Plan(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Replay(command) => command.execute(),
        Command::TrainPredictor(command) => command.execute(),
        Command::Cache(command) => command.execute(),
        Command::Completions(command) => command.execute(),
    }
}
