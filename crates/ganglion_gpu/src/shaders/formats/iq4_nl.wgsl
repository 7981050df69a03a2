fn decode(place: Place, run: u32) -> Run {
    return centred(looked_up(nibbles(place, 2u, 0u), IQ4_LEVELS), vec2(float16(place, 0u, 0u)), 0.0);
}
