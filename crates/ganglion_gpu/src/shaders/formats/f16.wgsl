fn weight(place: Place, index: u32) -> f32 {
    return float16(place, 0u, index);
}
