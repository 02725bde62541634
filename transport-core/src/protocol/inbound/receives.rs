//! The table of receives and fetches.

use std::ops::{Index, RangeInclusive};

use super::receive::Receive;
use crate::protocol::{
    IdMap,
    ids::{ReceiveId, ids_where},
    steps::StepIndex,
};

#[derive(Default)]
pub struct Receives {
    table: IdMap<ReceiveId, Box<Receive>>,
    by_step: StepIndex<ReceiveId>,
}

impl Index<ReceiveId> for Receives {
    type Output = Receive;

    fn index(&self, id: ReceiveId) -> &Receive {
        &self.table[&id]
    }
}

impl Receives {
    #[inline]
    pub fn insert(&mut self, id: ReceiveId, receive: Box<Receive>) {
        self.by_step.insert(receive.operation().step(), id);
        self.table.insert(id, receive);
    }

    #[inline]
    pub fn remove(&mut self, id: ReceiveId) -> Option<Box<Receive>> {
        let receive = self.table.remove(&id)?;
        self.by_step.remove(receive.operation().step(), id);
        Some(receive)
    }

    #[inline]
    pub fn get(&self, id: ReceiveId) -> Option<&Receive> {
        self.table.get(&id).map(|it| &**it)
    }

    pub fn get_mut(&mut self, id: ReceiveId) -> Option<&mut Receive> {
        self.table.get_mut(&id).map(|it| &mut **it)
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        self.table.values().map(|it| &**it)
    }

    pub fn ids_where(&self, mut chosen: impl FnMut(&Receive) -> bool) -> Vec<ReceiveId> {
        ids_where(&self.table, |it| chosen(it))
    }

    pub fn in_steps(&self, steps: RangeInclusive<u64>) -> Vec<ReceiveId> {
        self.by_step.within(steps)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty() && self.by_step.is_empty()
    }
}
