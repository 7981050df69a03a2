//! Device profiles as people write and save them.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use ganglion_plan::{DeviceProfile, Origin, PlanFile};

const PROFILE: &str = r#"DeviceProfile(
    version: 1,
    name: "Téléphone \"7\"",
    origin: Measured(command: "a command"),
    flash: (
        queues: 1,
        latency_us: 80.5,
        bandwidth: [
            (read_kib: 4, mb_per_s: 409.6),
            (read_kib: 1000, mb_per_s: 2048),
        ],
    ),
    memory_gb_per_s: 20,
)
"#;

fn plans() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../plans")
}

#[test]
fn figures_are_read_in_their_units_and_survive_writing() {
    let profile = DeviceProfile::from_ron(PROFILE).unwrap();
    assert_eq!(profile.name, "Téléphone \"7\"");
    assert_eq!(profile.origin, Origin::Measured { command: "a command".into() });
    assert_eq!(profile.memory_bandwidth, 2e10);
    assert_eq!(profile.flash.latency(), Duration::from_nanos(80_500));
    assert_eq!(profile.flash.service_time(4096), Duration::from_micros(10));
    assert_eq!(profile.flash.service_time(1_024_000), Duration::from_micros(500));
    assert_eq!(DeviceProfile::from_ron(profile.to_ron()), Ok(profile));
}

#[test]
fn marks_line_ends_and_the_order_of_keys_change_nothing() {
    let marked = format!("\u{feff}{}", PROFILE.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    let reordered = r#"(memory_gb_per_s: 20.0, flash: (latency_us: 80.5, queues: 1, bandwidth:
        [(mb_per_s: 2_048, read_kib: 1000), (read_kib: 4, mb_per_s: 409.6)]), /* any */
        origin: Measured(command: "a command"), name: "Téléphone \"7\"", version: 1)"#;
    let clean = DeviceProfile::from_ron(PROFILE).unwrap();
    let files: [Vec<u8>; 4] =
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), marked.clone().into(), reordered.into()];
    for bytes in files {
        assert_eq!(DeviceProfile::from_ron(bytes).as_ref(), Ok(&clean));
    }
}

#[test]
fn a_wrong_key_or_figure_is_refused_with_its_line() {
    let rows = &PROFILE[PROFILE.find('[').unwrap()..=PROFILE.find(']').unwrap()];
    for (right, wrong, line, words) in [
        ("name:", "nmae:", 3, "nmae"),
        ("command:", "comand:", 4, "comand"),
        ("Measured", "Guessed", 4, "Guessed"),
        ("queues: 1", "queues: 2", 6, "can only be 1"),
        ("latency_us", "latency_ms", 7, "latency_us"),
        ("80.5", "-1", 7, "`latency_us` is -1"),
        ("80.5", "NaN", 7, "`latency_us` is NaN"),
        ("80.5", "80,5", 7, "identifier"),
        (rows, "[]", 8, "empty"),
        ("409.6", "0", 9, "`mb_per_s` is 0"),
        ("read_kib: 4,", "read_kib: 0,", 9, "`read_kib` is 0"),
        ("2048", "2048000000", 10, "`mb_per_s` is 2048000000"),
        ("1000", "4", 11, "two rows"),
        ("s: 20,\n", "s: inf,\n", 13, "`memory_gb_per_s` is inf"),
        ("    memory_gb_per_s: 20,\n", "", 13, "memory_gb_per_s"),
    ] {
        for end in ["\n", "\r\n"] {
            let text = PROFILE.replace(right, wrong).replace('\n', end);
            let error = DeviceProfile::from_ron(text).unwrap_err();
            assert!(error.line == Some(line) && error.problem.contains(words), "{wrong}: {error}");
        }
    }
}

#[test]
fn a_later_version_is_refused_as_such_whatever_its_keys() {
    let error = DeviceProfile::from_ron("(npu: (tops: 45), version: 4)").unwrap_err();
    assert!(error.to_string().contains("version 4"), "{error}");
}

#[test]
fn a_file_that_is_no_profile_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("phone.ron");
    let refusal = || DeviceProfile::load(&path).unwrap_err().to_string();
    assert!(refusal().contains("phone.ron") && refusal().contains("Check the path"));
    for (bytes, words) in [
        (Vec::new(), "phone.ron, line 1"),
        (b"(name: \"T\xe9l\")".to_vec(), "not valid UTF-8"),
        (vec![0; 2 << 20], "too large"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert!(refusal().contains(words), "{}", refusal());
    }
}

#[test]
fn every_file_in_plans_is_a_valid_profile_or_plan() {
    let paths: Vec<_> = fs::read_dir(plans()).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    for path in paths {
        if path.to_string_lossy().ends_with(".plan.ron") {
            PlanFile::load(path).unwrap();
        } else {
            let profile = DeviceProfile::load(path).unwrap();
            assert_eq!(DeviceProfile::from_ron(profile.to_ron()), Ok(profile));
        }
    }
}

#[test]
fn the_phone_has_the_papers_figures_and_says_so() {
    let phone = DeviceProfile::load(plans().join("oneplus-12.ron")).unwrap();
    assert!(phone.origin.to_string().contains("arXiv:2406.06282"));
    let rate = 524_288.0 / phone.flash.service_time(524_288).as_secs_f64();
    assert!((rate / 3.5e9 - 1.0).abs() < 1e-4, "{rate}");
    assert_eq!(phone.memory_bandwidth, 43.9e9);
}

#[test]
fn a_measured_profile_covers_the_sizes_and_can_be_read_back() {
    let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let measure = |file: &_| DeviceProfile::measure(file, "here", "a test", 3e10, Duration::ZERO);
    assert!(measure(&file).unwrap_err().to_string().contains("larger than the file"));

    file.write_all(&vec![1; 5 << 20]).unwrap();
    let profile = measure(&file).unwrap();
    let table = profile.flash.table();
    assert_eq!((table[0].0, table[table.len() - 1].0), (4 << 10, 4 << 20));
    assert_eq!(DeviceProfile::from_ron(profile.to_ron()), Ok(profile));
}
