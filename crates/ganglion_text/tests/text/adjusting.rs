//! Penalties, biases and masks, against their definitions.

use ganglion_text::{Adjustments, Logprobs, Sampler, Sampling};
use proptest::prelude::*;

proptest! {
    /// Eighths add up exactly, in whatever order.
    #[test]
    fn adjustments_draw_what_logits_that_are_changed_by_hand_would(
        eighths in prop::collection::vec(-24..24i8, 70),
        history in prop::collection::vec(0..70u32, 0..60),
        (prompt, window) in (0..60usize, 0..60usize),
        (presence, frequency, bias) in (-16..=16i8, -16..=16i8, -16..=16i8),
        mut allowed: [u32; 3],
        (top_k, seed) in (0..4usize, any::<u64>()),
    ) {
        let eighth = |count: i8| f32::from(count) / 8.0;
        let logits: Vec<_> = eighths.into_iter().map(eighth).collect();
        allowed[0] |= 1;
        let by_hand = |(token, &logit): (u32, &f32)| {
            let is_recent = history.iter().rev().take(window).any(|&it| it == token);
            let count = history.iter().skip(prompt).filter(|&&it| it == token).count() as f32;
            let logit = if !is_recent { logit } else if logit < 0.0 { logit * 2.0 } else { logit / 2.0 };
            let logit = logit - count * eighth(frequency) - count.min(1.0) * eighth(presence);
            let is_allowed = allowed[token as usize / 32] >> (token % 32) & 1 == 1;
            let logit = if token == 5 { logit + eighth(bias) } else { logit };
            if is_allowed { logit } else { f32::NEG_INFINITY }
        };
        let expected: Vec<_> = (0..).zip(&logits).map(by_hand).collect();

        let plain = Sampling::default().with_top_k(top_k).with_top_p(0.8).with_seed(seed);
        let settings = plain.with_repetition_penalty(2.0).with_repetition_window(window);
        let settings =
            settings.with_presence_penalty(eighth(presence)).with_frequency_penalty(eighth(frequency));
        let adjustments =
            Adjustments { prompt, bias: &[(5, eighth(bias))], suppressed: &[], allowed: Some(&allowed) };
        prop_assert_eq!(
            Sampler::new(settings).sample(adjustments, &logits, &history),
            Sampler::new(plain).sample(Default::default(), &expected, &history)
        );
    }
}

#[test]
fn log_probabilities_are_of_the_whole_row_and_list_no_padding() {
    let logits = [0.1f32, 0.3, 0.2, 0.4].map(|probability| probability.ln() + 7.0);
    let Logprobs { chosen, top, .. } = Logprobs::of(&logits, 3, 0, 20);
    let rounded = |log: f32| (log.exp() * 1e4).round();
    assert_eq!(rounded(chosen), 1000.0);
    let top: Vec<_> = top.into_iter().map(|(token, log)| (token, rounded(log))).collect();
    assert_eq!(top, [(1, 3000.0), (2, 2000.0), (0, 1000.0)]);
}
