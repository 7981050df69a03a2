//! Recording a run, for replay.

use std::path::PathBuf;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_plan::Tactics;
use ganglion_trace::recording::{CacheTactics, Geometry, RecordingError, RecordingWriter};

use crate::{
    Error, Layer, LayerSet, Pass, Token, TokenSet,
    cache::Classes,
    world::{Batch, Fault, Normed, Routes, Step},
};

/// Where to record which clusters each token needs.
#[derive(Clone, Debug)]
pub struct Record {
    /// The file, which appears at [`finish_recording`](crate::Runtime::finish_recording).
    pub path: PathBuf,
    /// What the file calls the model.
    pub model: String,
    /// Whether to keep each router's input and scores too, which is four bytes for each of a row's
    /// hidden values in each layer.
    pub inputs: bool,
}

#[derive(Resource)]
pub(crate) struct Tape {
    /// The first failure ends the recording, and not the reply.
    writer: Result<RecordingWriter, RecordingError>,
    inputs: bool,
    cache_bytes: Option<u64>,
}

impl Tape {
    pub fn create(
        Record { path, model, inputs }: &Record,
        geometry: &Geometry,
        tactics: &Tactics,
    ) -> Result<Self, Error> {
        let mut kept = CacheTactics::default();
        (kept.stream_bytes, kept.prefetch_depth) = (tactics.stream.0, tactics.prefetch_depth);
        kept.hot_set = tactics.hot_set.to_vec();
        let geometry = Geometry { model: model.clone(), ..geometry.clone() };
        let writer = RecordingWriter::create(path, &geometry, Some(kept));
        let writer = writer.map_err(Error::recording)?;
        Ok(Self { writer: Ok(writer), inputs: *inputs, cache_bytes: None })
    }

    pub fn finish(self) -> Result<(), Error> {
        self.writer.and_then(RecordingWriter::finish).map_err(Error::recording)
    }

    fn write(&mut self, write: impl FnOnce(&mut RecordingWriter) -> Result<(), RecordingError>) {
        if let Ok(Err(error)) = self.writer.as_mut().map(write) {
            self.writer = Err(error);
        }
    }
}

pub(crate) fn record_plugin(app: &mut App) {
    app.add_systems(Token, record_step.after(TokenSet::Reserve).before(TokenSet::Embed))
        .add_systems(Layer, record_layer.after(LayerSet::Predict).before(LayerSet::Lookup));
}

/// A draft model's step, or one without rows, matters only if it changes the cache's size.
fn record_step(
    batch: Res<Batch>,
    fault: Res<Fault>,
    classes: Res<Classes>,
    tape: Option<ResMut<Tape>>,
) {
    let Some(mut tape) = tape else { return };
    let rows =
        if batch.model == classes.model && !fault.is_raised() { &batch.rows[..] } else { &[] };
    if tape.cache_bytes.replace(classes.bytes) != Some(classes.bytes) || !rows.is_empty() {
        tape.write(|writer| writer.begin_step(rows, batch.is_decode, Some(classes.bytes), None));
    }
}

fn record_layer(
    pass: Pass,
    step: Step,
    classes: Res<Classes>,
    routes: Res<Routes>,
    normed: Res<Normed>,
    tape: Option<ResMut<Tape>>,
    mut next_scores: Local<Vec<f32>>,
) -> Result {
    let Some(mut tape) = tape.filter(|_| step.batch.model == classes.model) else { return Ok(()) };
    drop(pass.next_router_scores(&mut next_scores));
    let rows = if tape.inputs { pass.rows() } else { 0 };
    let scores =
        routes.scores.rows(rows, step.layer()?.spec.ffn.routing.map_or(0, |it| it.experts));
    let inputs = normed.0.values.rows(rows, step.model()?.architecture.hidden);
    tape.write(|writer| writer.layer(&routes.choices, &next_scores, scores, inputs));
    Ok(())
}
