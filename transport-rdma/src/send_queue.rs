//! Back-pressure: jobs wait here, and go to the card in batches as its queue has room.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use transport_core::Result;

use crate::verbs::{QueuePair, Request};

/// Requests that belong together, and what has to live until they have completed.
pub(crate) struct Job<K> {
    requests: VecDeque<Request>,
    /// Batches that are with the card.
    posted: usize,
    /// The ticket whose destination it writes to.
    fills: Option<u32>,
    pub(crate) is_cancelled: bool,
    pub(crate) purpose: K,
}

pub(crate) struct SendQueue<K> {
    // Declared first, so that the card has let go before any job does.
    pub(crate) pair: QueuePair,
    /// The id of this queue's completions.
    id: u64,
    /// The most bytes in flight. With a limit, jobs take turns, so that a small one does not wait
    /// out a large one, and one with no bytes goes first. Without, they go in order.
    window: Option<usize>,
    jobs: HashMap<u64, Job<K>>,
    turns: VecDeque<u64>,
    /// Each batch's job, requests and bytes, oldest first, and the totals of those.
    batches: VecDeque<(u64, usize, usize)>,
    in_flight: (usize, usize),
    /// By ticket, the bytes still to be written. The WRITE that leaves none carries the immediate.
    unwritten: HashMap<u32, usize>,
}

impl<K> SendQueue<K> {
    pub(crate) fn new(pair: QueuePair, id: u64, window: Option<usize>) -> Self {
        let (jobs, turns, batches, in_flight, unwritten) = Default::default();
        Self { pair, id, window, jobs, turns, batches, in_flight, unwritten }
    }

    /// Queues a job of at least one request. `fills` is a ticket, and all that is to be written to
    /// it through this queue, by this job and others.
    ///
    /// # Safety
    /// `purpose`, with whatever outlives this queue's pair, must satisfy [`QueuePair::post`]'s contract.
    pub(crate) unsafe fn submit(
        &mut self,
        id: u64,
        requests: VecDeque<Request>,
        fills: Option<(u32, usize)>,
        purpose: K,
    ) {
        let jumps = self.window.is_some() && requests[0].bytes() == 0;
        if let Some((ticket, total)) = fills {
            self.unwritten.entry(ticket).or_insert(total);
        }
        let fills = fills.map(|(ticket, _)| ticket);
        self.jobs.insert(id, Job { requests, posted: 0, fills, is_cancelled: false, purpose });
        if jumps { self.turns.push_front(id) } else { self.turns.push_back(id) }
    }

    /// Posts what there is room for.
    pub(crate) fn post_pending(&mut self) -> Result<()> {
        let (depth, window) = (self.pair.capacity.sends, self.window.unwrap_or(usize::MAX));
        // With four batches in flight, the card has work while a completion is on its way to us.
        let most = (depth / 4, window / 4);
        while self.in_flight.0 + most.0 <= depth
            && self.in_flight.1 < window
            && let Some(id) = self.turns.pop_front()
        {
            let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.is_cancelled) else {
                continue;
            };
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < most.0
                && bytes < most.1
                && let Some(request) = job.requests.pop_front()
            {
                bytes += request.bytes();
                batch.push(request);
            }
            if let Some(Entry::Occupied(mut left)) = job.fills.map(|it| self.unwritten.entry(it)) {
                *left.get_mut() = left.get().saturating_sub(bytes);
                if let (0, Some(last)) = (*left.get(), batch.last_mut()) {
                    last.set_immediate(left.remove_entry().0);
                }
            }
            match self.window {
                _ if job.requests.is_empty() => {}
                Some(_) => self.turns.push_back(id),
                None => self.turns.push_front(id),
            }
            job.posted += 1;
            self.batches.push_back((id, batch.len(), bytes));
            self.in_flight = (self.in_flight.0 + batch.len(), self.in_flight.1 + bytes);
            // SAFETY: `submit`'s caller vouched for the job, which stays until this has completed.
            unsafe { self.pair.post(&mut batch, self.id) }?;
        }
        Ok(())
    }

    /// The oldest batch has completed. Returns its job, if that was the end of it.
    pub(crate) fn complete(&mut self) -> Option<Job<K>> {
        let (id, requests, bytes) = self.batches.pop_front()?;
        self.in_flight = (self.in_flight.0 - requests, self.in_flight.1 - bytes);
        self.jobs.get_mut(&id)?.posted -= 1;
        self.take_if_over(id)
    }

    /// Posts no more of a job. Returns it, unless the card is still at work on it.
    pub(crate) fn cancel(&mut self, id: u64) -> Option<Job<K>> {
        let job = self.jobs.get_mut(&id)?;
        (job.is_cancelled, job.requests) = (true, VecDeque::new());
        self.take_if_over(id)
    }

    fn take_if_over(&mut self, id: u64) -> Option<Job<K>> {
        let Entry::Occupied(job) = self.jobs.entry(id) else { return None };
        (job.get().posted == 0 && job.get().requests.is_empty()).then(|| job.remove())
    }

    /// Cancels the jobs that `chosen` picks, which are all that there will be for `ticket`.
    pub(crate) fn cancel_ticket(
        &mut self,
        ticket: u32,
        chosen: impl Fn(&K) -> bool,
    ) -> Vec<Job<K>> {
        self.unwritten.remove(&ticket);
        let ids = self.jobs.iter().filter(|(_, job)| chosen(&job.purpose)).map(|(id, _)| *id);
        Vec::from_iter(ids).into_iter().filter_map(|id| self.cancel(id)).collect()
    }

    pub(crate) fn has(&self, id: u64) -> bool {
        self.jobs.contains_key(&id)
    }
}
