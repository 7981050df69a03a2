// What every shader shares. `Job` has these fields, and then those of its kernel's settings:
//
// first_group  The number of the first workgroup, since a dispatch may be cut into several.
// list         Where the kernel's list starts in `lists`.
// count        How many rows or routes there are.
// tiles        Where the routes' tiles are, if they have been sorted.
// tile_rows    The most rows in a tile.

const NONE = 0xffffffffu;
// A run is this many neighbouring activations, or weights of one row.
const RUN = 32u;

// A run of activations as signed bytes, with the sum of each half.
struct Rounded {
    low: vec4<u32>,
    high: vec4<u32>,
    sums: vec2<f32>,
    scale: f32,
}

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read> lists: array<u32>;
// Floats and indices. As floats, small indices would be flushed to zero.
@group(0) @binding(2) var<storage, read_write> words: array<u32>;
@group(0) @binding(3) var<storage, read_write> rounded: array<Rounded>;

fn load(at: u32) -> f32 {
    return bitcast<f32>(words[at]);
}

// A value of a vector that a model may lack.
fn load_or(vector: u32, index: u32, otherwise: f32) -> f32 {
    if vector == NONE {
        return otherwise;
    }
    return load(vector + index);
}

fn store(at: u32, value: f32) {
    words[at] = bitcast<u32>(value);
}

fn listed(index: u32) -> u32 {
    return lists[job.list + index];
}

fn group_of(thread: Thread) -> u32 {
    return job.first_group + thread.group.x;
}

fn div_ceil(len: u32, unit: u32) -> u32 {
    return (len + unit - 1u) / unit;
}

// WGSL leaves an overflow undefined.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(select(-x, 80.0, x < -80.0)));
}

// The larger magnitude. Unlike `max`, this keeps a NaN, so that it reaches the results.
fn larger(a: f32, b: f32) -> f32 {
    return bitcast<f32>(max(bitcast<u32>(a) & 0x7fffffffu, bitcast<u32>(b) & 0x7fffffffu));
}

// Rounds a run of `len` floats to eight bits.
fn round_run(source: u32, len: u32) -> Rounded {
    var quads: array<vec4<f32>, 8>;
    var largest = 0.0;
    for (var index = 0u; index < RUN; index++) {
        if index < len {
            let value = load(source + index);
            quads[index / 4u][index % 4u] = value;
            largest = larger(largest, value);
        }
    }
    var out: Rounded;
    out.scale = largest / 127.0;
    let factor = 127.0 / max(largest, 1e-30);
    for (var quad = 0u; quad < 4u; quad++) {
        let low = round(quads[quad] * factor);
        let high = round(quads[quad + 4u] * factor);
        out.low[quad] = pack4xI8(vec4<i32>(low));
        out.high[quad] = pack4xI8(vec4<i32>(high));
        out.sums += vec2(dot(low, vec4(1.0)), dot(high, vec4(1.0)));
    }
    return out;
}
