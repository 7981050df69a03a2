//! Adds trained predictors to a pack. They end the fixed extent, so nothing else in it moves.

use std::path::Path;

use ganglion_kernels::Format;

use super::{
    Conversion,
    arrange::{ExtentBuilder, place},
    inventory::Inventory,
    panels::PanelWriter,
    pieces::Matrix,
    pipeline::{Pipeline, sized},
    rewrite::{copy_extent, copy_kept, refuse_dense},
    write_pack,
    writer::PackWriter,
};
use crate::{
    Architecture, Error, Layout, Manifest, Pack, Part, Predictor, Quant, Result, TrainedPredictor,
    pack::header::Section, validate,
};

/// In the order of [`TrainedPredictor`]'s fields.
const PARTS: [Part; 4] = [
    Part::PredictorFirst,
    Part::PredictorFirstBias,
    Part::PredictorSecond,
    Part::PredictorSecondBias,
];

impl Architecture {
    /// Checks that [`Pack::with_predictors`] accepts this model: it must be sparse, with no experts and no
    /// built-in predictor. `name` identifies the model in the error.
    pub fn check_trainable(&self, name: &str) -> Result<()> {
        refuse_dense(self, name, "a predictor could skip no neuron")?;
        let mut ffns = self.layers.iter().map(|layer| layer.ffn);
        let problem = if ffns.any(|ffn| ffn.predictor.is_some_and(|it| !it.trained)) {
            "it has a predictor of its own, which is part of the model"
        } else if self.is_mixture() {
            "predictors cannot be added to a mixture of experts"
        } else {
            return Ok(());
        };
        Err(Error::unsupported(name, problem, "Run it without training a predictor"))
    }
}

impl Pack {
    /// Writes a copy of the pack to `path`, which may be the pack's own path, with the predictors that
    /// `layer` returns. They replace any previously trained ones. `layer` is called once for each layer, in
    /// order.
    ///
    /// They are stored as [`Conversion::quant`] says, or else in [`Quant::Q8_0`]. A rank that is
    /// not whole blocks is padded with zeros.
    pub fn with_predictors(
        &self,
        rank: usize,
        layer: impl Fn(usize) -> Result<TrainedPredictor> + Sync,
        path: impl AsRef<Path>,
        conversion: Conversion,
    ) -> Result<Pack> {
        self.manifest().architecture.check_trainable(self.name())?;
        let old = &self.manifest().layout;
        let mut model = self.manifest().architecture.clone();
        let predictor = Some(Predictor::trained(rank));
        model.layers.iter_mut().for_each(|layer| layer.ffn.predictor = predictor);
        let manifest = self.make_room(&model, conversion.quant.unwrap_or(Quant::Q8_0))?;

        write_pack(path.as_ref(), manifest, conversion, |manifest, copy, conversion| {
            let layout = &manifest.layout;
            self.copy_text(copy)?;
            let matrices = |index| {
                let slots = PARTS.into_iter().map(move |part| part.of(index));
                slots.filter_map(|slot| {
                    Matrix::new(layout, slot, 0, slot.shape(&model), Format::F32)
                })
            };
            let added = (0..model.layers.len()).flat_map(matrices).map(|matrix| matrix.bytes());
            let total = old.extents().map(|(extent, _)| extent.len).chain(added).sum();
            let mut pipeline = Pipeline::start(copy.file, conversion, total)?;

            copy_kept(self, layout, copy, &mut pipeline)?;
            for (from, to) in old.clusters().zip(layout.clusters()) {
                let from = Section { extent: from.extent, checksum: from.checksum };
                copy_extent(self, from, to.extent, copy, &mut pipeline)?;
            }
            for index in 0..model.layers.len() {
                let TrainedPredictor { first, first_bias, second, second_bias } = layer(index)?;
                for (matrix, values) in
                    matrices(index).zip([first, first_bias, second, second_bias])
                {
                    self.check_values(&matrix, &values)?;
                    write_floats(&matrix, &values, layout, copy, &mut pipeline)?;
                }
            }
            Ok(())
        })
    }

    /// This pack's manifest, with places for the predictors of `model`.
    fn make_room(&self, model: &Architecture, quant: Quant) -> Result<Manifest> {
        let refuse = |problem| Error::unsupported(self.name(), problem, "Choose another rank");
        validate::architecture(model).map_err(refuse)?;
        let inventory = &Inventory {
            name: self.name(),
            model,
            stored: &|_| Some(Format::F32),
            tied: false,
            down_by_neuron: true,
            quant: Some(quant),
        };
        let architecture = inventory.padded_architecture()?;
        let mut layout = self.manifest().layout.clone();
        let mut fixed =
            ExtentBuilder { inventory, model: &architecture, len: layout.predictors_start() };
        for (index, layer) in layout.layers.iter_mut().enumerate() {
            layer.predictors = fixed.predictors(index)?;
        }
        layout.fixed = fixed.finish();
        place(Manifest { architecture, layout }).map_err(refuse)
    }

    fn check_values(
        &self,
        &Matrix { slot, rows, cols, .. }: &Matrix,
        values: &[f32],
    ) -> Result<()> {
        let problem = if values.len() != rows * cols {
            format!("{slot} has {} values, not {rows} × {cols}", values.len())
        } else if !values.iter().all(|value| value.is_finite()) {
            format!("{slot} has a value that is not finite")
        } else {
            return Ok(());
        };
        Err(Error::unsupported(self.name(), problem, "Train the predictors again"))
    }
}

fn write_floats(
    matrix: &Matrix,
    values: &[f32],
    layout: &Layout,
    pack: &PackWriter,
    pipeline: &mut Pipeline,
) -> Result<()> {
    let load = Matrix::load([matrix]);
    pipeline.each(load, matrix.pieces(), |(source, panels): &mut (_, PanelWriter), piece| {
        let values = &values[piece.rows.start * matrix.cols..];
        let source = sized(source, piece.rows.len() * matrix.cols);
        source.iter_mut().zip(values).for_each(|(to, from)| *to = from.to_le_bytes());
        let source = source.as_flattened();
        panels.write(&piece, source, layout, pack).map(|()| source.len() as u64)
    })
}
