fn decode(place: Place, run: u32) -> Run {
    let codes = with_bits(nibbles(place, 8u, 0u), word(place, 4u, 0u), 4u);
    return Run(codes, vec2(float16(place, 0u, 0u)), vec2(-float16(place, 0u, 1u)));
}
