//! Helpers shared by the operations that make one pack from another.
//!
//! The copy gets checksums of its own, so all that is read is checked against the old ones.

use super::{pipeline::Pipeline, writer::PackWriter};
use crate::{Architecture, Error, Extent, Layout, Pack, Result, pack::header::Section};

/// Fails unless every layer of `model`, which errors call `name`, is in bundles.
pub(super) fn refuse_dense(model: &Architecture, name: &str, consequence: &str) -> Result<()> {
    if model.is_sparse() {
        return Ok(());
    }
    let problem = format!("its activation gives no exact zeros, so {consequence}");
    Err(Error::unsupported(name, problem, "Choose a model whose activation is a ReLU"))
}

/// Copies all but the predictors and the clusters to their places in `layout`.
pub(super) fn copy_kept(
    pack: &Pack,
    layout: &Layout,
    copy: &PackWriter,
    pipeline: &mut Pipeline,
) -> Result<()> {
    let old = &pack.manifest().layout;
    let kept = Extent { len: old.predictors_start(), ..layout.fixed };
    let fixed = Section { extent: old.fixed, checksum: old.fixed_checksum };
    copy_extent(pack, fixed, kept, copy, pipeline)?;
    old.tables().zip(layout.tables()).try_for_each(|(from, to)| {
        pack.pass_panels(from, |offset, panels| {
            copy.write_weights(to.extent, offset, panels)?;
            pipeline.advance(panels.len() as u64)
        })
    })
}

/// Checks all of `from`, and copies as much of it as `to` is long.
pub(super) fn copy_extent(
    pack: &Pack,
    from: Section,
    to: Extent,
    copy: &PackWriter,
    pipeline: &mut Pipeline,
) -> Result<()> {
    pack.bytes.pass(&from.extent.name(), from, |offset, bytes| {
        let kept = to.len.saturating_sub(offset).min(bytes.len() as u64);
        if kept > 0 {
            copy.write_weights(to, offset, &bytes[..kept as usize])?;
        }
        pipeline.advance(bytes.len() as u64)
    })
}
