//! The examples at the end of each `--help`.

use clap::{ArgMatches, CommandFactory, FromArgMatches, builder::Styles};

use crate::Command;

/// Each example is shown in the help of the subcommand that it starts with.
const EXAMPLES: &[&str] = &[
    r#"run --memory 384MiB -p "Why is the sky blue?""#,
    "run model.gguf --prompt-file question.txt --temp 0 --json",
    r#"run --json-schema quest.json -p "Invent a quest, in JSON.""#,
    "chat --memory 384MiB",
    r#"chat HuggingFaceTB/SmolLM2-1.7B-Instruct --system "Be brief.""#,
    "chat ollama:llama3.2:3b",
    "serve --memory 512MiB",
    "serve model.gguf --port 9000 --allow-origin http://localhost:5173",
    "pack HuggingFaceTB/SmolLM2-135M-Instruct -o smol.pack --quant q8_0",
    "perplexity model.gguf --text wiki.test.raw --chunks 8",
    "tradeoff model.gguf --memory 384MiB --text prose.txt --plot tradeoff.svg",
    r#"tokenize model.gguf -p "Hello, world""#,
    "tokenize model.gguf --messages chat.json --json",
    "inspect HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "inspect smol.pack --verify",
    "plan --memory 384MiB -o granite.ron",
    "bench --memory 384MiB",
    "bench model.gguf --workload chats.jsonl --repeat 3",
    "replay run.npz --cache 25% --policy lru --policy belady",
    "train-predictor relu-model --text prose.txt -o predicted.pack",
    "cache list",
    "cache remove HuggingFaceTB/SmolLM2-135M-Instruct",
    "cache prune --dry-run",
    "completions bash > ~/.local/share/bash-completion/completions/ganglion",
    "completions fish > ~/.config/fish/completions/ganglion.fish",
];

/// The subcommands whose first examples are also those of `ganglion --help`.
const MAIN: [&str; 3] = ["run", "chat", "serve"];

/// Parses the command line. A usage error or a request for help exits the process.
pub fn parse() -> (Command, ArgMatches) {
    let matches = command().get_matches();
    (Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), matches)
}

fn command() -> clap::Command {
    let main = MAIN.into_iter().flat_map(|name| examples_of(name).take(1));
    Command::command().after_help(section(main)).mut_subcommands(|command| {
        let examples = section(examples_of(command.get_name()));
        command.after_help(examples)
    })
}

fn examples_of(name: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.iter().copied().filter(move |example| example.split(' ').next() == Some(name))
}

fn section(examples: impl Iterator<Item = &'static str>) -> String {
    let style = *Styles::default().get_header();
    let lines: String = examples.map(|example| format!("\n  ganglion {example}")).collect();
    format!("{style}Examples:{style:#}{lines}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subcommand_has_examples_that_it_accepts() {
        for name in command().get_subcommands().map(clap::Command::get_name) {
            assert!(examples_of(name).next().is_some(), "{name} has no example");
            for example in examples_of(name) {
                let call = example.split(" > ").next().unwrap();
                let words = call.split('"').enumerate().flat_map(|(index, part)| match index % 2 {
                    0 => part.split_whitespace().collect(),
                    _ => vec![part],
                });
                let parsed = command().try_get_matches_from(["ganglion"].into_iter().chain(words));
                assert!(parsed.is_ok(), "{example}: {parsed:?}");
            }
        }
    }
}
