fn decode(place: Place, run: u32) -> Run {
    let codes = with_pairs(nibbles(place, 0u, run), place, 128u, run, 4u);
    let own = vec2(byte(place, 192u, 2u * run), byte(place, 192u, 2u * run + 1u));
    let scales = vec2<f32>(own ^ vec2(128u)) - 128.0;
    return centred(codes, scales * float16(place, 208u, 0u), 32.0);
}
