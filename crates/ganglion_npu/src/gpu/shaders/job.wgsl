// What every shader shares. A run is 32 neighbouring activations, or weights of one row.

const RUN = 32u;

// `Dispatch` in job.rs has these fields. Places are counted in the elements of their buffer.
struct Dispatch {
    // The rows of the job that are computed.
    rows: array<vec4<u32>, 8>,
    row_count: u32,
    // The length of an input row, and of an output row.
    cols: u32,
    outputs: u32,
    // Where the inputs are in `floats` and in `rounded`, and the outputs in `floats`.
    input_at: u32,
    rounded_at: u32,
    output_at: u32,
    // Whether a product is added to what is there.
    accumulate: u32,
    // Where a matrix is in `weights`, in bytes.
    matrix_at: u32,
    // Where a cluster's up products are, and its scales with the distance between their rows.
    up_at: u32,
    scales_at: u32,
    scales_stride: u32,
    activation: u32,
    threshold: f32,
}

// A run of activations as signed bytes, with the sum of each half.
struct Rounded {
    codes: array<u32, 8>,
    sums: vec2<f32>,
    scale: f32,
}

@group(0) @binding(0) var<uniform> job: Dispatch;
@group(0) @binding(1) var<storage, read_write> floats: array<f32>;
@group(0) @binding(2) var<storage, read_write> rounded: array<Rounded>;

fn row_at(index: u32) -> u32 {
    return job.rows[index / 4u][index % 4u];
}

fn run_count() -> u32 {
    return (job.cols + RUN - 1u) / RUN;
}
