fn group_scale(place: Place, group: u32) -> f32 {
    let low = extractBits(byte(place, 96u, group % 8u), 4u * (group / 8u), 4u);
    let high = extractBits(byte(place, 96u, 8u + group % 4u), 2u * (group / 4u), 2u);
    return f32(low | (high << 4u)) - 32.0;
}

fn decode(place: Place, run: u32) -> Run {
    let codes = with_bits(with_pairs(Codes(), place, 32u, run, 0u), word(place, 0u, run), 2u);
    let scales = vec2(group_scale(place, 2u * run), group_scale(place, 2u * run + 1u));
    return centred(codes, scales * float16(place, 108u, 0u), 4.0);
}
