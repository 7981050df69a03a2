fn decode(place: Place, run: u32) -> Run {
    let own = vec2(byte(place, 0u, 2u * run), byte(place, 0u, 2u * run + 1u));
    let scales = vec2<f32>(own & vec2(15u)) * float16(place, 80u, 0u);
    let minima = vec2<f32>(own >> vec2(4u)) * float16(place, 80u, 1u);
    return Run(with_pairs(Codes(), place, 16u, run, 0u), scales, minima);
}
