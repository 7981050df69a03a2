//! Whatever becomes of the accelerator, the CPU finishes the reply and the user hears of it once.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
    time::Duration,
};

use ganglion_npu::{Error, Provider};
use ganglion_runtime::{
    Executor::{Pool, SingleThreaded},
    Task,
};
use ganglion_tests::{greedy, run, score};

use super::{CONTEXT, Failure, Mock, accelerated, on_the_cpu, prompt, tiny, use_mock};

#[test]
fn a_failure_in_mid_reply_loses_no_token_and_warns_once() {
    let failures =
        [(Failure::Error, "overheated"), (Failure::Panic, "fire"), (Failure::NotFinite, "finite")];
    for name in ["tiny-llama", "tiny-granite", "tiny-turbosparse"] {
        let model = tiny(name);
        let expected = on_the_cpu(&model, 16).tokens;
        let start = |failure, (executor, cache)| {
            let (mut config, _) = accelerated(&model, 0.5, cache);
            (config.dense.share, config.executor) = (Some(1.0), executor);
            let (tally, notices) = (use_mock(&mut config, failure), config.notices.clone());
            let (runtime, heard) = (model.start(config), Arc::new(Mutex::new(Vec::new())));
            let own = Arc::clone(&heard);
            notices.listen(move |warning| own.lock().unwrap().push(warning.to_owned()));
            (runtime, tally, heard)
        };
        let (mut runtime, tally, _) = start(None, (Pool, 1.0));
        let first = tally.calls.load(SeqCst);
        run(&mut runtime, &prompt(20), Task::Generate(greedy(16))).unwrap();
        let last = tally.calls.load(SeqCst) - 1;

        // In the prompt, in the middle, and in the last layer of the last token.
        for (case, call) in [first, first.midpoint(last), last].into_iter().enumerate() {
            for (failure, cause) in failures {
                let setting = [(Pool, 0.8), (SingleThreaded, 0.3), (Pool, 1.0)][case];
                let (mut runtime, tally, heard) = start(Some((failure, call)), setting);
                let outcome = run(&mut runtime, &prompt(20), Task::Generate(greedy(16))).unwrap();
                let (heard, case) =
                    (heard.lock().unwrap(), format!("{name}: {failure:?} at {call}"));
                assert_eq!(outcome.tokens, expected, "{case}");
                assert!(matches!(&heard[..], [only] if only.contains(cause)), "{case}: {heard:?}");
                assert_eq!(tally.neurons.load(SeqCst), 0, "{case}");
            }
        }
    }
}

#[test]
fn a_call_that_never_returns_loses_no_token_and_holds_up_no_slot() {
    let model = tiny("tiny-granite");
    let expected = on_the_cpu(&model, 16).tokens;
    let (mut config, tally) = accelerated(&model, 0.3, 0.6);
    config.dense.share = Some(1.0);
    let mut runtime = model.start(config);
    let loads = tally.calls.load(SeqCst);
    run(&mut runtime, &prompt(20), Task::Generate(greedy(1))).unwrap();
    assert!(tally.streamed.load(SeqCst) > 0);

    // In a load, and in a prompt's first call, which streams a cluster.
    for (call, timeout) in [(0, 100), (loads, 1000)] {
        let (mut config, _) = accelerated(&model, 0.3, 0.6);
        (config.dense.share, config.dense.timeout) = (Some(1.0), Duration::from_millis(timeout));
        use_mock(&mut config, Some((Failure::Hang, call)));
        let status = Arc::clone(&config.dense.status);
        let mut runtime = model.start(config);
        assert_eq!(
            run(&mut runtime, &prompt(20), Task::Generate(greedy(16))).unwrap().tokens,
            expected
        );
        assert!(status.warning().unwrap().contains("did not answer"));
        // That takes every slot back.
        runtime.suspend();
        runtime.resume();
        assert_eq!(
            run(&mut runtime, &prompt(20), Task::Generate(greedy(16))).unwrap().tokens,
            expected
        );
    }
}

#[test]
fn the_cache_gets_the_memory_of_an_accelerator_that_has_failed() {
    let model = tiny("tiny-llama");
    let reads = |failure| {
        let (mut config, _) = accelerated(&model, 0.5, 0.0);
        use_mock(&mut config, failure);
        config.dense.share = Some(1.0);
        let plan = config.plan.clone();
        let mut runtime = model.start(config);
        run(&mut runtime, &prompt(8), Task::Generate(greedy(32))).unwrap();
        runtime.set_plan(plan);
        let decode = run(&mut runtime, &prompt(9), Task::Generate(greedy(8))).unwrap().usage.decode;
        // Each token's embedding is read in any case.
        decode.reads - 7
    };
    assert!(reads(None) > 0);
    assert_eq!(reads(Some((Failure::Error, 30))), 0);
}

#[test]
fn an_accelerator_that_never_starts_warns_once_and_changes_no_bit() {
    let model = tiny("tiny-granite");
    let expected = score(&mut model.start_with(CONTEXT, 1.0), &prompt(24)).bits();
    let config = |sessions| accelerated(&model, sessions, 0.5).0;
    let (mut missing, mut refusing, cramped) = (config(1.0), config(1.0), config(0.01));
    missing.dense.backend = Some(Arc::new(|_| Err(Error::Library("it is not there".into()))));
    use_mock(&mut refusing, Some((Failure::Error, 2)));

    for (config, cause) in [(missing, "not there"), (refusing, "overheated"), (cramped, "no room")]
    {
        let mut runtime = model.start(config);
        let warnings = runtime.notices().iter().filter(|it| it.starts_with("the CPU takes"));
        let warnings: Vec<_> = warnings.collect();
        assert!(matches!(warnings[..], [only] if only.contains(cause)), "{warnings:?}");
        assert!(score(&mut runtime, &prompt(24)).bits() == expected, "{cause}");
    }
}

#[test]
fn without_the_native_provider_the_librarys_own_kernels_are_used_and_named() {
    let model = tiny("tiny-llama");
    let (mut config, tally) = accelerated(&model, 1.0, 1.0);
    config.plan.dense.as_mut().unwrap().device = ganglion_plan::DenseDevice::Onnx(Provider::Qnn);
    let (own, status) = (Arc::clone(&tally), Arc::clone(&config.dense.status));
    config.dense.backend = Some(Arc::new(move |provider| match provider {
        Provider::Cpu => Ok(Box::new(Mock::new(&own, None))),
        _ => Err(Error::Provider { provider, cause: "there is no Hexagon".into() }),
    }));
    let runtime = model.start(config);
    let names_both = |notice: &String| notice.contains("a mock") && notice.contains("no Hexagon");
    assert!(runtime.notices().iter().any(names_both), "{:?}", runtime.notices());
    assert_eq!((tally.neurons.load(SeqCst), status.warning()), (768, None));
}
