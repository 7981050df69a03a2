//! The cache's bookkeeping: the only code that moves clusters between segments.
//!
//! Policies write [`Heat`] and nothing else. However they score, the segments keep to their
//! capacity and a slot that is leased is not reused.

use std::{cmp::Ordering, mem};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Slot;

use super::{CacheSegment, Heat, Residency, SegmentPair, Standing};

type Clusters<'w, 's> = Query<'w, 's, (&'static mut Residency, &'static Heat)>;

#[derive(SystemParam)]
pub(crate) struct Cache<'w, 's> {
    pub clusters: Clusters<'w, 's>,
    pub segments: Query<'w, 's, &'static mut CacheSegment>,
}

impl Cache<'_, '_> {
    /// How many more slots the pair may hold. It is negative if they hold too many.
    pub fn room(&self, pair: SegmentPair) -> Result<isize> {
        let segments = self.segments.get_many([pair.hot, pair.stream])?;
        Ok(segments
            .iter()
            .map(|segment| segment.capacity as isize - segment.clusters.len() as isize)
            .sum())
    }

    /// Frees the slot of the streamed cluster with the weakest claim, if that is no more than `most`.
    ///
    /// One that has not been ranked yet gets its chance at the hot segment first, or a layer with
    /// more misses than slots would never get into the cache.
    pub fn evict(&mut self, pair: SegmentPair, most: Standing) -> Result<Option<Slot>> {
        let [mut hot, mut stream] = self.segments.get_many_mut([pair.hot, pair.stream])?;
        let claims =
            stream.clusters.iter().filter_map(|&cluster| match self.clusters.get(cluster) {
                Ok((Residency::Streamed(slot, standing), heat))
                    if *standing <= most && !slot.is_leased() =>
                {
                    Some((*standing, (cluster, heat.0)))
                }
                _ => None,
            });
        let Some((standing, weakest)) =
            claims.min_by(|a, b| a.0.cmp(&b.0).then(by_heat(&a.1, &b.1)))
        else {
            return Ok(None);
        };
        let rival = (standing == Standing::Used).then(|| coldest(&self.clusters, &hot)).flatten();
        let victim = match rival {
            Some(rival)
                if by_heat(&rival, &weakest).is_lt() && !is_leased(&self.clusters, rival.0) =>
            {
                transfer(&mut self.clusters, weakest.0, [&mut stream, &mut hot], Residency::Hot)?;
                hot.remove(rival.0);
                rival.0
            }
            _ => {
                stream.remove(weakest.0);
                weakest.0
            }
        };
        Ok(take_slot(&mut self.clusters.get_mut(victim)?.0))
    }

    /// Fills the hot segment with the hottest clusters in memory, and no more than it may hold.
    pub fn rank(&mut self, pair: SegmentPair) -> Result {
        let [mut hot, mut stream] = self.segments.get_many_mut([pair.hot, pair.stream])?;
        loop {
            let candidates =
                stream.clusters.iter().filter_map(|&cluster| match self.clusters.get(cluster) {
                    Ok((Residency::Streamed(_, Standing::Ranked), heat)) => Some((cluster, heat.0)),
                    _ => None,
                });
            let hottest = candidates.max_by(by_heat);
            let overfull = hot.clusters.len() > hot.capacity;
            if hottest.is_none() && !overfull {
                return Ok(());
            }
            if let Some((cluster, _)) = hottest.filter(|_| hot.clusters.len() < hot.capacity) {
                transfer(&mut self.clusters, cluster, [&mut stream, &mut hot], Residency::Hot)?;
                continue;
            }
            match coldest(&self.clusters, &hot) {
                Some(coldest)
                    if overfull
                        || hottest.is_some_and(|hottest| by_heat(&hottest, &coldest).is_gt()) =>
                {
                    let demote = |slot| Residency::Streamed(slot, Standing::Ranked);
                    transfer(&mut self.clusters, coldest.0, [&mut hot, &mut stream], demote)?;
                }
                _ => return Ok(()),
            }
        }
    }
}

fn by_heat(a: &(Entity, f64), b: &(Entity, f64)) -> Ordering {
    a.1.total_cmp(&b.1)
}

fn coldest(clusters: &Clusters, segment: &CacheSegment) -> Option<(Entity, f64)> {
    segment
        .clusters
        .iter()
        .filter_map(|&cluster| Some((cluster, clusters.get(cluster).ok()?.1.0)))
        .min_by(by_heat)
}

fn is_leased(clusters: &Clusters, cluster: Entity) -> bool {
    clusters.get(cluster).is_ok_and(|(residency, _)| residency.slot().is_some_and(Slot::is_leased))
}

/// Moves a cluster to another segment. Its weights stay where they are.
fn transfer(
    clusters: &mut Clusters,
    cluster: Entity,
    [from, to]: [&mut CacheSegment; 2],
    place: impl FnOnce(Slot) -> Residency,
) -> Result {
    let (mut residency, _) = clusters.get_mut(cluster)?;
    *residency =
        place(take_slot(&mut residency).ok_or("a cluster that is not in memory cannot be moved")?);
    from.remove(cluster);
    to.clusters.push(cluster);
    Ok(())
}

fn take_slot(residency: &mut Residency) -> Option<Slot> {
    match mem::take(residency) {
        Residency::Streamed(slot, _) | Residency::Hot(slot) => Some(slot),
        Residency::Flash | Residency::Reading(_) => None,
    }
}
