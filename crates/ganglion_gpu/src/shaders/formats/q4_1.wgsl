fn decode(place: Place, run: u32) -> Run {
    return Run(nibbles(place, 4u, 0u), vec2(float16(place, 0u, 0u)), vec2(-float16(place, 0u, 1u)));
}
