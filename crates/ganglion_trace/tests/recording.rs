//! A recording comes back as it was written, and no other file passes for one.

use std::fs;
use std::path::Path;

use ganglion_trace::recording::*;

/// Written by `.ci/recording.py`, with `NumPy`. It holds [`sample`].
const VERSION_1: &[u8] = include_bytes!("../../../assets/formats/version-1.npz");

fn sample() -> Recording {
    let cluster = |layer, expert, bytes, class| ClusterShape {
        layer,
        expert,
        bytes,
        slot_bytes: 4096,
        class,
    };
    let geometry = Geometry {
        model: "tiny \"é\"".into(),
        hidden: 2,
        layers: vec![
            LayerShape { experts: 1, active: 0, fixed_bytes: 10 },
            LayerShape { experts: 3, active: 2, fixed_bytes: 20 },
        ],
        clusters: vec![
            cluster(0, 0, 100, 0),
            cluster(1, 0, 200, 1),
            cluster(1, 1, 200, 1),
            cluster(1, 2, 200, 1),
        ],
        output_bytes: 5 << 30,
        first_cache_bytes: Some(8192),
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
    };
    let abandoned = LayerRecord { choices: vec![choice(0, 0, 1.0)], ..Default::default() };
    let step = |rows, decode, cache_bytes, layers| Step { rows, decode, cache_bytes, layers };
    let steps = vec![
        step(vec![row(0, Some(u32::MAX)), row(1, None)], false, None, vec![dense, mixture]),
        step(vec![], false, Some(6 << 30), vec![]),
        step(vec![row(2, Some(0))], true, Some(0), vec![abandoned]),
    ];
    Recording { geometry, steps, tactics: None }
}

fn start(path: &Path, recording: &Recording) -> RecordingWriter {
    let mut writer = RecordingWriter::create(path, &recording.geometry, None).unwrap();
    for step in &recording.steps {
        writer.begin_step(&step.rows, step.decode, step.cache_bytes).unwrap();
        for it in &step.layers {
            writer.layer(&it.choices, &it.next_scores, &it.scores, &it.inputs).unwrap();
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
fn what_is_written_is_read_back_at_any_length() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    for steps in [0, 3, 12_000] {
        let mut recording = sample();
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
fn damage_never_passes_unseen() {
    let expected = sample();
    for index in (0..VERSION_1.len()).step_by(7) {
        assert!(open(&VERSION_1[..index]).is_err(), "cut at {index}");
        let mut bytes = VERSION_1.to_vec();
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
