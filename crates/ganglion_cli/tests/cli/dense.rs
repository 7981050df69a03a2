use serde_json::Value;

use crate::support::Sandbox;

const RUN: &str = "run granite.gguf -p Hello -n 24 --ignore-eos --seed 5 --json";

#[test]
fn an_accelerator_that_is_missing_or_has_no_room_warns_once_and_leaves_the_cpus_text() {
    let sandbox = Sandbox::new();
    let plain = sandbox.run(RUN);
    assert!(!plain.stderr.contains("accelerator"), "{plain:?}");
    let expected = plain.json()["tokens"].clone();
    let least = sandbox.json("inspect granite.gguf")["least_memory_bytes"].as_u64().unwrap();

    for (memory, cause) in [(least + (512 << 20), "ONNX Runtime"), (least, "no room")] {
        let mut command = sandbox.command(&format!("{RUN} --dense onnx --memory {memory}"));
        let output = command.env("ORT_DYLIB_PATH", "absent/libonnxruntime.so").output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{notes}");
        let warnings: Vec<_> = notes.lines().filter(|line| line.contains("CPU")).collect();
        assert!(matches!(warnings[..], [only] if only.contains(cause)), "{notes}");
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["tokens"], expected);
    }
}
