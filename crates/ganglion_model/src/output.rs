//! The check that every output path passes before any work is done: writing there must not destroy an input
//! of the same command, a model or a saved conversation.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use crate::{
    Architecture, Error, Pack, Result,
    pack::{header::MAGIC, parts},
    source::{safetensors, sniff},
};

/// The first bytes of a saved conversation.
pub const CONVERSATION_MAGIC: [u8; 8] = *b"GNGLCONV";

/// The kind of file that is about to be written, which determines what it may overwrite.
#[derive(Clone, Copy, Debug)]
pub enum Output<'a> {
    /// A whole pack. It may replace a pack of the same architecture.
    Pack(&'a Architecture),
    /// A part of a pack. It may replace a part of a pack of the same architecture.
    PackPart(&'a Architecture),
    /// A saved conversation. It may replace another saved conversation.
    Conversation,
    /// A recording. It may replace another zip archive.
    Recording,
    /// A trace, a plan or a plot. It may replace any text file that is not part of a model.
    Text,
}

impl Output<'_> {
    /// Fails if writing this to `path` would destroy one of `inputs`, or something that cannot
    /// easily be made again.
    pub fn check(self, path: &Path, inputs: &[PathBuf]) -> Result<()> {
        // A terminal or a pipe holds nothing to lose, and reading it could block.
        if path.is_file()
            && let Some(what) = self.would_destroy(path)?
        {
            let problem = format!("the output would replace {what}");
            return Err(Error::unsupported(
                path.display(),
                problem,
                "Give another path, or remove this file first",
            ));
        }
        check_distinct(path, inputs)
    }

    /// What the file at `path` holds, unless this may replace it.
    fn would_destroy(self, path: &Path) -> Result<Option<&'static str>> {
        let mut head = Vec::new();
        (File::open(path).and_then(|file| file.take(sniff::HEAD_BYTES).read_to_end(&mut head)))
            .map_err(Error::io("check", path.display()))?;
        let (is_pack, is_part) =
            (head.starts_with(MAGIC), !head.is_empty() && parts::starts_like_one(&head));
        let is_utf16 = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
        Ok(match self {
            Self::Pack(model) if is_pack => other_model(path, model),
            Self::PackPart(model) if is_part => other_model(path, model),
            _ if is_pack || is_part => Some("the model in this pack"),
            _ if sniff::is_weights(&head, path) => Some("the model in this file"),
            _ if safetensors::is_checkpoint_file(path) => Some("a file that its model needs"),
            // A save that has been damaged can be saved over.
            Self::Conversation => None,
            _ if head.starts_with(&CONVERSATION_MAGIC) => Some("a saved conversation"),
            Self::Recording if head.starts_with(b"PK\x03\x04") => None,
            _ => (head.contains(&0) && !is_utf16).then_some("a binary file of another kind"),
        })
    }
}

/// Fails if `output` is the same file as one of `others`, even through a link or a different name.
pub fn check_distinct(output: &Path, others: &[PathBuf]) -> Result<()> {
    let is_same = |other: &&PathBuf| match output.exists() {
        true => {
            output.is_file()
                && other.is_file()
                && same_file::is_same_file(output, other).unwrap_or(false)
        }
        false => future_path(output).is_some_and(|own| Some(own) == future_path(other)),
    };
    others.iter().find(is_same).map_or(Ok(()), |other| {
        let problem =
            format!("the output would replace {}, which is also in use here", other.display());
        Err(Error::unsupported(output.display(), problem, "Give it another path"))
    })
}

/// Where a file that does not exist yet will be.
fn future_path(path: &Path) -> Option<PathBuf> {
    Some(fs::canonicalize(path.with_file_name(".")).ok()?.join(path.file_name()?))
}

/// What the pack at `path` is, unless it is one of `model` or is beyond use.
fn other_model(path: &Path, model: &Architecture) -> Option<&'static str> {
    let bare = |model: &Architecture| {
        let mut model = model.clone();
        model.layers.iter_mut().for_each(|layer| layer.ffn.predictor = None);
        model
    };
    match Pack::open(path) {
        Ok(pack) if bare(&pack.manifest().architecture) == bare(model) => None,
        Ok(_) => Some("the pack of another model"),
        Err(Error::Damaged { .. } | Error::Truncated { .. } | Error::Missing { .. }) => None,
        Err(_) => Some("a pack that this release cannot read"),
    }
}
