fn decode(place: Place, run: u32) -> Run {
    return with_k_scales(nibbles(place, 16u, run), place, run);
}
