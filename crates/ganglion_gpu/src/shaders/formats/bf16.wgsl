fn weight(place: Place, index: u32) -> f32 {
    return bitcast<f32>(pair(place, 0u, index) << 16u);
}
