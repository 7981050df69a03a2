fn decode(place: Place, run: u32) -> Run {
    var codes: Codes;
    for (var quad = 0u; quad < 8u; quad++) {
        codes[quad] = word(place, 2u, quad) ^ 0x80808080u;
    }
    return centred(codes, vec2(float16(place, 0u, 0u)), 0.0);
}
