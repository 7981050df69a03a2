//! Recording a run, for replay.

use std::path::PathBuf;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_plan::Tuning;
use ganglion_trace::recording::{CacheTuning, Geometry, RecordingError, RecordingWriter};

use crate::{
    error::Error,
    layers::merge,
    policy::Pass,
    schedule::{Layer, LayerSet, Token, TokenSet},
    step::{Batch, Fault, Mask, Masks, Normed},
    weights::{Models, Needs, Split, Step},
};

/// Where to record which clusters each token needs.
#[derive(Clone, Debug)]
pub struct Record {
    /// The recording's path. The file is created by [`finish_recording`](crate::Runtime::finish_recording).
    pub path: PathBuf,
    /// The model's name, as stored in the recording.
    pub model: String,
    /// Whether to also record each router's input and scores. That takes four bytes per hidden value, per row
    /// and layer.
    pub inputs: bool,
}

#[derive(Resource)]
pub(crate) struct ActiveRecording {
    /// The first failure ends the recording, and not the reply.
    writer: Result<RecordingWriter, RecordingError>,
    inputs: bool,
    /// The cache's size and the plan's cold share, as they were last written.
    last_split: Option<(u64, Option<f32>)>,
}

impl ActiveRecording {
    pub fn create(
        Record { path, model, inputs }: &Record,
        geometry: &Geometry,
        tuning: &Tuning,
    ) -> Result<Self, Error> {
        let mut kept = CacheTuning::default();
        (kept.stream_bytes, kept.prefetch_depth) = (tuning.stream.0, tuning.prefetch_depth);
        kept.hot_set = tuning.hot_set.to_vec();
        let geometry = Geometry { model: model.clone(), ..geometry.clone() };
        let writer = RecordingWriter::create(path, &geometry, Some(kept));
        let writer = writer.map_err(Error::recording)?;
        Ok(Self { writer: Ok(writer), inputs: *inputs, last_split: None })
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
        .add_systems(Layer, record_layer.in_set(LayerSet::Merge).before(merge));
}

/// A draft model's step, or one without rows, matters only if it changes the cache's size.
fn record_step(
    batch: Res<Batch>,
    fault: Res<Fault>,
    models: Res<Models>,
    split: Res<Split>,
    mut recording: If<ResMut<ActiveRecording>>,
) {
    let rows = if batch.model == models.main && !fault.is_raised() { &batch.rows[..] } else { &[] };
    let now @ (bytes, cold) = (split.cache, split.planned);
    if recording.last_split.replace(now) != Some(now) || !rows.is_empty() {
        recording.write(|writer| writer.begin_step(rows, batch.is_decode, Some(bytes), cold));
    }
}

/// Only once a layer has been computed is it known which of its gates were open.
fn record_layer(
    (pass, step, needs): (Pass, Step, Needs),
    (models, normed, masks): (Res<Models>, Res<Normed>, Res<Masks>),
    mut recording: If<ResMut<ActiveRecording>>,
    mut next_scores: Local<Vec<f32>>,
    mut words: Local<[Vec<u64>; 2]>,
) -> Result {
    if step.batch.model != models.main {
        return Ok(());
    }
    drop(pass.next_router_scores(&mut next_scores));
    let (routes, shape, rows) =
        (&needs.routes, needs.layer().shape, if recording.inputs { pass.rows() } else { 0 });
    let scores = routes.scores.rows(rows, if shape.active > 0 { shape.experts } else { 0 });
    let inputs = normed.0.values.rows(rows, step.model()?.architecture.hidden);
    for (words, mask) in words.iter_mut().zip([Mask::Predicted, Mask::Open]) {
        words.clear();
        words.extend(
            masks.words(mask, 0..if shape.bundle_bytes > 0 { routes.rows.len() } else { 0 }),
        );
    }
    recording.write(|writer| {
        writer.layer(&routes.choices, &next_scores, scores, inputs)?;
        writer.neurons(&words[0], &words[1])
    });
    Ok(())
}
