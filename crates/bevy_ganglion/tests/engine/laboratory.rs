//! What a researcher uses: a router of their own, its quality, its spans, and the engine's world.

use bevy_ganglion::{ErrorKind, lab::prelude::*};

use crate::support::Cache;

const MIXTURE: &str = "tiny-granite";

fn text() -> Vec<u32> {
    (0..48).map(|position| 10 + position * 7 % 200).collect()
}

/// Exact for a prompt, and only the best expert for a reply.
fn lazy_replies(pass: Pass, tracer: Res<Tracer>, mut prediction: ResMut<Prediction>) {
    let _span = tracer.span("my own span");
    for row in 0..pass.rows() {
        let kept = pass.choices(row).take(if pass.is_decode() { 1 } else { usize::MAX });
        kept.for_each(|(expert, weight)| prediction.choose(row, expert, weight));
    }
}

fn lazy() -> Policy {
    Policy::new("lazy", |app| _ = app.replace(Stage::Predict, lazy_replies))
}

#[test]
fn quality_shows_what_a_router_does_to_replies_though_a_batch_would_hide_it() {
    let cache = Cache::new();
    let builder = cache.builder(MIXTURE).policy(lazy());
    let (mut exact, text) = (builder.exact().build().unwrap(), text());
    let mut reference = Reference::new(&mut exact, [text.clone()]).unwrap();
    let same = reference.compare_by_token(&mut exact).unwrap();
    assert_eq!((same.scored_tokens, same.kl_divergence, same.top1_agreement), (23, 0.0, 1.0));

    let mut engine = builder.build().unwrap();
    let quality = reference.compare(&mut engine).unwrap();
    let chances = |engine: &mut Engine| -> Vec<f64> {
        let rows = engine.score(&text[..47], 24).unwrap().map(Result::unwrap);
        let weights = rows.map(|it| it.values().iter().map(|&it| f64::from(it).exp()).collect());
        let normalized =
            |row: Vec<f64>| row.iter().map(|it| it / row.iter().sum::<f64>()).collect::<Vec<_>>();
        weights.flat_map(normalized).collect()
    };
    let pairs = chances(&mut exact).into_iter().zip(chances(&mut engine));
    let expected = pairs.map(|(p, q)| p * (p / q).ln()).sum::<f64>() / 23.0;
    assert!(expected > 1e-4 && (quality.kl_divergence - expected).abs() < 1e-9, "{quality:?}");
}

#[test]
fn a_router_has_spans_and_is_refused_by_a_replay_and_beside_sticky_routing() {
    let cache = Cache::new();
    let (path, builder) = (cache.path("run.npz"), || cache.builder(MIXTURE).policy(lazy()));
    let engine = builder().trace(Bytes::mib(1)).record(&path).build().unwrap();
    engine.ask(Request::tokens(text()).max_tokens(4)).unwrap();
    engine.finish_recording().unwrap();
    let mut trace = Vec::new();
    engine.trace().unwrap().write_chrome(&mut trace).unwrap();
    let trace = String::from_utf8(trace).unwrap();
    assert!(trace.contains("\"lazy_replies\"") && trace.contains("\"my own span\""));

    let replay = Recording::open(path).unwrap().replay(&lazy(), None, &Device::default());
    for error in [replay.unwrap_err(), builder().routing(Routing::STICKY).build().unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("lazy replaces `Stage::Predict`"), "{error}");
    }
}

#[test]
fn an_inspection_reads_the_world_and_one_that_panics_leaves_the_engine_running() {
    let cache = Cache::new();
    let engine = cache.builder(MIXTURE).preload().build().unwrap();
    let failed = engine.inspect::<(), _>(|| panic!("on fire")).wait().unwrap_err();
    assert!(failed.to_string().contains("on fire"), "{failed}");
    engine.ask(Request::tokens(text()).max_tokens(4)).unwrap();

    let check = |clusters: Query<(&NeuronCluster, &Residency)>,
                 segments: Query<&Segment>,
                 requests: Query<&IoRequest>,
                 cpu: Single<&XpuQueue>,
                 counters: Single<&Counters>| {
        let cached = clusters.iter().filter(|(_, residency)| residency.place() == Place::Hot);
        let hot = segments.iter().filter(|segment| segment.kind() == SegmentKind::Hot);
        assert_eq!(cached.map(|it| it.0.bytes()).sum::<u64>(), hot.map(Segment::used).sum::<u64>());
        assert!(requests.iter().any(|request| !request.time_in_flight().is_zero()));
        assert!(counters.hits > 0 && !cpu.busy(Placement::Dense).is_zero());
        clusters.count()
    };
    let clusters: usize = engine.inspect(check).wait().unwrap();
    assert_eq!(clusters, cache.builder(MIXTURE).inspect().unwrap().clusters);
}
