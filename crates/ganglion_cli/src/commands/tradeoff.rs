//! `ganglion tradeoff`: the accuracy cost of each way to read fewer of a MoE model's weights.

use std::path::{Path, PathBuf};

use bevy_ganglion::{EngineBuilder, lab::prelude::*};
use clap::Args;
use serde_json::json;

use crate::{
    corpus::Corpus,
    failure::{Failure, Result},
    loading::Loading,
    options::EngineOptions,
    output::{self, mebibytes, note},
};

/// Compare sticky routing and its alternatives on a MoE model, by bytes read per token and KL
/// divergence
#[derive(Args)]
#[command(
    mut_arg("chunks", |arg| arg.default_value("2")),
    mut_arg("routing", |arg| arg.hide(true).default_value("sticky")),
    mut_arg("sticky_strength", |arg| arg.hide(true)),
)]
pub struct Tradeoff {
    /// A mixture-of-experts model: a Hugging Face Hub id, ollama:NAME, a model folder, a GGUF file
    /// or a pack
    model: PathBuf,
    #[command(flatten)]
    corpus: Corpus,
    /// Sticky routing strengths to try [default: 0.33,0.66,1.32]
    #[arg(long, value_name = "X,Y", value_delimiter = ',')]
    strengths: Vec<f32>,
    /// Also compare with this copy of the model in another quantization. Can be repeated
    #[arg(long, value_name = "MODEL")]
    against: Vec<PathBuf>,
    /// Plot the results to an SVG file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineOptions,
}

/// One way to run the model.
struct Trial {
    /// The plot series that this trial belongs to.
    method: &'static str,
    setting: String,
    builder: EngineBuilder,
}

impl Tradeoff {
    pub fn execute(self) -> Result {
        let input = self.corpus.open()?;
        let trials = self.trials()?;
        let loading = Loading::start(self.builder(&self.model)?.exact())?;
        let chunks = self.corpus.chunks(input, loading.engine.tokenizer())?;
        let mut reference = Reference::new(&mut loading.finish()?, chunks)?;

        let mut results = Vec::new();
        for Trial { method, setting, builder } in trials {
            note(format_args!("Scoring token by token: {method} {setting}"));
            let quality = reference.compare_by_token(&mut Loading::start(builder)?.finish()?)?;
            results.push((method, setting, quality));
        }
        if let Some(path) = &self.plot {
            // Each line starts from the exact model.
            let lines = results[1..].iter().flat_map(|it| [(it.0, results[0].2), (it.0, it.2)]);
            let figure = Quality::plot("What reading less costs", &lines.collect::<Vec<_>>());
            output::replace_file(path, |file| file.write_all(figure.as_bytes()))?;
        }
        if self.json { print_json(&results) } else { print_table(&results) }
    }

    fn builder(&self, model: &Path) -> Result<EngineBuilder> {
        Ok(self.engine.apply(self.corpus.builder(model))?.preload().routing(Routing::Exact))
    }

    /// The trials to run, starting with the model's exact routing.
    fn trials(&self) -> Result<Vec<Trial>> {
        let builder = || self.builder(&self.model);
        let info = builder()?.inspect()?;
        if info.experts < 2 {
            return Err(Failure::in_file(
                self.model.display(),
                "it has no experts to choose among",
            ));
        }
        let mut trials =
            vec![Trial { method: "exact", setting: String::new(), builder: builder()? }];
        let usual = self.engine.routing()?.sticky().unwrap_or_default();
        let defaults = [0.5, 1.0, 2.0].map(|factor| factor * usual.strength);
        for &strength in if self.strengths.is_empty() { &defaults[..] } else { &self.strengths } {
            let builder = builder()?.routing(Routing::Sticky(Sticky { strength, ..usual }));
            trials.push(Trial { method: "sticky", setting: strength.to_string(), builder });
        }
        for experts in (1..info.active_experts).rev().take(2) {
            let builder = builder()?.policy(fewer_experts(experts));
            trials.push(Trial { method: "fewer experts", setting: experts.to_string(), builder });
        }
        for model in &self.against {
            let (setting, builder) = (model.display().to_string(), self.builder(model)?);
            trials.push(Trial { method: "other weights", setting, builder });
        }
        Ok(trials)
    }
}

/// Keeps each token's best few experts, with the weights that they had.
fn fewer_experts(count: usize) -> Policy {
    let predict = move |pass: Pass, mut prediction: ResMut<Prediction>| {
        for row in 0..pass.rows() {
            let best = pass.choices(row).take(count);
            best.for_each(|(expert, weight)| prediction.choose(row, expert, weight));
        }
    };
    Policy::new(format!("top-{count}"), move |app| _ = app.replace(Stage::Predict, predict))
}

fn print_json(results: &[(&str, String, Quality)]) -> Result {
    let rows = results.iter().map(|(method, setting, quality)| {
        json!({
            "method": method,
            "setting": setting,
            "flash_bytes_per_token": quality.flash_bytes_per_token,
            "kl_divergence": quality.kl_divergence,
            "top1_agreement": quality.top1_agreement,
            "perplexity": quality.perplexity,
        })
    });
    output::print_json(&json!({"results": rows.collect::<Vec<_>>()}))
}

fn print_table(results: &[(&str, String, Quality)]) -> Result {
    let titles = ["Method", "MiB per token", "KL", "Same top token", "Perplexity"];
    let mut rows = vec![titles.map(String::from).to_vec()];
    rows.extend(results.iter().map(|(method, setting, quality)| {
        vec![
            format!("{method} {setting}"),
            format!("{:.1}", mebibytes(quality.flash_bytes_per_token.unwrap_or(0.0) as u64)),
            format!("{:.4}", quality.kl_divergence),
            format!("{:.1}%", 100.0 * quality.top1_agreement),
            format!("{:.3}", quality.perplexity),
        ]
    }));
    output::print_columns(&rows)
}
