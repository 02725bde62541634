//! What senders and receivers have reported, and whether it adds up.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use crate::messages::{Edge, Event, Id, Outcome, Span};

/// How long after a restart a peer may still be finding out about the death.
const AFTERMATH: Duration = Duration::from_secs(1);
/// How long a receiver may take to report a value, on a host that is overloaded.
const REPORTING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Ledger {
    sent: Vec<(Id, Outcome, bool, Span)>,
    received: HashSet<Id>,
    bytes: usize,
    /// The last serial number on each edge from each life.
    latest: HashMap<(Edge, u64), u64>,
    lost: Vec<(usize, String, Span)>,
    /// By worker: from each kill until its next life was announced.
    outages: HashMap<usize, Vec<Span>>,
}

impl Ledger {
    pub fn enter(&mut self, event: Event) -> Result<(), String> {
        match event {
            Event::Sent { id, outcome, cancelled, during } => {
                self.sent.push((id, outcome, cancelled, during))
            }
            Event::Received { id, len } => {
                self.bytes += len;
                if !self.received.insert(id) {
                    return Err(format!("{id:?} was received twice"));
                }
                if self.latest.insert((id.edge, id.life), id.serial) > Some(id.serial) {
                    return Err(format!("{id:?} was received out of order"));
                }
            }
            Event::Lost { peer, error, during } => self.lost.push((peer, error, during)),
            Event::Wrong(why) => return Err(why),
            Event::Listening(_) | Event::Done(_) => {}
        }
        Ok(())
    }

    pub fn note_outage(&mut self, worker: usize, outage: Span) {
        self.outages.entry(worker).or_default().push(outage);
    }

    fn outages(&self, worker: usize) -> impl Iterator<Item = Span> {
        self.outages.get(&worker).into_iter().flatten().copied()
    }

    fn was_down(&self, worker: usize, (began, ended): Span) -> bool {
        self.outages(worker).any(|(killed, back)| killed <= ended && began <= back + AFTERMATH)
    }

    /// Checks what can only be checked at the end, and sums up.
    pub fn close(&self) -> Result<String, String> {
        // A receiver may be killed between taking a value and saying so: once for each edge and kill.
        let mut unreported = HashSet::new();
        let (mut delivered, mut withdrawn, mut failed) = (0, 0, 0);
        for &(id, ref outcome, cancelled, (began, ended)) in &self.sent {
            let (to, received) = (id.edge.to, self.received.contains(&id));
            match outcome {
                Outcome::Delivered => {
                    let near = |&(killed, back): &Span| killed < ended + REPORTING && began <= back;
                    let mut kills = self.outages(to).filter(near);
                    if !received && !kills.any(|outage| unreported.insert((id.edge, outage))) {
                        return Err(format!("{id:?} was delivered, but never received"));
                    }
                    delivered += 1;
                }
                Outcome::NotDelivered(why) if received => {
                    return Err(format!("{id:?} was received, but its delivery says: {why}"));
                }
                _ if cancelled => withdrawn += 1,
                _ if self.was_down(to, (began, ended)) => failed += 1,
                _ => return Err(format!("{id:?} failed between unharmed workers: {outcome:?}")),
            }
        }
        let groundless = self.lost.iter().find(|(peer, _, during)| !self.was_down(*peer, *during));
        if let Some((_, error, _)) = groundless {
            return Err(format!("a receive failed between unharmed workers: {error}"));
        }
        if delivered == 0 {
            return Err("no value was delivered".into());
        }
        Ok(format!(
            "{} values received and checked ({:.1} GB); {delivered} deliveries succeeded, \
             {withdrawn} were cancelled, and {failed} failed with one of {} kills",
            self.received.len(),
            self.bytes as f64 / 1e9,
            self.outages.values().map(Vec::len).sum::<usize>(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(serial: u64) -> Id {
        Id { edge: Edge { from: 0, to: 1, fixed: false }, life: 1, serial }
    }

    fn at(second: u64) -> Span {
        (Duration::from_secs(second), Duration::from_secs(second + 1))
    }

    fn sent(serial: u64, outcome: Outcome, second: u64) -> Event {
        Event::Sent { id: id(serial), outcome, cancelled: false, during: at(second) }
    }

    fn received(serial: u64) -> Event {
        Event::Received { id: id(serial), len: 1 }
    }

    /// After one good value, and with the receiver killed in second 100.
    fn judge(events: Vec<Event>) -> Result<String, String> {
        let mut ledger = Ledger::default();
        ledger.note_outage(1, at(100));
        let mut events = [sent(5, Outcome::Delivered, 0), received(5)].into_iter().chain(events);
        events.try_for_each(|event| ledger.enter(event)).and_then(|()| ledger.close())
    }

    #[test]
    fn each_kind_of_fault_is_found_and_a_kill_excuses_only_what_it_can_cause() {
        let (delivered, failed) = (|| Outcome::Delivered, || Outcome::NotDelivered(String::new()));
        let lost = |second| Event::Lost { peer: 1, error: String::new(), during: at(second) };
        judge(vec![sent(6, delivered(), 99), sent(7, failed(), 100), lost(100)]).unwrap();
        for (events, fault) in [
            (vec![received(5)], "twice"),
            (vec![received(4)], "out of order"),
            (vec![sent(6, delivered(), 50)], "never received"),
            (vec![sent(6, delivered(), 99), sent(7, delivered(), 99)], "never received"),
            (vec![sent(6, failed(), 100), received(6)], "its delivery says"),
            (vec![sent(6, failed(), 50)], "unharmed"),
            (vec![sent(6, failed(), 103)], "unharmed"),
            (vec![lost(50)], "unharmed"),
        ] {
            assert!(judge(events).unwrap_err().contains(fault), "{fault}");
        }
    }
}
