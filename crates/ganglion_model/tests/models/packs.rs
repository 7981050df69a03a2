//! Packs: what they survive, and what they own up to.

use std::fs::{self, File};

use ganglion_model::{Conversion, Pack, Quant, Result, checksum};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::fixtures::*;

fn granite() -> Converted {
    Converted::new(asset("tiny-granite"), Some(Quant::Q4_0))
}

pub fn open_bytes(bytes: &[u8]) -> Result<Pack> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Pack::open(&file)
}

/// Changes the index and mends the checksums, going by `docs/pack-format.md`.
pub fn with_index(pack: &[u8], pointer: &str, value: Value) -> Vec<u8> {
    let [offset, len] =
        [16, 24].map(|at| u64::from_le_bytes(pack[at..at + 8].try_into().unwrap()) as usize);
    let mut index: Value = serde_json::from_slice(&pack[offset..offset + len]).unwrap();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    match index.pointer_mut(pointer) {
        Some(old) => *old = value,
        None => index.pointer_mut(parent).unwrap()[key] = value,
    }
    let index = serde_json::to_vec(&index).unwrap();
    let mut pack = [&pack[..offset], &index].concat();
    let pack_len = pack.len() as u64;
    pack[12..16].copy_from_slice(&checksum(&index).to_le_bytes());
    pack[24..32].copy_from_slice(&(index.len() as u64).to_le_bytes());
    pack[32..40].copy_from_slice(&pack_len.to_le_bytes());
    let header_checksum = checksum(&pack[..40]);
    pack[40..44].copy_from_slice(&header_checksum.to_le_bytes());
    pack
}

#[test]
fn extents_are_aligned_padded_and_checksummed() {
    let converted = Converted::new(asset("tiny-llama.gguf"), None);
    for (extent, sum) in converted.pack.manifest().layout.extents() {
        assert_eq!(extent.offset % 4096, 0);
        assert!(
            (extent.offset + extent.len).next_multiple_of(4096) <= converted.bytes.len() as u64
        );
        assert_eq!(checksum(converted.extent(extent)), sum);
    }
}

#[test]
fn the_thread_count_changes_no_byte() {
    let (expected, folder) = (granite(), TempDir::new().unwrap());
    let path = folder.path().join("model.pack");
    for threads in [0, 1, 64] {
        let conversion = Conversion { quant: Some(Quant::Q4_0), threads, ..Conversion::default() };
        open(asset("tiny-granite")).unwrap().convert(&path, conversion).unwrap();
        assert!(fs::read(&path).unwrap() == expected.bytes, "{threads} threads");
    }
}

#[test]
fn a_pack_opens_inside_another_file() {
    let (Converted { pack, bytes }, file) = (granite(), NamedTempFile::new().unwrap());
    fs::write(&file, [&[7; 13][..], &bytes, b"more"].concat()).unwrap();
    let inner = Pack::from_file(File::open(&file).unwrap(), 13, bytes.len() as u64).unwrap();
    let (_, offset, _) = inner.windows().next().unwrap();
    assert_eq!((offset, inner.len(), inner.manifest()), (13, pack.len(), pack.manifest()));
    inner.verify().unwrap();
    let tokenizer = fs::read(asset("tiny-granite/tokenizer.json")).unwrap();
    assert_eq!(inner.text_files().unwrap()["tokenizer.json"], tokenizer);
    assert_says(Pack::from_file(File::open(&file).unwrap(), 13, 5000), "truncated");
}

#[test]
fn a_pack_as_a_source_is_copied_and_never_quantized_again() {
    let (bytes, file) = (granite().bytes, NamedTempFile::new().unwrap());
    fs::write(&file, &bytes).unwrap();
    assert!(Converted::new(&file, None).bytes == bytes);
    assert_says(open(&file).unwrap().manifest(Some(Quant::F16)), "cannot be converted to f16");
}

#[test]
fn a_truncated_pack_says_so_at_open() {
    let bytes = granite().bytes;
    for len in [3, 20, 4096, bytes.len() / 2, bytes.len() - 1] {
        assert_says(open_bytes(&bytes[..len]), "truncated");
    }
}

#[test]
fn a_flipped_bit_is_found_in_every_part() {
    let Converted { pack, bytes } = granite();
    let flipped = |at: u64| {
        let mut bytes = bytes.clone();
        bytes[at as usize] ^= 2;
        open_bytes(&bytes)
    };
    let (layout, text) = (&pack.manifest().layout, 4096 + pack.manifest().weight_bytes());
    assert_says(flipped(0), "not a pack");
    assert_says(flipped(9), "version 515");
    assert_says(flipped(33), "header fails its checksum");
    assert_says(flipped(text), "tokenizer.json fails its checksum");
    assert_says(flipped(pack.len() - 4096), "index fails its checksum");
    for extent in [layout.fixed, layout.clusters().last().unwrap().extent] {
        assert_says(
            flipped(extent.offset + extent.len - 1).unwrap().verify(),
            "fails its checksum",
        );
    }
}

#[test]
fn a_manifest_that_contradicts_itself_is_refused() {
    let bytes = granite().bytes;
    assert!(open_bytes(&with_index(&bytes, "/manifest/architecture/name", json!("other"))).is_ok());
    for (pointer, value, words) in [
        ("architecture/vocab", json!(324), "output matrix is 323 × 64"),
        ("architecture/hidden", json!(u32::MAX), "hidden size"),
        ("architecture/layers/1/mixer/attention/rope", json!(1), "RoPE turns 0"),
        ("architecture/layers/1/mixer/attention/kv_heads", json!(3), "cannot share"),
        ("architecture/layers/1/ffn/routing/active", json!(13), "active experts"),
        ("architecture/layers/1/ffn/neurons", json!(64), "no cluster starts at neuron 32"),
        ("layout/fixed/len", json!(u64::MAX), "too long"),
        ("layout/output/offset", json!(u64::MAX - 63), "outside its extent"),
        ("layout/output/format", json!("q4_k"), "splits a block"),
        ("layout/final_norm/offset", json!(4), "not aligned"),
        ("architecture/layers/2/ffn/routing", Value::Null, "no use for the router of layer 2"),
        ("layout/layers/2/weights", json!({}), "the attention norm of layer 2 is missing"),
        ("layout/layers/2/weights/router/format", json!("f16"), "is not in F32"),
        ("layout/layers/0/clusters/shapes/0/down/offset", json!(4096), "outside its extent"),
        ("layout/layers/0/clusters/rows/1/0", json!(5), "shape that is not listed"),
        ("layout/layers/0/clusters/rows/1/1", json!(0), "no cluster starts"),
        ("layout/layers/0/clusters/rows/1/3", json!(4096), "an extent starts at 4096"),
    ] {
        assert_says(open_bytes(&with_index(&bytes, &format!("/manifest/{pointer}"), value)), words);
    }
    let long_text = with_index(&bytes, "/text_files/config.json/extent/len", json!(1_u64 << 40));
    assert_says(open_bytes(&long_text), "config.json is too long");
}
