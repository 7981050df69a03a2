//! Tells what a file is from its first bytes, whatever it is called.

use std::path::Path;

use crate::{
    Error, Result,
    pack::{header::MAGIC, parts},
};

/// How much of a file is looked at.
pub(crate) const HEAD_BYTES: u64 = 256;

pub(crate) const SUPPORTED: &str = "Give a hub id, a folder of safetensors, a GGUF file or a pack";

pub(crate) enum FileKind {
    Pack,
    Gguf,
    Safetensors,
}

pub(crate) fn identify(file: &str, head: &[u8]) -> Result<FileKind> {
    refuse_stand_in(file, head)?;
    let problem = match head {
        _ if head.starts_with(MAGIC) || MAGIC.starts_with(head) => return Ok(FileKind::Pack),
        _ if parts::starts_like_one(head) => return Ok(FileKind::Pack),
        [b'G', b'G', b'U', b'F', ..] | [b'P', b'W', b'R', b'I', ..] => return Ok(FileKind::Gguf),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(FileKind::Safetensors),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => "this is a PyTorch checkpoint or an archive",
        [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => "this is GGML, which GGUF replaced",
        _ => "this is not a model file",
    };
    Err(Error::unsupported(file, problem, SUPPORTED))
}

/// Whether a file that begins with `head` holds weights in another program's format.
pub(crate) fn is_weights(head: &[u8], path: &Path) -> bool {
    // PyTorch's files are archives, as recordings are, so only their names tell.
    let is_pytorch = path.extension().is_some_and(|it| it == "bin" || it == "pt" || it == "pth");
    match identify("", head) {
        Ok(kind) => matches!(kind, FileKind::Gguf | FileKind::Safetensors),
        Err(_) => is_pytorch && matches!(head, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]),
    }
}

/// Rejects the placeholder that a failed download or clone can leave instead of a file.
pub(crate) fn refuse_stand_in(file: &str, head: &[u8]) -> Result<()> {
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head);
    let text = text.trim_ascii_start().to_ascii_lowercase();
    let (problem, advice) = if head.is_empty() {
        ("the file is empty", "Download or copy it again")
    } else if text.starts_with(b"version https://git-lfs") {
        ("this is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its folder")
    } else if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") {
        ("this is an HTML page, not the file itself", "Download it by its `resolve` link")
    } else {
        return Ok(());
    };
    Err(Error::unsupported(file, problem, advice))
}
