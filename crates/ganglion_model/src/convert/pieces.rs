//! The matrices that are to be converted, each cut into pieces of a few panels' worth of rows.

use std::ops::Range;

use ganglion_kernels::{Format, PANEL_ROWS};
use num_integer::lcm;

use super::{
    combiner::COMBINED_BYTES, latent::LatentHalves, pipeline::Load, staging::strip_len,
    targets::targets,
};
use crate::{
    BundleRow, Layout, Part,
    family::Form,
    part::{Shape, Slot},
    source::{
        checkpoint::{Checkpoint, Start},
        scales::{Scales, WINDOW_BYTES},
    },
};

/// The size that a piece aims at, before and after conversion.
const PIECE_BYTES: usize = 512 << 10;

/// A matrix of the checkpoint: a tensor, or one expert's part of it.
pub(super) struct Matrix {
    pub slot: Slot,
    pub expert: usize,
    pub rows: usize,
    pub cols: usize,
    /// The length of a row in the pack, where zeros may follow its weights.
    pub padded_cols: usize,
    pub from: Format,
    pub to: Format,
    /// Which row of the bundles it gives, if it goes into bundles.
    pub bundle_row: Option<BundleRow>,
    /// Whether its columns become those rows, so that it is [staged](super::staging) in strips.
    pub has_strips: bool,
    /// The size of a head, if its rows are ordered for a RoPE that turns adjacent pairs.
    pub paired_head: Option<usize>,
    /// The slot that has half of its rows, and how many of them each takes at a turn.
    pub partner: Option<(Slot, usize)>,
    pub form: Form,
    pub start: Start,
    /// Where its blocks' scales lie, if that is apart from their codes.
    pub scales: Option<Scales>,
    /// How many rows of its table come before it, if it is a shard.
    pub skipped_rows: usize,
    /// The two matrices that it is cut into, if it is [`Part::KeyValueUp`].
    pub latent: Option<Box<LatentHalves>>,
}

impl Matrix {
    /// One expert's matrix in `slot`, unless the pack has no place for it.
    pub fn new(
        layout: &Layout,
        slot: Slot,
        expert: usize,
        shape: Shape,
        from: Format,
    ) -> Option<Self> {
        let target = targets(layout, slot, expert).first()?.tensor;
        let bundle_row = match slot.part {
            Part::Gate => Some(BundleRow::Gate),
            Part::Up => Some(BundleRow::Up),
            Part::Down => Some(BundleRow::Down),
            _ => None,
        };
        Some(Self {
            slot,
            expert,
            rows: shape.rows,
            cols: shape.cols,
            padded_cols: if slot.part == Part::PredictorSecond { target.cols } else { shape.cols },
            from,
            to: target.format,
            bundle_row: bundle_row
                .filter(|_| layout.layers[slot.layer].clusters[0].bundle().is_some()),
            has_strips: false,
            paired_head: None,
            partner: None,
            form: Form::default(),
            start: Start { file: 0, offset: 0 },
            scales: None,
            skipped_rows: match slot.part {
                Part::NGramTable => expert * shape.rows.next_multiple_of(PANEL_ROWS),
                _ => 0,
            },
            latent: None,
        })
    }

    /// Every matrix that has a place in the pack, in the order of the files.
    pub fn list(checkpoint: &Checkpoint, layout: &Layout) -> Vec<Self> {
        let mut matrices = Vec::new();
        for (&slot, stored) in &checkpoint.tensors {
            let shape = checkpoint.shape(slot);
            let partner = stored.partner.map(|part| (part.of(slot.layer), checkpoint.turn(slot)));
            let shape = Shape { rows: shape.rows * partner.map_or(1, |_| 2), ..shape };
            matrices.extend(stored.starts.iter().filter_map(|(&expert, &(start, scales))| {
                let model = &checkpoint.architecture;
                let matrix = match slot.part {
                    Part::KeyValueUp => LatentHalves::whole(model, layout, slot, stored.format)?,
                    Part::NGramTable => Self {
                        rows: slot.stored_shape(model, expert).rows,
                        ..Self::new(layout, slot, expert, shape, stored.format)?
                    },
                    _ => Self::new(layout, slot, expert, shape, stored.format)?,
                };
                let is_down = matrix.bundle_row == Some(BundleRow::Down);
                Some(Self {
                    has_strips: is_down && !checkpoint.down_by_neuron,
                    paired_head: checkpoint.paired_head(slot),
                    partner,
                    form: stored.form,
                    start,
                    scales,
                    ..matrix
                })
            }));
        }
        matrices.sort_by_key(|matrix| (matrix.start.file, matrix.start.offset));
        matrices
    }

    /// What the largest pieces of `matrices` take to convert.
    pub fn load<'a>(matrices: impl IntoIterator<Item = &'a Self>) -> Load {
        let (mut source, mut written, mut shared) = (0, 0, 0);
        for matrix in matrices {
            let copies = 1 + usize::from(matrix.form.is_transposed || matrix.latent.is_some());
            source = source.max(copies * matrix.piece_rows() * matrix.from.row_bytes(matrix.cols));
            written = written.max(matrix.piece_rows() * matrix.encoded_row_bytes());
            let strips = if matrix.has_strips { COMBINED_BYTES } else { 0 };
            shared = shared.max(strips + matrix.scales.map_or(0, |_| WINDOW_BYTES));
        }
        // A worker answers for half of what they hold together, so two cover it.
        Load { held: source + 2 * written + shared / 2, written }
    }

    pub fn encoded_row_bytes(&self) -> usize {
        self.to.row_bytes(self.padded_cols)
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let piece =
            |first| Piece { matrix: self, rows: first..self.rows.min(first + self.piece_rows()) };
        (0..self.rows).step_by(self.piece_rows()).map(piece)
    }

    /// Its size once it has been read, with any scales that lay apart.
    pub fn bytes(&self) -> u64 {
        self.rows as u64 * self.from.row_bytes(self.cols) as u64
    }

    /// The rows in a piece: whole panels, and whole heads, turns or strips where it has those. A
    /// matrix that is stored transposed has no row until all of it is read.
    pub fn piece_rows(&self) -> usize {
        if self.form.is_transposed {
            return self.rows;
        }
        let head = self.paired_head.or(self.partner.map(|(_, turn)| turn));
        let head = head.unwrap_or(if self.has_strips { strip_len(self.to) } else { 1 });
        let unit = self.latent.as_ref().map_or(lcm(head, PANEL_ROWS), |it| it.least_rows());
        let unit = unit * self.partner.map_or(1, |_| 2);
        let row_bytes = self.from.row_bytes(self.cols).max(self.encoded_row_bytes());
        ((PIECE_BYTES / row_bytes / unit).max(1) * unit).min(self.rows.next_multiple_of(unit))
    }
}

/// Some rows of a matrix.
pub(super) struct Piece<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
}
