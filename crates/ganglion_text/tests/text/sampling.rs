use ganglion_text::{Sampler, Sampling, SamplingError, token_probability};
use proptest::prelude::*;

use crate::fixtures::{parse, typed};

fn uncut() -> Sampling {
    Sampling::default().with_temperature(1.0).with_top_k(0).with_top_p(1.0)
}

fn sample(settings: Sampling, logits: &[f32]) -> Result<u32, SamplingError> {
    Sampler::new(settings).sample(Default::default(), logits, &[])
}

fn wavy(len: usize) -> Vec<f32> {
    (0..len).map(|token| 3.0 * (token as f32).sin()).collect()
}

#[test]
fn tokens_are_drawn_with_the_probabilities_of_transformers() {
    const DRAWS: usize = 8000;
    let fixture = parse(include_str!("../fixtures/sampling.json"));
    let (logits, recent): (Vec<f32>, Vec<u32>) =
        (typed(&fixture["logits"]), typed(&fixture["recent"]));
    // Every position ends in the same recent tokens; the earlier ones are outside the window.
    let history: Vec<u32> = (0..100).cycle().take(DRAWS).chain(recent.iter().copied()).collect();
    for case in fixture["cases"].as_array().unwrap() {
        let (temperature, top_k, top_p, min_p, penalty) = typed(&case["settings"]);
        let settings =
            Sampling::default().with_temperature(temperature).with_top_k(top_k).with_top_p(top_p);
        let settings = settings.with_min_p(min_p).with_repetition_penalty(penalty);
        let mut sampler = Sampler::new(settings.with_repetition_window(recent.len()));
        let mut counts = vec![0.0; logits.len()];
        for start in 0..DRAWS {
            counts[sampler.sample(Default::default(), &logits, &history[start..]).unwrap()
                as usize] += 1.0;
        }
        for (count, probability) in
            counts.into_iter().zip(typed::<Vec<f64>>(&case["probabilities"]))
        {
            let expected = probability * DRAWS as f64;
            let allowed = if expected == 0.0 { 0.0 } else { 4.0 * expected.sqrt() + 2.0 };
            assert!(
                (count - expected).abs() <= allowed,
                "{settings:?}: {count} draws, not {expected}"
            );
        }
    }
}

#[test]
fn the_seed_and_the_position_decide_and_earlier_calls_do_not() {
    let (logits, history) = (wavy(500), [0; 64]);
    let draw = |sampler: &mut Sampler, position: usize| {
        sampler.sample(Default::default(), &logits, &history[..position]).unwrap()
    };
    let mut sampler = Sampler::new(Sampling::default());
    let forwards: Vec<_> = (0..64).map(|position| draw(&mut sampler, position)).collect();
    assert!((0..64).rev().all(|position| draw(&mut sampler, position) == forwards[position]));

    let mut other = Sampler::new(Sampling::default().with_seed(1));
    assert!(
        (0..64).filter(|&position| draw(&mut other, position) == forwards[position]).count() < 10
    );
}

#[test]
fn a_draft_with_similar_logits_mostly_agrees() {
    let target = wavy(200);
    let draft: Vec<_> =
        (target.iter().zip(0u8..)).map(|(logit, n)| logit + 0.05 * f32::from(n % 3)).collect();
    let agrees = |&seed: &u64| {
        sample(uncut().with_seed(seed), &target) == sample(uncut().with_seed(seed), &draft)
    };
    assert!((0..300).filter(agrees).count() > 270);
}

#[test]
fn invalid_logits_are_an_error_wherever_they_are() {
    for settings in [Sampling::greedy(), Sampling::default(), uncut()] {
        for (at, value) in [(0, f32::NAN), (1500, f32::NAN), (2050, f32::NAN), (7, f32::INFINITY)] {
            let mut logits = wavy(2051);
            logits[at] = value;
            let result = sample(settings, &logits);
            assert!(
                matches!(result, Err(SamplingError::InvalidLogit { token, .. }) if token as usize == at)
            );
        }
        assert_eq!(sample(settings, &[]), Err(SamplingError::NoCandidate));
        assert_eq!(sample(settings, &[f32::NEG_INFINITY; 40]), Err(SamplingError::NoCandidate));
    }
}

#[test]
fn a_masked_token_is_never_drawn() {
    let mut logits = [f32::NEG_INFINITY; 100];
    logits[77] = -1e30;
    for settings in [Sampling::default(), uncut(), uncut().with_top_p(0.0), uncut().with_min_p(1.0)]
    {
        for temperature in [1e-40, 1e-30, 1.0, f32::MAX] {
            assert_eq!(sample(settings.with_temperature(temperature), &logits), Ok(77));
        }
    }
}

#[test]
fn a_setting_out_of_range_is_named() {
    for (settings, name) in [
        (uncut().with_temperature(-1.0), "temperature is -1"),
        (uncut().with_temperature(f32::INFINITY), "temperature is inf"),
        (uncut().with_top_p(1.5), "top_p is 1.5"),
        (uncut().with_min_p(f32::NAN), "min_p is NaN"),
        (uncut().with_repetition_penalty(0.0), "repetition_penalty is 0"),
    ] {
        assert!(settings.validate().unwrap_err().to_string().starts_with(name), "{name}");
        assert!(sample(settings, &[0.0]).is_err());
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn greedy_takes_the_first_maximum(logits in prop::collection::vec(-900i16..900, 1..3000)) {
        let expected = logits.iter().position(|logit| Some(logit) == logits.iter().max()).unwrap() as u32;
        let logits: Vec<_> = logits.into_iter().map(f32::from).collect();
        prop_assert_eq!(sample(Sampling::greedy(), &logits), Ok(expected));
        prop_assert_eq!(sample(uncut().with_top_k(1), &logits), Ok(expected));
    }

    #[test]
    fn a_probability_is_the_softmax(logits in prop::collection::vec(-30f32..30.0, 1..300)) {
        let weight = |logit: &f32| f64::from(*logit).exp();
        let expected = weight(&logits[0]) / logits.iter().map(weight).sum::<f64>();
        prop_assert!((f64::from(token_probability(&logits, 0)) / expected - 1.0).abs() < 1e-4);
    }
}
