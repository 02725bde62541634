//! Aborting and ending steps.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::RangeInclusive,
};

use super::{Id, LOCAL, Machine, PeerId, Status, frame::Frame, ids_where};
use crate::{Code, Error, Result};

/// Runs of consecutive dead steps that are remembered. Past that, the oldest is forgotten.
const MAX_RUNS: usize = 1 << 16;
/// Abort statuses that are remembered. Past that, the oldest only counts as ended.
const MAX_STATUSES: usize = 1 << 10;

/// The steps that one worker has aborted or ended.
#[derive(Default)]
pub(super) struct Tombstones {
    /// Each run's first step, with its last and with when it last grew.
    runs: BTreeMap<u64, (u64, u64)>,
    /// The first step of each run, by when that last grew.
    by_age: BTreeMap<u64, u64>,
    burials: u64,
    statuses: BTreeMap<u64, Error>,
    /// The steps of `statuses`, the oldest first.
    aborted: VecDeque<u64>,
}

impl Tombstones {
    /// The status of `step`, if it is dead.
    #[inline]
    pub(super) fn check(&self, step: u64) -> Result<()> {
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

    fn bury(&mut self, steps: RangeInclusive<u64>, status: Option<Error>) {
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
        self.burials += 1;
        self.runs.insert(first, (last, self.burials));
        self.by_age.insert(self.burials, first);
        if self.runs.len() > MAX_RUNS {
            self.by_age.pop_first().map(|(_, oldest)| self.runs.remove(&oldest));
        }
    }

    /// The frames that tell a new session all of this, with the runs in their order of age.
    pub(super) fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        let aborts = self.aborted.iter().filter(|step| self.contains(**step));
        let aborts =
            aborts.map(|&step| Frame::Abort { step, status: (&self.statuses[&step]).into() });
        aborts.chain(
            self.by_age.values().map(|&first| Frame::Ended { first, last: self.runs[&first].0 }),
        )
    }
}

impl<L: Clone> Machine<L> {
    /// Aborts `step` with `status`, or ends it. The first status wins.
    pub(crate) fn abort(&mut self, step: u64, status: Option<Error>) -> Result<()> {
        if step == 0 {
            return Err(Error::invalid("step 0 cannot be aborted or ended"));
        }
        if self.dead_steps.check(step).is_err() {
            return Ok(());
        }
        let status = status.map(|status| {
            let secondary = matches!(status.code(), Code::Cancelled | Code::Aborted);
            Status::from(&status).into_error().with_secondary(secondary)
        });
        let frame = match &status {
            Some(status) => Frame::Abort { step, status: status.into() },
            None => Frame::Ended { first: step, last: step },
        };
        for peer in ids_where(&self.peers, |peer| peer.session.is_some()) {
            if peer != LOCAL {
                self.tell(peer, &frame);
            }
        }
        self.dead_steps.bury(step..=step, status);
        let Err(error) = self.dead_steps.check(step) else { return Ok(()) };
        self.fail_all(self.in_steps(step..=step), &error);
        Ok(())
    }

    fn in_steps(&self, steps: RangeInclusive<u64>) -> Vec<Id> {
        let (first, last) = steps.into_inner();
        self.by_step.range((first, 0)..=(last, Id::MAX)).map(|&(_, id)| id).collect()
    }

    /// Fails `ids`. Waiting receives go first, so that none is handed a value that another gives up.
    pub(super) fn fail_all(&mut self, ids: Vec<Id>, error: &Error) {
        let waits = |id: &Id| self.receives.get(id).is_some_and(|receive| receive.is_waiting());
        let (waiting, rest): (Vec<_>, Vec<_>) = ids.into_iter().partition(waits);
        waiting.into_iter().rev().chain(rest).for_each(|id| _ = self.fail(id, error.clone()));
    }

    /// The peer aborted or ended these steps. It revokes and drops its values itself, so what is
    /// left is the receives that wait for it.
    pub(super) fn on_abort(
        &mut self,
        peer: PeerId,
        steps: RangeInclusive<u64>,
        status: Option<Status<'_>>,
    ) -> Result<()> {
        if steps.is_empty() || *steps.start() == 0 {
            return Err(Error::protocol("it ended step 0"));
        }
        let Some(session) = self.session(peer) else { return Ok(()) };
        session.dead_steps.bury(steps.clone(), status.map(Status::into_error));
        for id in self.in_steps(steps) {
            if let Some(receive) = self.receives.get(&id)
                && (receive.head.peer == peer && receive.is_waiting())
                && let step = receive.head.step
                && let Some(Err(error)) = self.session(peer).map(|it| it.dead_steps.check(step))
            {
                self.fail_receive(id, error);
            }
        }
        Ok(())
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
            ours.bury(step..=step, Some(Error::new(Code::Internal, "no")));
        }
        let mut theirs = Tombstones::default();
        for frame in ours.frames() {
            match frame {
                Frame::Abort { step, status } => {
                    theirs.bury(step..=step, Some(status.into_error()))
                }
                Frame::Ended { first, last } => theirs.bury(first..=last, None),
                other => panic!("{other:?}"),
            }
        }
        for mut dead in [ours, theirs] {
            dead.bury(1..=1, None);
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
            runs.iter().for_each(|&(first, more)| dead.bury(first..=first + more, None));
            let is_dead = |step| runs.iter().any(|&(first, more)| (first..=first + more).contains(&step));
            assert!((0..50).all(|step| dead.check(step).is_err() == is_dead(step)));
            let starts = (1..50).filter(|&step| is_dead(step) && !is_dead(step - 1)).count();
            assert_eq!((dead.runs.len(), dead.by_age.len()), (starts, starts));
        }
    }
}
