//! Route traces in CSV become recordings, whatever saved them last.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use ganglion_trace::recording::{Choice, LayerShape, Recording, RecordingError};

const SAMPLE: &str = include_str!("data/route.csv");

fn open(bytes: impl AsRef<[u8]>) -> Result<Recording, RecordingError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Recording::open(&file)
}

#[test]
fn a_turns_prompt_is_one_step_and_each_decoded_token_another() {
    let Recording { geometry, steps, .. } = open(SAMPLE).unwrap();
    assert_eq!((&*geometry.model, geometry.first_cache_bytes), ("tiny, v2.gguf", None));
    assert_eq!(
        geometry.layers[0],
        LayerShape { experts: 1, active: 0, fixed_bytes: 900, bundle_bytes: 0, gate_bytes: 0 }
    );
    let clusters: Vec<_> = geometry.clusters.iter().map(|it| (it.layer, it.bytes)).collect();
    assert_eq!(clusters, [[(1, 3000); 4], [(2, 2000); 4]].concat());

    let outline: Vec<_> = (steps.iter())
        .map(|it| {
            (it.decode, it.rows[0].sequence, it.rows[0].position, it.rows.len(), it.layers.len())
        })
        .collect();
    // The file ends before the last step's last layer.
    assert_eq!(
        outline,
        [(false, 0, 0, 2, 3), (true, 0, 2, 1, 3), (false, 1, 3, 1, 3), (true, 1, 4, 1, 2)]
    );
    let choice = |row, expert, weight| Choice { row, expert, weight };
    assert_eq!(steps[0].layers[0].choices, []);
    assert_eq!(steps[0].layers[1].choices[1..3], [choice(0, 1, 0.25), choice(1, 1, 0.625)]);
    assert_eq!(steps[0].layers[2].choices, [choice(1, 2, 0.5), choice(1, 0, 0.5)]);
}

#[test]
fn a_spreadsheets_copy_reads_the_same() {
    let expected = open(SAMPLE).unwrap();
    let each_line = |preamble: fn(&str) -> String, row: fn(&str) -> String| -> String {
        let line = |it: &str| if it.starts_with('#') { preamble(it) } else { row(it) } + "\r\n";
        SAMPLE.lines().map(line).collect()
    };
    let utf16 = |text: String, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
    };
    let mut sorted: Vec<_> = SAMPLE.lines().collect();
    sorted[6..].reverse();
    let copies = [
        format!("\u{feff}{}", each_line(|it| format!("{it},,,,,,,"), str::to_owned)).into(),
        each_line(|it| it.replace(',', ";") + ";;;", |it| it.replace(',', ";").replace('.', ","))
            .into(),
        each_line(str::to_owned, |it| format!("\"{}\",dropped", it.replace(',', "\",\""))).into(),
        utf16(SAMPLE.replace(',', "\t"), u16::to_le_bytes),
        utf16(SAMPLE.into(), u16::to_be_bytes),
        (sorted.join("\r") + "\r,,,,\r").into(),
    ];
    for (index, copy) in copies.iter().enumerate() {
        assert_eq!(open(copy).unwrap(), expected, "copy {index}");
    }
}

#[test]
fn an_unknown_weight_is_not_zero() {
    let recording = open(SAMPLE.replace("0.875", "nan")).unwrap();
    assert!(recording.steps[1].layers[1].choices[0].weight.is_nan());
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (from, to, message) in [
        ("0,0,0,1,0,3", "0,0,0,1,0,4", "line 7: expert 4"),
        ("0,0,0,1,0,3", "\n\n0,0,0,0,0,3", "line 9: layer 0"),
        ("0,0,0,1,0,3", "0,0,-1,1,0,3", "line 7: `step` is \"-1\""),
        ("0,0,0,1,0,3", "0,2,0,1,0,3", "line 7: `phase`"),
        ("0,0,0,1,1,1", "0,0,0,1,0,1", "line 8 repeats line 7"),
        ("0,0,0,1,1,1", "0,0,0,1,2,1", "line 8: slot 2"),
        ("4,1,1,1,0.375,1,0\n", "4,1", "line 22: `slot` is missing"),
        ("slot,", "rank,", "the column `slot`"),
        ("# layer=1", "#", "`# layer=1`"),
        ("n_expert=4", "n_expert=4000000000", "more than"),
        ("# route_trace v1", "", "lacks the `#` lines"),
        ("trace v1", "trace v2", "version 2"),
    ] {
        let error = open(SAMPLE.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

/// With a cache too small for any hit, the published replay reads each distinct expert of each
/// batch. Its decode and overall hit rates, where the prompt has no hits, give decode's share.
#[test]
#[ignore = "needs GANGLION_SHARED, the folder with data/routes"]
fn the_public_traces_have_the_lookups_that_their_curves_imply() {
    let shared = std::env::var_os("GANGLION_SHARED").expect("GANGLION_SHARED names the folder");
    for name in ["qwen", "gptoss"] {
        let path = |kind| Path::new(&shared).join(format!("data/routes/{name}.{kind}.csv"));
        let curve = fs::read_to_string(path("curve")).unwrap();
        let point = |key| -> Vec<f64> {
            let line = curve.lines().find_map(|line| line.strip_prefix(key)).unwrap();
            line.split(',').map(|cell| cell.parse().unwrap()).collect()
        };

        let Recording { geometry, steps, .. } = Recording::open(path("route")).unwrap();
        let (mut lookups, mut bytes) = ([0.0; 2], 0);
        for step in &steps {
            assert_eq!(step.layers.len(), geometry.layers.len());
            for (layer, record) in step.layers.iter().enumerate() {
                let experts: HashSet<_> = record.choices.iter().map(|it| it.expert).collect();
                let cluster = geometry.clusters.iter().find(|it| it.layer == layer).unwrap();
                lookups[usize::from(step.decode)] += experts.len() as f64;
                bytes += experts.len() as u64 * cluster.bytes;
            }
        }
        assert!((bytes as f64 / f64::from(1 << 20) - point("250,lru,")[2]).abs() < 0.06, "{name}");
        let (rates, decode_share) = (point("8000,belady,"), lookups[1] / (lookups[0] + lookups[1]));
        assert!((decode_share - rates[0] / rates[1]).abs() < 2e-5, "{name}: {decode_share}");
    }
}
