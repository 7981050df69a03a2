//! A recording comes back as it was written, and no other file passes for one.

use std::fs;
use std::path::Path;

use ganglion_trace::recording::*;

/// Written by `.ci/recording.py`, with `NumPy`. It holds [`sample`].
const VERSION_1: &[u8] = include_bytes!("../../../assets/formats/version-1.npz");
/// Written in the same way, in version 2. It holds [`neuron_sample`].
const NEURONS: &[u8] = include_bytes!("data/neurons.npz");

fn sample() -> Recording {
    let cluster = |layer, expert, bytes, class| ClusterShape {
        layer,
        expert,
        bytes,
        slot_bytes: 4096,
        class,
        neurons: 0,
    };
    let geometry = Geometry {
        model: "tiny \"é\"".into(),
        hidden: 2,
        layers: vec![
            LayerShape { experts: 1, active: 0, fixed_bytes: 10, ..Default::default() },
            LayerShape { experts: 3, active: 2, fixed_bytes: 20, ..Default::default() },
        ],
        clusters: vec![
            cluster(0, 0, 100, 0),
            cluster(1, 0, 200, 1),
            cluster(1, 1, 200, 1),
            cluster(1, 2, 200, 1),
        ],
        output_bytes: 5 << 30,
        first_cache_bytes: Some(8192),
        ..Default::default()
    };
    let row = |position, token| Row { sequence: 7, position, token };
    let choice = |row, expert, weight| Choice { row, expert, weight };
    let dense =
        LayerRecord { next_scores: vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0], ..Default::default() };
    let mixture = LayerRecord {
        choices: vec![choice(1, 2, 0.75), choice(1, 0, 0.25)],
        next_scores: vec![],
        scores: vec![0.5; 6],
        inputs: vec![-1.0, 1.0, -2.0, 2.0],
        ..Default::default()
    };
    let abandoned = LayerRecord { choices: vec![choice(0, 0, 1.0)], ..Default::default() };
    let step = |rows, decode, cache_bytes, layers| Step {
        rows,
        decode,
        cache_bytes,
        cold_share: None,
        layers,
    };
    let steps = vec![
        step(vec![row(0, Some(u32::MAX)), row(1, None)], false, None, vec![dense, mixture]),
        step(vec![], false, Some(6 << 30), vec![]),
        step(vec![row(2, Some(0))], true, Some(0), vec![abandoned]),
    ];
    Recording { geometry, steps, tuning: None }
}

/// [`sample`], with a mixture that is read by neuron. Each of its experts has 66.
fn neuron_sample() -> Recording {
    let Recording { mut geometry, mut steps, tuning } = sample();
    (geometry.layers[1].bundle_bytes, geometry.layers[1].gate_bytes) = (3, 1);
    geometry.clusters[1..].iter_mut().for_each(|cluster| cluster.neurons = 66);
    geometry.first_heats = vec![0.0, 0.25, 0.5, 1.0];
    geometry.read_rates = vec![(4096, 400_000_000), (1 << 20, 5_000_000_000)];
    (steps[0].cold_share, steps[2].cold_share) = (Some(1.0), Some(0.25));
    steps[0].layers[1].predicted = vec![u64::MAX, 0b11, 0b110, 0];
    steps[0].layers[1].open = vec![1 << 63, 0b10, 0b100, 0];
    Recording { geometry, steps, tuning }
}

fn start(path: &Path, recording: &Recording) -> RecordingWriter {
    let mut writer = RecordingWriter::create(path, &recording.geometry, None).unwrap();
    for step in &recording.steps {
        writer.begin_step(&step.rows, step.decode, step.cache_bytes, step.cold_share).unwrap();
        for it in &step.layers {
            writer.layer(&it.choices, &it.next_scores, &it.scores, &it.inputs).unwrap();
            writer.neurons(&it.predicted, &it.open).unwrap();
        }
    }
    writer
}

fn open(bytes: &[u8]) -> Result<Recording, RecordingError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Recording::open(&file)
}

#[test]
fn version_1_stays_readable() {
    assert_eq!(open(VERSION_1).unwrap(), sample());
}

#[test]
fn version_2_has_the_neurons_that_numpy_was_given() {
    assert_eq!(open(NEURONS).unwrap(), neuron_sample());
}

#[test]
fn what_is_written_is_read_back_at_any_length() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    for (steps, mut recording) in [(0, sample()), (3, sample()), (12_000, neuron_sample())] {
        recording.steps = recording.steps.into_iter().cycle().take(steps).collect();
        start(&path, &recording).finish().unwrap();
        assert!(Recording::open(&path).unwrap() == recording, "{steps} steps");
    }
}

#[test]
fn the_old_file_stays_until_the_new_one_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.npz");
    fs::write(&path, "old").unwrap();
    let files = || fs::read_dir(&folder).unwrap().count();
    let writer = start(&path, &sample());
    assert!(cfg!(windows) || files() == 1);
    drop(writer);
    assert_eq!((files(), fs::read(&path).unwrap()), (1, b"old".into()));
    start(&path, &sample()).finish().unwrap();
    assert_eq!((files(), Recording::open(&path).unwrap()), (1, sample()));
}

#[test]
fn a_path_that_cannot_be_written_is_refused_at_the_start() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["", "missing/run.npz", "missing/", &"n".repeat(300)] {
        let path = folder.path().join(name);
        let error =
            RecordingWriter::create(&path, &sample().geometry, None).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{}: cannot write", path.display())), "{error}");
    }
}

#[test]
fn a_layer_that_does_not_fit_the_model_is_refused_and_the_rest_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.npz");
    let mut writer = start(&path, &sample());
    let choice = |row, expert| Choice { row, expert, weight: 1.0 };
    let refusals = [
        (writer.layer(&[choice(1, 0)], &[], &[], &[]), "row 1 of 1"),
        (writer.layer(&[choice(0, 3)], &[], &[], &[]), "expert 3 of 3"),
        (writer.layer(&[choice(0, 0), choice(0, 1), choice(0, 2)], &[], &[], &[]), "more experts"),
        (writer.layer(&[], &[1.0], &[], &[]), "1 next scores"),
        (writer.layer(&[], &[], &[1.0], &[]), "1 scores"),
        (writer.layer(&[], &[], &[], &[1.0]), "1 inputs"),
    ];
    for (result, message) in refusals {
        assert!(result.unwrap_err().to_string().contains(message), "{message}");
    }
    writer.finish().unwrap();
    assert_eq!(Recording::open(&path).unwrap(), sample());
}

#[test]
fn neurons_that_cannot_be_replayed_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mistakes: [(fn(&mut Geometry), _); 13] = [
        (|it| it.layers[1].gate_bytes = 0, "a gate of 0 bytes"),
        (|it| it.layers[1].gate_bytes = 3, "a gate of 3 bytes"),
        (|it| it.layers[0].gate_bytes = 1, "in a bundle of 0"),
        (|it| it.clusters[2].neurons = 67, "67 bundles of 3 bytes in 200"),
        (|it| it.clusters[2].neurons = 0, "has 0 bundles"),
        (|it| it.clusters[2].neurons = 65, "experts of layer 1 differ"),
        (|it| it.clusters[0].neurons = 1 << 26, "more than 67108864 neurons"),
        (|it| it.layers.push(LayerShape { experts: 1, active: 0, ..it.layers[1] }), "no cluster"),
        (|it| it.first_heats.truncate(3), "3 heats for 4 clusters"),
        (|it| it.first_heats[0] = f32::NAN, "not a finite number"),
        (|it| it.read_rates.clear(), "bandwidths is empty"),
        (|it| it.read_rates[0].1 = 0, "has a zero"),
        (|it| it.layers = sample().geometry.layers, "no layer is read by neuron"),
    ];
    for (spoil, message) in mistakes {
        let mut geometry = neuron_sample().geometry;
        spoil(&mut geometry);
        let error = RecordingWriter::create(folder.path().join("run"), &geometry, None);
        assert!(error.unwrap_err().to_string().contains(message), "{message}");
    }
}

#[test]
fn a_layer_that_is_read_by_neuron_must_have_masks_that_fit_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.npz");
    let unmasked = || {
        let mut writer = start(&path, &neuron_sample());
        writer.layer(&[Choice { row: 0, expert: 1, weight: 1.0 }], &[], &[], &[]).unwrap();
        writer
    };
    let mut writer = unmasked();
    let refusals = [
        (writer.neurons(&[1], &[1]), "1 words of predicted neurons for 1 routes of 2"),
        (writer.neurons(&[1, 0], &[]), "0 words of open"),
        (writer.neurons(&[0, 0b100], &[0, 0]), "past its 66"),
        (writer.neurons(&[1, 0], &[2, 0]), "not predicted"),
        (writer.layer(&[], &[], &[], &[]), "lacks its masks"),
        (writer.begin_step(&[], false, None, None), "lacks its masks"),
        (unmasked().finish(), "lacks its masks"),
        (writer.neurons(&[3, 2], &[1, 2]).and(writer.neurons(&[3, 2], &[1, 2])), "for 0 routes"),
        (writer.begin_step(&[], false, None, Some(1.5)), "cold share of 1.5"),
        (writer.begin_step(&[], false, None, Some(f32::NAN)), "cold share of NaN"),
    ];
    for (result, message) in refusals {
        assert!(result.unwrap_err().to_string().contains(message), "{message}");
    }
    writer.finish().unwrap();
    let last = &Recording::open(&path).unwrap().steps[2].layers[1];
    assert_eq!((&*last.predicted, &*last.open), (&[3, 2][..], &[1, 2][..]));
}

#[test]
fn damage_never_passes_unseen() {
    let expected = neuron_sample();
    for index in (0..NEURONS.len()).step_by(7) {
        assert!(open(&NEURONS[..index]).is_err(), "cut at {index}");
        let mut bytes = NEURONS.to_vec();
        bytes[index] ^= 0x41;
        // Some bytes of an archive, such as its dates, mean nothing.
        assert!(open(&bytes).ok().is_none_or(|it| it == expected), "changed at {index}");
    }
}

#[test]
fn other_files_are_told_what_is_wanted() {
    for bytes in [&b""[..], b"GGUF\x03\0\0\0", b"{\"traceEvents\":[]}", b"a,b\n1,2\n"] {
        assert!(open(bytes).unwrap_err().to_string().contains("neither a recording nor"));
    }
}
