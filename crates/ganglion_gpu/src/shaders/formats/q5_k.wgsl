fn decode(place: Place, run: u32) -> Run {
    return with_k_scales(with_bits(nibbles(place, 48u, run), word(place, 16u, run), 4u), place, run);
}
