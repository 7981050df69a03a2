//! The cache's bookkeeping: the only code that moves clusters between segments.
//!
//! Policies write [`Heat`] and nothing else. However they score, the segments keep to their
//! capacity and a slot that is leased is not reused.

use std::{cmp::Reverse, mem};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Slot;

use super::{CacheSegment, Heat, Member, Residency, SegmentPair, Standing};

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
        Ok(segments.iter().map(|segment| segment.capacity as isize - segment.len() as isize).sum())
    }

    /// Frees the slot of the streamed cluster with the weakest claim, if that is no more than `most`.
    ///
    /// One that has not been ranked yet gets its chance at the hot segment first, or a layer with
    /// more misses than slots would never get into the cache.
    pub fn evict(&mut self, pair: SegmentPair, most: Standing) -> Result<Option<Slot>> {
        let [mut hot, mut stream] = self.segments.get_many_mut([pair.hot, pair.stream])?;
        let claims = claims(&self.clusters, &stream).filter(|&(standing, _)| standing <= most);
        let Some((standing, weakest)) =
            claims.min_by_key(|&(standing, member)| (standing, Reverse(member)))
        else {
            return Ok(None);
        };
        let rival =
            (standing == Standing::Used).then(|| coldest(&self.clusters, &mut hot)).flatten();
        let victim = match rival {
            Some(rival) if rival > weakest && !is_leased(&self.clusters, rival.cluster) => {
                hot.remove(rival.cluster);
                transfer(
                    &mut self.clusters,
                    weakest.cluster,
                    [&mut stream, &mut hot],
                    Residency::Hot,
                )?;
                rival.cluster
            }
            _ => {
                stream.remove(weakest.cluster);
                weakest.cluster
            }
        };
        Ok(take_slot(&mut self.clusters.get_mut(victim)?.0))
    }

    /// Fills the hot segment with the hottest clusters in memory, and no more than it may hold.
    pub fn rank(&mut self, pair: SegmentPair) -> Result {
        let [mut hot, mut stream] = self.segments.get_many_mut([pair.hot, pair.stream])?;
        hot.stale = true;
        loop {
            while hot.len() > hot.capacity
                && let Some(coldest) = coldest(&self.clusters, &mut hot)
            {
                let demote = |slot| Residency::Streamed(slot, Standing::Ranked);
                transfer(&mut self.clusters, coldest.cluster, [&mut hot, &mut stream], demote)?;
            }
            let ranked = claims(&self.clusters, &stream)
                .filter(|&(standing, _)| standing == Standing::Ranked);
            let Some(hottest) = ranked.map(|(_, member)| member).min() else { return Ok(()) };
            if hot.len() == hot.capacity
                && coldest(&self.clusters, &mut hot).is_none_or(|coldest| coldest <= hottest)
            {
                return Ok(());
            }
            transfer(&mut self.clusters, hottest.cluster, [&mut stream, &mut hot], Residency::Hot)?;
        }
    }
}

/// The clusters of a stream segment that have landed and are not in use.
fn claims<'a>(
    clusters: &'a Clusters,
    stream: &'a CacheSegment,
) -> impl Iterator<Item = (Standing, Member)> + 'a {
    stream.clusters().filter_map(|cluster| match clusters.get(cluster) {
        Ok((Residency::Streamed(slot, standing), &Heat(heat))) if !slot.is_leased() => {
            Some((*standing, Member { cluster, heat }))
        }
        _ => None,
    })
}

fn coldest(clusters: &Clusters, segment: &mut CacheSegment) -> Option<Member> {
    segment.coldest(|cluster| clusters.get(cluster).map_or(f64::MIN, |(_, heat)| heat.0))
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
    let (mut residency, heat) = clusters.get_mut(cluster)?;
    *residency =
        place(take_slot(&mut residency).ok_or("a cluster that is not in memory cannot be moved")?);
    from.remove(cluster);
    to.insert(cluster, heat.0);
    Ok(())
}

fn take_slot(residency: &mut Residency) -> Option<Slot> {
    match mem::take(residency) {
        Residency::Streamed(slot, _) | Residency::Hot(slot) => Some(slot),
        Residency::Flash | Residency::Reading(_) => None,
    }
}
