//! The predictors' recall, density and effect on accuracy, as a table or as JSON.

use bevy_ganglion::Bytes;
use ganglion_train::Quality;
use serde_json::json;

use super::{job::Job, judge::Evaluation, texts::Texts};
use crate::{failure::Result, output, process};

pub struct Report<'a> {
    pub job: &'a Job,
    pub texts: &'a Texts,
    pub size: Bytes,
    /// Each predictor before it is quantized, on the exact model's inputs.
    pub alone: Vec<Quality>,
    pub judgement: Evaluation,
}

impl Report<'_> {
    pub fn print(&self, json: bool) -> Result {
        if json { self.print_json() } else { self.print_table() }
    }

    fn layers(&self) -> impl Iterator<Item = (&Quality, &Quality)> {
        self.judgement.layers.iter().zip(&self.alone)
    }

    fn print_json(&self) -> Result {
        let layers = self.layers().map(|(packed, alone)| {
            json!({
                "true_density": packed.true_density,
                "density": packed.density,
                "recall": packed.recall,
                "density_alone": alone.density,
                "recall_alone": alone.recall,
            })
        });
        output::print_json(&json!({
            "layers": layers.collect::<Vec<_>>(),
            "kl_divergence": self.judgement.kl_divergence,
            "same_top_token": self.judgement.same_top_token,
            "rank": self.job.options.rank,
            "training_tokens": self.texts.training.len(),
            "held_out_tokens": self.texts.held_out.len(),
            "pack_bytes": self.size.0,
            "peak_rss_bytes": process::peak_resident(),
        }))
    }

    fn print_table(&self) -> Result {
        let percent = |share: f64| format!("{:.1}%", 100.0 * share);
        let header = ["Layer", "Fire", "Predicted", "Recall", "Predicted alone", "Recall alone"];
        let mut rows = vec![header.map(String::from).to_vec()];
        rows.extend(self.layers().enumerate().map(|(layer, (packed, alone))| {
            let shares =
                [packed.true_density, packed.density, packed.recall, alone.density, alone.recall];
            [layer.to_string()].into_iter().chain(shares.map(percent)).collect()
        }));
        output::print_columns(&rows)?;
        output::print('\n')?;
        output::print_table(&[
            ("Held out", format!("{} tokens", self.texts.held_out.len())),
            ("KL divergence", format!("{:.4} nats per token", self.judgement.kl_divergence)),
            ("Same top token", percent(self.judgement.same_top_token)),
        ])
    }
}
