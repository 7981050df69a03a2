// Quantized formats, as docs/formats.md lays them out. Each supplies `decode`, which gives one of a block's runs.

alias Codes = array<u32, 8>;

// A weight is `scale * code - minimum`, with those of its half of the run. Codes are signed bytes.
struct Run {
    codes: Codes,
    scales: vec2<f32>,
    minima: vec2<f32>,
}

fn load_run(place: Place, run: u32, len: u32) -> Run {
    return decode(place, run);
}

fn dot_run(own: Run, row: u32, col: u32, len: u32) -> f32 {
    let input = rounded[job.rounded + (row * job.cols + col) / RUN];
    let low = dot4I8Packed(own.codes[0], input.low.x) + dot4I8Packed(own.codes[1], input.low.y)
        + dot4I8Packed(own.codes[2], input.low.z) + dot4I8Packed(own.codes[3], input.low.w);
    let high = dot4I8Packed(own.codes[4], input.high.x) + dot4I8Packed(own.codes[5], input.high.y)
        + dot4I8Packed(own.codes[6], input.high.z) + dot4I8Packed(own.codes[7], input.high.w);
    return input.scale * (dot(own.scales, vec2<f32>(vec2(low, high))) - dot(own.minima, input.sums));
}

// Codes that count from `-zero`.
fn centred(codes: Codes, scales: vec2<f32>, zero: f32) -> Run {
    return Run(codes, scales, zero * scales);
}

fn nibbles(place: Place, field: u32, run: u32) -> Codes {
    var codes: Codes;
    for (var quad = 0u; quad < 4u; quad++) {
        let both = word(place, field, 4u * run + quad);
        codes[quad] = both & 0x0f0f0f0fu;
        codes[quad + 4u] = (both >> 4u) & 0x0f0f0f0fu;
    }
    return codes;
}

// Adds two bits to each of the `low` codes, from bit `shift` up.
fn with_pairs(low: Codes, place: Place, field: u32, run: u32, shift: u32) -> Codes {
    var codes = low;
    for (var quad = 0u; quad < 8u; quad++) {
        let bits = word(place, field, 2u * run + quad / 4u) >> (2u * (quad % 4u));
        codes[quad] |= (bits & 0x03030303u) << shift;
    }
    return codes;
}

// Adds bit `shift` to each of the `low` codes.
fn with_bits(low: Codes, bits: u32, shift: u32) -> Codes {
    var codes = low;
    for (var quad = 0u; quad < 8u; quad++) {
        codes[quad] |= ((bits >> quad) & 0x01010101u) << shift;
    }
    return codes;
}

// Replaces each nibble by one of sixteen signed bytes.
fn looked_up(indices: Codes, levels: vec4<u32>) -> Codes {
    var codes = indices;
    for (var quad = 0u; quad < 8u; quad++) {
        let own = unpack4xU8(codes[quad]);
        let words = vec4(levels[own.x / 4u], levels[own.y / 4u], levels[own.z / 4u], levels[own.w / 4u]);
        codes[quad] = pack4xU8(words >> (8u * (own % 4u)));
    }
    return codes;
}

const IQ4_LEVELS = vec4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);

// A run of Q4_K or Q5_K, whose scale and minimum have six bits each.
fn with_k_scales(codes: Codes, place: Place, run: u32) -> Run {
    var own = vec2(byte(place, 4u, run % 4u), byte(place, 4u, run % 4u + 4u));
    if run >= 4u {
        let low = byte(place, 4u, run + 4u);
        own = vec2(low & 15u, low >> 4u) | ((own >> vec2(6u)) << vec2(4u));
    }
    let factors = vec2<f32>(own & vec2(63u)) * vec2(float16(place, 0u, 0u), float16(place, 0u, 1u));
    return Run(codes, factors.xx, factors.yy);
}
