//! The arrays of a recording, and its header.

use serde::{Deserialize, Serialize};

use super::{CacheTuning, npy::Dtype};

pub(super) const NAME: &str = "ganglion recording";
pub(super) const VERSION: u64 = 2;

/// The JSON in [`Column::Header`].
#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub format: String,
    pub version: u64,
    pub model: String,
    pub hidden: usize,
    pub output_bytes: u64,
    pub first_cache_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "tactics")]
    pub tuning: Option<CacheTuning>,
}

macro_rules! columns {
    ($($column:ident $name:literal $dtype:ident,)*) => {
        /// One flat array of the archive.
        #[derive(Clone, Copy)]
        pub(super) enum Column {
            $($column,)*
        }

        /// Each column's name and type, in the order of [`Column`].
        pub(super) const COLUMNS: &[(&str, Dtype)] = &[$(($name, Dtype::$dtype),)*];
    };
}

columns! {
    Header "header" U8,
    LayerExperts "layer_experts" I64,
    LayerActive "layer_active" I64,
    LayerFixedBytes "layer_fixed_bytes" I64,
    ClusterLayer "cluster_layer" I64,
    ClusterExpert "cluster_expert" I64,
    ClusterBytes "cluster_bytes" I64,
    ClusterSlotBytes "cluster_slot_bytes" I64,
    ClusterClass "cluster_class" I64,
    StepDecode "step_decode" BOOL,
    StepCacheBytes "step_cache_bytes" I64,
    StepRows "step_row_offsets" I64,
    StepRecords "step_record_offsets" I64,
    RowSequence "row_sequence" U32,
    RowPosition "row_position" U32,
    RowToken "row_token" I64,
    RecordChoices "record_choice_offsets" I64,
    RecordNextScores "record_next_score_offsets" I64,
    RecordScores "record_score_offsets" I64,
    RecordInputs "record_input_offsets" I64,
    ChoiceRow "choice_row" U32,
    ChoiceExpert "choice_expert" U32,
    ChoiceWeight "choice_weight" F32,
    NextScores "next_scores" F32,
    Scores "scores" F32,
    Inputs "inputs" F32,
    LayerBundleBytes "layer_bundle_bytes" I64,
    LayerGateBytes "layer_gate_bytes" I64,
    ClusterNeurons "cluster_neurons" I64,
    FirstHeats "first_heats" F32,
    ReadSizes "read_sizes" U64,
    ReadRates "read_rates" U64,
    StepColdShare "step_cold_share" F32,
    RecordMasks "record_mask_offsets" I64,
    Predicted "predicted" U64,
    Open "open" U64,
}

/// How many of the columns a file of `version` has. Each version adds its own at the end.
pub(super) fn column_count(version: u64) -> usize {
    match version {
        1 => Column::LayerBundleBytes as usize,
        _ => COLUMNS.len(),
    }
}

/// Pairs of an offset array and a column that it indexes, as in a compressed sparse row layout.
pub(super) const STEP_OFFSETS: [(Column, Column); 2] =
    [(Column::StepRows, Column::RowToken), (Column::StepRecords, Column::RecordChoices)];
pub(super) const RECORD_OFFSETS: [(Column, Column); 5] = [
    (Column::RecordChoices, Column::ChoiceRow),
    (Column::RecordNextScores, Column::NextScores),
    (Column::RecordScores, Column::Scores),
    (Column::RecordInputs, Column::Inputs),
    (Column::RecordMasks, Column::Predicted),
];

/// Stands for a token or a cache size that is not known.
pub(super) const UNKNOWN: i64 = -1;
