fn weight(place: Place, index: u32) -> f32 {
    return bitcast<f32>(word(place, 0u, index));
}
