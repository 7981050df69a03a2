fn decode(place: Place, run: u32) -> Run {
    return centred(nibbles(place, 2u, 0u), vec2(float16(place, 0u, 0u)), 8.0);
}
