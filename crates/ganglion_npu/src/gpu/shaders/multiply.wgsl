// A matrix in panels, times some rows. A workgroup has one panel and a tile of rows. Each of its
// lanes has one of the panel's rows, so that neighbouring threads read neighbouring words.
//
// A format supplies `BLOCK_LEN`, `BLOCK_BYTES`, `load_run` and, through its kind, `dot_run`.

const LANES = 16u;
// How many threads share a lane's runs.
const PARTS = 4u;
const TILE = 8u;

@group(1) @binding(0) var<storage, read> weights: array<u32>;

var<workgroup> partial: array<array<f32, TILE>, LANES * PARTS>;

// One row's part of a block: where the block's panel starts, in bytes, and the row's lane.
struct Place {
    block: u32,
    lane: u32,
}

// Unit `index` of the field that would start at byte `field` of a lone block, for units of 4, 2 and 1 bytes.
fn word(place: Place, field: u32, index: u32) -> u32 {
    return weights[(place.block + LANES * field) / 4u + LANES * index + place.lane];
}

fn pair(place: Place, field: u32, index: u32) -> u32 {
    let at = place.block + LANES * field + 2u * (LANES * index + place.lane);
    return extractBits(weights[at / 4u], 8u * (at % 4u), 16u);
}

fn byte(place: Place, field: u32, index: u32) -> u32 {
    let at = place.block + LANES * (field + index) + place.lane;
    return extractBits(weights[at / 4u], 8u * (at % 4u), 8u);
}

// Scales are often subnormal, and a device's own conversion may flush those to zero.
fn float16(place: Place, field: u32, index: u32) -> f32 {
    let bits = pair(place, field, index);
    let normal = bitcast<f32>(((bits & 0x7fffu) << 13u) + (112u << 23u));
    let magnitude = select(normal, f32(bits & 0x3ffu) / 16777216.0, (bits & 0x7c00u) == 0u);
    return select(magnitude, -magnitude, bits >= 0x8000u);
}

@compute @workgroup_size(LANES, PARTS)
fn multiply(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_id) local: vec3<u32>) {
    let block_bytes = LANES * BLOCK_BYTES;
    let panel = job.matrix_at + group.x * (job.cols / BLOCK_LEN) * block_bytes;
    let first = group.y * TILE;
    let count = min(TILE, job.row_count - first);

    var sums: array<f32, TILE>;
    for (var run = local.y; run < run_count(); run += PARTS) {
        let place = Place(panel + run * RUN / BLOCK_LEN * block_bytes, local.x);
        let own = load_run(place, run * RUN % BLOCK_LEN / RUN, min(RUN, job.cols - run * RUN));
        for (var index = 0u; index < count; index++) {
            sums[index] += dot_run(own, row_at(first + index), run);
        }
    }
    partial[local.y * LANES + local.x] = sums;
    workgroupBarrier();

    let output = group.x * LANES + local.x;
    for (var index = local.y; index < count && output < job.outputs; index += PARTS) {
        let at = job.output_at + row_at(first + index) * job.outputs + output;
        var sum = select(0.0, floats[at], job.accumulate != 0u);
        for (var part = 0u; part < PARTS; part++) {
            sum += partial[part * LANES + local.x][index];
        }
        floats[at] = sum;
    }
}
