//! Packs: what they survive, and what they own up to.

use std::fs::{self, File};

use ganglion_model::{Conversion, Pack, Quant, Result, Table, checksum};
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

/// Changes the index and mends the checksums, going by `docs/formats.md`.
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

/// Checks the stored checksums against the bytes of the tables, of which there must be some.
#[track_caller]
pub fn assert_has_panel_checksums(converted: &Converted) {
    let of_panels = |table: Table| {
        let size = table.extent.len as usize / table.tensor.rows.div_ceil(16);
        converted.extent(table.extent).chunks(size).map(checksum).collect()
    };
    let expected: Vec<Vec<_>> = converted.pack.manifest().layout.tables().map(of_panels).collect();
    assert!(!expected.is_empty() && converted.pack.panel_checksums().unwrap() == Some(expected));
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
    assert_says(flipped(9), "version 516");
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

#[test]
fn each_panel_of_each_table_has_its_checksum() {
    for (model, quant) in [
        ("tiny-llama", Some(Quant::Q4_0)),
        ("families/gemma4", None),
        ("families/gemma4.gguf", None),
    ] {
        assert_has_panel_checksums(&Converted::new(asset(model), quant));
    }
    assert_eq!(granite().pack.panel_checksums().unwrap(), Some(Vec::new()));
}

#[test]
fn panel_checksums_follow_the_weights_and_are_not_text() {
    let Converted { pack, bytes } = Converted::new(asset("tiny-llama"), None);
    let stored: Vec<_> = pack
        .panel_checksums()
        .unwrap()
        .unwrap()
        .concat()
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .collect();
    assert!(bytes[4096 + pack.manifest().weight_bytes() as usize..].starts_with(&stored));
    let text = pack.text_files().unwrap();
    assert!(text.keys().all(|name| asset("tiny-llama").join(name).exists()));
    assert_eq!(pack.text_bytes(), text.values().map(|bytes| bytes.len() as u64).sum::<u64>());
}

#[test]
fn a_copy_of_an_older_pack_gains_panel_checksums() {
    for name in ["formats/version-1.pack", "formats/version-2.pack"] {
        let (old, new) = (Pack::open(asset(name)).unwrap(), Converted::new(asset(name), None));
        assert_eq!(old.panel_checksums().unwrap(), None);
        assert_has_panel_checksums(&new);
        assert!(new.pack.manifest() == old.manifest());
        assert!(new.pack.text_files().unwrap() == old.text_files().unwrap());
    }
}

#[test]
fn panel_checksums_that_do_not_suit_their_tables_are_refused() {
    let Converted { pack, bytes } = Converted::new(asset("tiny-llama"), None);
    let start = 4096 + pack.manifest().weight_bytes() as usize;
    let len = 4 * pack.panel_checksums().unwrap().unwrap()[0].len();
    let mut swapped = bytes.clone();
    swapped[start..][..8].rotate_left(4);
    assert_says(open_bytes(&swapped), "panel_checksums.bin fails its checksum");
    for (bytes, len, words) in [
        (&swapped, len, "does not agree"),
        (&bytes, len - 4, "a checksum for each panel"),
        (&bytes, len + 1, "a checksum for each panel"),
    ] {
        let sum = checksum(&bytes[start..][..len]);
        let section = json!({"extent": {"offset": start, "len": len}, "checksum": sum});
        let pack = open_bytes(&with_index(bytes, "/text_files/panel_checksums.bin", section));
        assert_says(pack.as_ref().unwrap().panel_checksums(), words);
        assert_says(pack.unwrap().verify(), words);
    }
}

#[test]
fn weights_are_laid_out_as_in_the_stored_packs() {
    // The pack of version 2 has had its neurons sorted, which a conversion alone does not do.
    let sums = |pack: &Pack| -> Vec<_> { pack.manifest().layout.extents().collect() };
    for (stored, model, quant) in [
        ("version-1.pack", "tiny-llama", Some(Quant::Q4_0)),
        ("version-3.pack", "families/lfm2.gguf", None),
        ("version-4.pack", "families/qwen4exp.gguf", None),
    ] {
        let old = Pack::open(asset("formats").join(stored)).unwrap();
        assert_eq!(sums(&Converted::new(asset(model), quant).pack), sums(&old), "{stored}");
    }
}
