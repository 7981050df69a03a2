fn decode(place: Place, run: u32) -> Run {
    let low = extractBits(byte(place, 2u, 2u + run / 2u), 4u * (run % 2u), 4u);
    let high = extractBits(byte(place, 2u, run / 4u), 2u * (run % 4u), 2u);
    let scale = (f32(low | (high << 4u)) - 32.0) * float16(place, 0u, 0u);
    return centred(looked_up(nibbles(place, 8u, run), IQ4_LEVELS), vec2(scale), 0.0);
}
