//! What `transformers` computed for a tiny model.

use safetensors::SafeTensors;

use crate::asset;

/// One of the `expected.safetensors` files in `assets/`.
pub struct Expected {
    /// The input.
    pub tokens: Vec<u32>,
    /// The logits of its last positions, or of all, row after row.
    pub logits: Vec<f32>,
    /// The greedy tokens after the first [`Self::PROMPT`] of the input, if the file has them.
    pub greedy: Vec<u32>,
}

impl Expected {
    /// The length of the prompt that `greedy` continues.
    pub const PROMPT: usize = 16;

    /// Reads the file at `name` in `assets/`.
    pub fn read(name: &str) -> Self {
        let file = std::fs::read(asset(name)).unwrap();
        let file = SafeTensors::deserialize(&file).unwrap();
        let words = |name| -> Vec<u32> {
            let bytes = file.tensor(name).map_or(&[][..], |tensor| tensor.data());
            bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
        };
        Self {
            tokens: words("tokens"),
            logits: words("logits").into_iter().map(f32::from_bits).collect(),
            greedy: words("greedy"),
        }
    }

    /// The root mean square of the error in `rows` of logits, over that of the logits themselves.
    pub fn relative_error(&self, rows: &[Vec<f32>]) -> f32 {
        assert_eq!(rows.len(), self.tokens.len());
        let all = rows.concat();
        let pairs = all[all.len() - self.logits.len()..].iter().zip(&self.logits);
        let error: f32 = pairs.map(|(got, expected)| (got - expected).powi(2)).sum();
        (error / self.logits.iter().map(|logit| logit * logit).sum::<f32>()).sqrt()
    }
}
