// Reading a matrix in panels, as docs/formats.md lays them out.

// The number of rows in a panel.
const LANES = 16u;

@group(1) @binding(0) var<storage, read> weights: array<u32>;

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
