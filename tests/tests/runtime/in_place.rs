//! A GGUF file that runs where it lies gives the bits of its pack, or fails.

use std::{
    fs::{self, File, FileTimes},
    path::Path,
};

use ganglion_kernels::Format;
use ganglion_model::{ClusterLayout, GgufFile, ParseLimit};
use ganglion_runtime::{Error, Task, Update};
use ganglion_tests::{
    Expected, Model, SyntheticGguf, assert_scheduling_changes_no_bit, asset, greedy, run, score,
    submit,
};
use tempfile::TempDir;

fn tokens(count: usize) -> Vec<u32> {
    Expected::read("tiny-llama/expected.safetensors")
        .tokens
        .into_iter()
        .cycle()
        .take(count)
        .collect()
}

fn assert_bits_of_pack(model: &Model, tokens: &[u32]) {
    let (expected, workload) = (model.bits_of_pack(tokens), model.workload(tokens.len()));
    for setup in [
        model.config(&workload, 1.0),
        model.config(&workload, 0.4),
        model.streaming(&workload, 0.0),
    ] {
        assert!(
            score(&mut model.start(setup), tokens).bits() == expected,
            "{}",
            model.file().name()
        );
    }
}

#[test]
fn no_schedule_changes_a_bit_of_a_dense_model_or_a_mixture() {
    for name in ["tiny-llama.gguf", "tiny-granite.gguf"] {
        assert_scheduling_changes_no_bit(&Model::in_place(&asset(name)), &tokens(24));
    }
}

#[test]
fn every_weight_type_gives_the_bits_of_the_pack() {
    let mut unseen = Format::ALL.to_vec();
    for name in ["tiny-mixed", "tiny-low-bit", "tiny-ternary", "tiny-llama", "families/gptoss"] {
        let model = Model::in_place(&asset(&format!("{name}.gguf")));
        assert_bits_of_pack(&model, &tokens(12));
        let layout = &model.file().manifest().layout;
        let clusters = layout.clusters().flat_map(|it| [it.gate, it.up, it.down]);
        let matrices = layout.layers.iter().flat_map(|layer| layer.weights.values().copied());
        for tensor in clusters
            .chain(matrices)
            .chain(layout.tables().map(|it| it.tensor))
            .chain([layout.output])
        {
            unseen.retain(|&format| format != tensor.format);
        }
    }
    assert_eq!(unseen, []);
}

/// The prompt is longer than a tile of rows.
#[test]
fn experts_of_several_clusters_and_strips_do_too_in_parts_and_at_any_alignment() {
    for (experts, neurons, alignment, parts) in
        [(Format::F32, 2320, 2, 3), (Format::Q8_0, 9248, 64, 1)]
    {
        let model = Model::synthetic(&SyntheticGguf { experts, neurons, alignment, parts });
        let own = model.file().manifest().layout.layers[0].clusters_of(0);
        let strips =
            own.iter().filter(|it| matches!(it.layout, ClusterLayout::Down { .. })).count();
        assert!(strips > 1 && own.len() > strips + 1, "{strips} of {}", own.len());
        assert_bits_of_pack(&model, &tokens(90));
    }
}

#[test]
fn one_inside_another_file_does_too() {
    let mut model = Model::in_place(&asset("tiny-llama.gguf"));
    let (folder, bytes) = (TempDir::new().unwrap(), fs::read(asset("tiny-llama.gguf")).unwrap());
    let path = folder.path().join("app.apk");
    for offset in [4, 4095, 12_289] {
        fs::write(&path, [&vec![7; offset][..], &bytes, b"and more"].concat()).unwrap();
        let part = (File::open(&path).unwrap(), offset as u64, bytes.len() as u64);
        model.in_place = Some(GgufFile::from_parts(vec![part], ParseLimit::NONE).unwrap());
        assert_bits_of_pack(&model, &tokens(8));
    }
}

/// A copy of the tiny Llama with the top bit flipped in the bytes at some `places`.
fn fine_tuned(places: impl Iterator<Item = usize>) -> Vec<u8> {
    let mut bytes = fs::read(asset("tiny-llama.gguf")).unwrap();
    places.for_each(|place| bytes[place] ^= 0x80);
    bytes
}

#[test]
fn a_file_that_is_cut_short_or_written_over_in_mid_reply_fails_the_request() {
    fn retrained() -> Vec<u8> {
        fine_tuned((100_001..700_000).step_by(64))
    }
    let changes: [fn(&Path); 4] = [
        |path| File::options().write(true).open(path).unwrap().set_len(300_000).unwrap(),
        |path| fs::write(path, retrained()).unwrap(),
        // As `cp -p` does.
        |path| {
            let modified = fs::metadata(path).unwrap().modified().unwrap();
            fs::write(path, retrained()).unwrap();
            let file = File::options().write(true).open(path).unwrap();
            file.set_times(FileTimes::new().set_modified(modified)).unwrap();
        },
        |path| {
            fs::write(path.with_extension("new"), retrained()).unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        },
    ];
    let (folder, task) = (TempDir::new().unwrap(), || Task::Generate(greedy(8)));
    let path = folder.path().join("model.gguf");
    for change in changes {
        for steps in [0, 1, 3] {
            fs::write(&path, fine_tuned(0..0)).unwrap();
            let model = Model::in_place(&path);
            let expected = run(&mut model.start_with(32, 1.0), &[7, 300], task()).unwrap().tokens;
            let mut runtime = model.start_with(32, 0.0);
            let (updates, _) = submit(&mut runtime, &[7, 300], task());
            (0..steps).for_each(|_| assert!(runtime.step()));
            change(&path);
            while runtime.step() {}

            let (mut expected, mut outcome) = (expected.into_iter(), updates.try_recv().unwrap());
            while let Update::Token { id, .. } = outcome {
                assert_eq!(Some(id), expected.next());
                outcome = updates.try_recv().unwrap();
            }
            assert!(matches!(outcome, Update::Failed(Error::Changed { .. })), "{outcome:?}");
            let next = run(&mut runtime, &[9], task()).unwrap_err().to_string();
            assert!(
                next.contains("model.gguf has changed") && next.contains("load it again"),
                "{next}"
            );
        }
    }
}

#[test]
fn fine_tunes_with_equal_headers_have_other_fingerprints_and_the_same_file_its_own() {
    let folder = TempDir::new().unwrap();
    let fingerprint = |path: &Path| Model::in_place(path).start_with(8, 1.0).kv_fingerprint();
    let [base, tuned] = ["base.gguf", "tuned.gguf"].map(|name| folder.path().join(name));
    fs::write(&base, fine_tuned(0..0)).unwrap();
    let first = fingerprint(&base);
    assert_eq!(fingerprint(&base), first);

    // One weight differs, which no sample would find.
    let one_weight = fine_tuned(400_001..400_002);
    fs::write(&tuned, &one_weight).unwrap();
    assert_ne!(fingerprint(&tuned), first);
    let modified = fs::metadata(&base).unwrap().modified().unwrap();
    fs::write(&base, &one_weight).unwrap();
    File::options().write(true).open(&base).unwrap().set_modified(modified).unwrap();
    assert_ne!(fingerprint(&base), first);

    // Two in one archive share its stamp.
    fs::write(&base, [fine_tuned(0..0), one_weight.clone()].concat()).unwrap();
    let (mut model, len) = (Model::in_place(&tuned), one_weight.len() as u64);
    let [front, back] = [0, len].map(|offset| {
        let part = (File::open(&base).unwrap(), offset, len);
        model.in_place = Some(GgufFile::from_parts(vec![part], ParseLimit::NONE).unwrap());
        model.start_with(8, 1.0).kv_fingerprint()
    });
    assert_ne!(front, back);
}
