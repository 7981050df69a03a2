//! Storage that fails, at each read of a run in turn.

use std::{ops::RangeInclusive, path::Path, slice, sync::Arc};

use ganglion_faults::{EIO, ENODEV, Effect, Faults, READS, strike, stumble, with_faults};
use ganglion_flash::Backend;
use ganglion_model::{GgufFile, ModelFile, Pack, ParseLimit, Quant};
use ganglion_runtime::{Error, Runtime, Task, Update, Verify};
use ganglion_tests::{Model, asset, greedy, run, score, submit};

use crate::sparsity::device;

const PROMPT: [u32; 2] = [7, 300];
const REPLY: usize = 2;

/// How far a run had come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Loading,
    Prefill,
    Decoding,
}

const EVERY_PHASE: [Phase; 3] = [Phase::Loading, Phase::Prefill, Phase::Decoding];

/// A model that streams, and what it says when it is held in memory.
struct Case {
    model: Model,
    policy: &'static str,
    /// Whether the weights that every token needs stream too.
    is_least: bool,
    /// The prompt and the reply.
    tokens: Vec<u32>,
    /// The logits of each of those, as bits.
    logits: Vec<u32>,
}

impl Case {
    fn new(model: Model, policy: &'static str) -> Self {
        let reply = run(&mut model.start_with(32, 1.0), &PROMPT, Task::Generate(greedy(REPLY)));
        let tokens = [&PROMPT[..], &reply.unwrap().tokens].concat();
        let logits = score(&mut model.start_with(32, 1.0), &tokens).bits();
        Self { model, policy, is_least: false, tokens, logits }
    }

    fn dense(policy: &'static str) -> Self {
        Self::new(Model::family("mistral", Quant::Q8_0), policy)
    }

    fn mixture(policy: &'static str) -> Self {
        Self::new(Model::family("mixtral", Quant::Q8_0), policy)
    }

    fn in_place(name: &str, policy: &'static str) -> Self {
        Self::new(Model::in_place(&asset(name)), policy)
    }

    fn sparse() -> Self {
        Self::new(Model::tiny("tiny-turbosparse", Some(Quant::Q4_0)), "by-neuron")
    }

    fn path(&self) -> &Path {
        self.model.file().path().unwrap()
    }

    fn load(&self, file: &dyn ModelFile) -> Result<Runtime, Error> {
        let mut workload = self.model.workload(32);
        workload.threads = 1;
        let mut config = match self.is_least {
            true => self.model.streaming(&workload, 0.0),
            false => self.model.config(&workload, 0.5),
        };
        (config.flash.backend, config.flash.readers) = (Backend::Threads, 2);
        // Neighbouring neurons share their reads, and no time is spent measuring the device.
        config.flash.simulate = device(10_000, 1);
        (config.policy, config.verify) = (self.policy.parse().unwrap(), Verify::EveryRead);
        Runtime::new(file, None, Arc::clone(&self.model.text), config.plan, config.config)
    }

    /// Loads the model into `runtime` and asks it for its reply, of which no token may be wrong.
    fn attempt(&self, runtime: &mut Option<Runtime>) -> Result<(), (Phase, Error)> {
        let loaded = self.load(self.model.file()).map_err(|error| (Phase::Loading, error))?;
        let runtime = runtime.insert(loaded);
        let (updates, _) = submit(runtime, &PROMPT, Task::Generate(greedy(REPLY)));
        while runtime.step() {}
        let (mut phase, mut reply) = (Phase::Prefill, self.tokens[PROMPT.len()..].iter());
        loop {
            match updates.try_recv().unwrap() {
                Update::Token { id, .. } => assert_eq!(Some(&id), reply.next()),
                Update::Failed(error) => return Err((phase, error)),
                _ if reply.len() == 0 => return Ok(()),
                other => panic!("unexpected {other:?}"),
            }
            phase = Phase::Decoding;
        }
    }

    /// Strikes the `reads` from each read in turn. A run fails with an error that has one of the `causes`, or
    /// can do without them, and either way the next request's logits have every bit right.
    /// Returns the phases in which runs failed, in the order of the reads.
    fn sweep(
        &self,
        faults: &Faults,
        reads: fn(usize) -> RangeInclusive<usize>,
        effect: Effect,
        causes: &[&str],
    ) -> Vec<Phase> {
        let mut phases = Vec::new();
        for nth in 0.. {
            let mut runtime = None;
            let rule = strike(READS, reads(nth), effect);
            let (outcome, struck) = faults.inject(rule, || self.attempt(&mut runtime));
            if struck.is_empty() {
                outcome.unwrap();
                break;
            }
            if let Err((phase, error)) = outcome {
                let message = error.to_string();
                assert!(
                    message.contains(self.model.file().name())
                        && causes.iter().any(|cause| message.contains(cause)),
                    "{message}"
                );
                phases.push(phase);
            }
            if let Some(runtime) = &mut runtime {
                assert!(score(runtime, &self.tokens).bits() == self.logits, "after read {nth}");
            }
        }
        phases.dedup();
        phases
    }

    /// Removed storage fails a run in every phase, and one bad read does so at least in `certain`.
    fn sweep_with_each_fault(&self, certain: &[Phase]) {
        with_faults(self.path().parent().unwrap(), |faults| {
            // The list of panel checksums is read through the pack, whose errors have their own words.
            for (effect, causes) in [
                (Effect::Fail(EIO), &["Input/output error"][..]),
                (Effect::Garble, &["do not match their checksum", "panel_checksums.bin fails"]),
            ] {
                // A GGUF file has no checksums.
                if self.model.in_place.is_some() && matches!(effect, Effect::Garble) {
                    continue;
                }
                let phases = self.sweep(faults, |nth| nth..=nth, effect, causes);
                assert!(certain.iter().all(|it| phases.contains(it)), "{effect:?}: {phases:?}");
            }
            let removed = Effect::Fail(ENODEV);
            let advice = ["is connected", "Check the path and its disk"];
            let phases = self.sweep(faults, |nth| nth..=usize::MAX, removed, &advice);
            assert_eq!(phases, EVERY_PHASE);
        });
    }
}

#[test]
fn any_read_of_a_dense_model_may_fail_or_be_garbled_or_be_the_last() {
    Case::dense("no-prefetch").sweep_with_each_fault(&EVERY_PHASE);
}

/// One that lands before it is needed is only made again, and on a busy machine they all may.
#[test]
fn any_read_ahead_may_fail_or_be_garbled_or_be_the_last() {
    Case::dense("default").sweep_with_each_fault(&[Phase::Loading]);
    Case::mixture("default").sweep_with_each_fault(&[Phase::Loading]);
}

#[test]
fn any_read_of_a_mixture_of_experts_may_fail_or_be_garbled_or_be_the_last() {
    Case::mixture("no-prefetch").sweep_with_each_fault(&EVERY_PHASE);
}

#[test]
fn any_read_at_the_least_budget_may_fail_or_be_garbled_or_be_the_last() {
    Case { is_least: true, ..Case::mixture("no-prefetch") }.sweep_with_each_fault(&EVERY_PHASE);
}

#[test]
fn any_read_of_a_sparse_model_may_fail_or_be_garbled_or_be_the_last() {
    Case::sparse().sweep_with_each_fault(&EVERY_PHASE);
}

#[test]
fn any_read_of_a_gguf_file_may_fail_or_be_the_last() {
    Case::in_place("families/mistral.gguf", "no-prefetch").sweep_with_each_fault(&EVERY_PHASE);
    let least = Case { is_least: true, ..Case::in_place("families/mixtral.gguf", "default") };
    least.sweep_with_each_fault(&[Phase::Loading]);
}

#[test]
fn any_read_that_opens_a_gguf_file_may_fail() {
    let path = asset("families/mistral.gguf");
    with_faults(path.parent().unwrap(), |faults| {
        let open =
            || GgufFile::open(slice::from_ref(&path), ParseLimit::NONE)?.unwrap().text_files();
        for nth in 0.. {
            let (outcome, struck) =
                faults.inject(strike(READS, nth..=nth, Effect::Fail(EIO)), open);
            if struck.is_empty() {
                assert!(outcome.is_ok() && nth > 3, "the header and the samples are read");
                break;
            }
            assert!(outcome.unwrap_err().to_string().contains("mistral.gguf"));
        }
    });
}

#[test]
fn any_read_that_opens_a_pack_may_fail_or_be_garbled() {
    let model = Model::family("mistral", Quant::Q8_0);
    let path = model.pack.path().unwrap();
    with_faults(path.parent().unwrap(), |faults| {
        for effect in [Effect::Fail(EIO), Effect::Garble] {
            for nth in 0.. {
                let open = || Pack::open(path)?.text_files();
                let (outcome, struck) = faults.inject(strike(READS, nth..=nth, effect), open);
                match outcome {
                    Ok(files) => assert!(files == model.pack.text_files().unwrap()),
                    Err(error) => assert!(error.to_string().contains("model.pack"), "{error}"),
                }
                if struck.is_empty() {
                    assert!(nth > 3, "the header, the index and the text files are read");
                    break;
                }
            }
        }
    });
}

#[test]
fn reads_that_are_short_interrupted_or_refused_for_now_change_no_bit() {
    for case in
        [Case::dense("default"), Case::sparse(), Case::in_place("tiny-llama.gguf", "default")]
    {
        with_faults(case.path().parent().unwrap(), |faults| {
            let (logits, struck) = faults.inject(stumble(), || {
                let file: Box<dyn ModelFile> = match case.model.in_place {
                    Some(_) => Box::new(
                        GgufFile::open(&[case.path().into()], ParseLimit::NONE).unwrap().unwrap(),
                    ),
                    None => Box::new(Pack::open(case.path()).unwrap()),
                };
                let mut runtime = case.load(&*file).unwrap();
                score(&mut runtime, &case.tokens).bits()
            });
            assert!(logits == case.logits && struck.len() > 30, "{struck:?}");
        });
    }
}
