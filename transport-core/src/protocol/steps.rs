//! Steps: which are over, and what belongs to each.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeInclusive,
};

use super::{ids::Id, wire::Frame};
use crate::{Code, Error, Result};

/// Runs of consecutive dead steps that are remembered. Past that, the oldest is forgotten.
const MAX_RUNS: usize = 1 << 16;
/// Abort statuses that are remembered. Past that, the oldest only counts as ended.
const MAX_STATUSES: usize = 1 << 10;

/// The steps that one worker has aborted or ended.
#[derive(Default)]
pub struct Tombstones {
    /// Each run's first step, with its last and with when it last grew.
    runs: BTreeMap<u64, (u64, u64)>,
    /// The first step of each run, by when that last grew.
    by_age: BTreeMap<u64, u64>,
    insertions: u64,
    statuses: BTreeMap<u64, Error>,
    /// The steps of `statuses`, the oldest first.
    aborted: VecDeque<u64>,
}

impl Tombstones {
    /// The status of `step`, if it is dead.
    #[inline]
    pub fn check(&self, step: u64) -> Result<()> {
        if step == 0 || !self.contains(step) {
            return Ok(());
        }
        let ended =
            || Error::new(Code::Aborted, format!("step {step} has ended")).with_secondary(true);
        Err(self.statuses.get(&step).cloned().unwrap_or_else(ended))
    }

    fn contains(&self, step: u64) -> bool {
        self.runs.range(..=step).next_back().is_some_and(|(_, &(last, _))| step <= last)
    }

    /// Records that `steps` have ended, or that one was aborted with `status`.
    pub fn insert(&mut self, steps: RangeInclusive<u64>, status: Option<Error>) {
        let (mut first, mut last) = steps.into_inner();
        if let Some(status) = status.filter(|_| !self.contains(first)) {
            if self.statuses.insert(first, status).is_none() {
                self.aborted.push_back(first);
            }
            if self.aborted.len() > MAX_STATUSES {
                self.aborted.pop_front().map(|oldest| self.statuses.remove(&oldest));
            }
        }
        while let Some((&start, &(end, age))) =
            self.runs.range(..=last.saturating_add(1)).next_back()
            && end.saturating_add(1) >= first
        {
            self.runs.remove(&start);
            self.by_age.remove(&age);
            (first, last) = (first.min(start), last.max(end));
        }
        self.insertions += 1;
        self.runs.insert(first, (last, self.insertions));
        self.by_age.insert(self.insertions, first);
        if self.runs.len() > MAX_RUNS {
            self.by_age.pop_first().map(|(_, oldest)| self.runs.remove(&oldest));
        }
    }

    /// The frame that tells a peer of `step`, if it is dead.
    pub fn frame(&self, step: u64) -> Option<Frame<'_>> {
        self.contains(step).then(|| match self.statuses.get(&step) {
            Some(status) => Frame::Abort { step, status: status.into() },
            None => Frame::Ended { first: step, last: step },
        })
    }

    /// The frames for the latest `count` aborts, and then for as many runs, the oldest first.
    pub fn latest_frames(&self, count: usize) -> impl Iterator<Item = Frame<'_>> {
        let aborts = self.aborted.iter().rev().take(count).rev();
        let runs = Vec::from_iter(self.by_age.values().rev().take(count)).into_iter().rev();
        let runs = runs.map(|&first| Frame::Ended { first, last: self.runs[&first].0 });
        aborts.filter_map(|&step| self.frame(step)).chain(runs)
    }
}

/// The entries of one table by their step, so that an abort finds them. Step 0 cannot be aborted,
/// and is left out.
pub struct StepIndex<K>(BTreeSet<(u64, K)>);

impl<K> Default for StepIndex<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Id> StepIndex<K> {
    #[inline]
    pub fn insert(&mut self, step: u64, id: K) {
        if step != 0 {
            self.0.insert((step, id));
        }
    }

    #[inline]
    pub fn remove(&mut self, step: u64, id: K) {
        if step != 0 {
            self.0.remove(&(step, id));
        }
    }

    pub fn within(&self, steps: RangeInclusive<u64>) -> Vec<K> {
        let (first, last) = steps.into_inner();
        self.0.range((first, K::MIN)..=(last, K::MAX)).map(|&(_, id)| id).collect()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_oldest_steps_are_forgotten_first_whatever_their_numbers() {
        let steps = Vec::from_iter((0..MAX_RUNS as u64 + 10).map(|number| u64::MAX - 2 * number));
        let mut ours = Tombstones::default();
        for &step in &steps {
            ours.insert(step..=step, Some(Error::new(Code::Internal, "no")));
        }
        let mut theirs = Tombstones::default();
        for frame in ours.latest_frames(usize::MAX) {
            match frame {
                Frame::Abort { step, status } => {
                    theirs.insert(step..=step, Some(status.into_error()))
                }
                Frame::Ended { first, last } => theirs.insert(first..=last, None),
                other => panic!("{other:?}"),
            }
        }
        for mut dead in [ours, theirs] {
            dead.insert(1..=1, None);
            let codes = steps.iter().map(|step| dead.check(*step).err().map(|error| error.code()));
            let expected = [
                (None, 11),
                (Some(Code::Aborted), MAX_RUNS - MAX_STATUSES - 1),
                (Some(Code::Internal), MAX_STATUSES),
            ];
            assert!(codes.eq(expected.into_iter().flat_map(|(code, count)| vec![code; count])));
        }
    }

    proptest! {
        #[test]
        fn runs_merge_and_hold_just_their_steps(runs in prop::collection::vec((1..40u64, 0..4u64), 0..20)) {
            let mut dead = Tombstones::default();
            runs.iter().for_each(|&(first, more)| dead.insert(first..=first + more, None));
            let is_dead = |step| runs.iter().any(|&(first, more)| (first..=first + more).contains(&step));
            assert!((0..50).all(|step| dead.check(step).is_err() == is_dead(step)));
            let starts = (1..50).filter(|&step| is_dead(step) && !is_dead(step - 1)).count();
            assert_eq!((dead.runs.len(), dead.by_age.len()), (starts, starts));
        }
    }
}
