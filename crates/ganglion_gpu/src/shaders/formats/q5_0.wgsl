fn decode(place: Place, run: u32) -> Run {
    let codes = with_bits(nibbles(place, 6u, 0u), word(place, 2u, 0u), 4u);
    return centred(codes, vec2(float16(place, 0u, 0u)), 16.0);
}
