// Twice the floats with a sign, two bits of exponent and one of mantissa.
const FP4_LEVELS = vec4(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);

fn decode(place: Place, run: u32) -> Run {
    let scale = 0.5 * bitcast<f32>(byte(place, 0u, 0u) << 23u);
    return centred(looked_up(nibbles(place, 1u, 0u), FP4_LEVELS), vec2(scale), 0.0);
}
