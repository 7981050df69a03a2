//! The models' figures as Bevy diagnostics.

use std::time::{Duration, Instant};

use bevy_app::{App, Plugin, PreUpdate};
use bevy_diagnostic::{Diagnostic, DiagnosticPath, Diagnostics, RegisterDiagnostic};
use bevy_ecs::prelude::*;

use super::{Ganglion, LanguageModel};
use crate::Stats;

/// The period over which rates are measured. A frame can be shorter than one token.
const WINDOW: Duration = Duration::from_millis(250);
const MIB: f64 = (1 << 20) as f64;

/// Registers Bevy diagnostics that cover all loaded models together, measured four times per second.
/// For a single model, see [`LanguageModel::stats`].
#[derive(Debug, Default)]
pub struct GanglionDiagnosticsPlugin;

impl GanglionDiagnosticsPlugin {
    /// Generated tokens/s, summed over all replies.
    pub const TOKENS_PER_SECOND: DiagnosticPath =
        DiagnosticPath::const_new("ganglion/tokens_per_second");
    /// The [memory in use](Stats::memory), in MiB.
    pub const MEMORY: DiagnosticPath = DiagnosticPath::const_new("ganglion/memory");
    /// The weight cache's hit rate, in percent. There is no measurement while there are no lookups.
    pub const HIT_RATE: DiagnosticPath = DiagnosticPath::const_new("ganglion/hit_rate");
    /// The total that the models have read from flash since they were loaded, in MiB.
    pub const BYTES_READ: DiagnosticPath = DiagnosticPath::const_new("ganglion/bytes_read");
}

impl Plugin for GanglionDiagnosticsPlugin {
    fn build(&self, app: &mut App) {
        let units = [
            (Self::TOKENS_PER_SECOND, "/s"),
            (Self::MEMORY, " MiB"),
            (Self::HIT_RATE, "%"),
            (Self::BYTES_READ, " MiB"),
        ];
        for (path, unit) in units {
            app.register_diagnostic(Diagnostic::new(path).with_suffix(unit));
        }
        app.add_systems(PreUpdate, measure);
    }
}

/// When a window began, and the running totals then: tokens, lookups and hits.
type Start = (Instant, [u64; 3]);

fn measure(
    default: Option<Res<Ganglion>>,
    others: Query<&LanguageModel>,
    mut start: Local<Option<Start>>,
    mut diagnostics: Diagnostics,
) {
    use GanglionDiagnosticsPlugin as Paths;

    let now = Instant::now();
    if start.is_some_and(|(time, _)| now - time < WINDOW) {
        return;
    }
    let sum = |figure: fn(Stats) -> u64| -> u64 {
        let models = default.as_deref().map(|it| &**it).into_iter().chain(&others);
        models.map(|model| figure(model.stats())).sum()
    };
    diagnostics.add_measurement(&Paths::MEMORY, || sum(|it| it.memory.0) as f64 / MIB);
    diagnostics.add_measurement(&Paths::BYTES_READ, || sum(|it| it.flash_bytes.0) as f64 / MIB);

    let totals = [sum(|it| it.generated_tokens), sum(|it| it.lookups), sum(|it| it.hits)];
    let Some((time, earlier)) = start.replace((now, totals)) else { return };
    // The totals fall when a model is unloaded.
    let [tokens, lookups, hits] = [0, 1, 2].map(|at| totals[at].saturating_sub(earlier[at]) as f64);
    diagnostics.add_measurement(&Paths::TOKENS_PER_SECOND, || tokens / (now - time).as_secs_f64());
    if lookups > 0.0 {
        diagnostics.add_measurement(&Paths::HIT_RATE, || 100.0 * (hits / lookups).min(1.0));
    }
}
