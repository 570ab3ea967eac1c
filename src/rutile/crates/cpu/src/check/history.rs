//! The accesses to one word of memory that a later access might race with.
//!
//! An access is forgotten only when another is kept that races with all that it would race with.

use super::clock::Time;
use super::order::{Order, THREADS};
use crate::interface::how;

#[derive(Clone, Copy, Default)]
pub struct Access {
    pub block: u32,
    pub time: Time,
    pub site: u16,
    /// The thread that made it, or that started it.
    pub thread: u16,
    pub agent: u16,
    /// Of the bits of `how`: `WRITES`, the scopes, and `ALIKE`.
    pub kind: u8,
    /// A bit for each byte of the word. An empty place has none.
    pub bytes: u8,
}

const LARGE_CROWD: usize = 2048;

pub const KIND: u32 = how::WRITES | how::BLOCK | how::DEVICE | how::ALIKE;

#[derive(Default)]
pub struct History {
    /// Enough for most words.
    few: [Access; 2],
    #[allow(clippy::box_collection, reason = "every word has a history, and few have crowds")]
    crowds: Option<Box<Vec<Crowd>>>,
}

/// Accesses of one kind to the same bytes. An access that does not conflict with the kind need not look at them.
struct Crowd {
    /// A copy of a member from the earliest block.
    oldest: Access,
    newest: Access,
    /// All members but the newest.
    earlier: Vec<Access>,
    has_agents: bool,
}

/// A new access.
pub struct Arrival<'a> {
    pub access: Access,
    pub order: &'a Order,
    /// Whether it writes the value that is there already.
    pub repeats: bool,
}

impl Arrival<'_> {
    #[inline]
    fn conflicts(&self, old: &Access) -> bool {
        let (new, old_kind) = (&self.access, u32::from(old.kind));
        let (either, both) = (u32::from(new.kind) | old_kind, u32::from(new.kind) & old_kind);
        if new.bytes & old.bytes == 0 || either & how::WRITES == 0 || both & how::DEVICE != 0 {
            return false;
        }
        let is_repeat = self.repeats && both & how::ALIKE != 0 && new.site == old.site;
        new.block != old.block || !(both & how::BLOCK != 0 || is_repeat)
    }

    #[inline]
    fn follows(&self, old: &Access) -> bool {
        self.order.precedes(old, self.access.thread)
    }

    /// Whether all of a crowd came before the block's last barrier.
    #[inline]
    fn is_past(&self, crowd: &Crowd) -> bool {
        !crowd.has_agents && crowd.oldest.block == self.access.block && crowd.newest.time < self.order.floor
    }

    /// Whether it conflicts with all that `old` conflicts with.
    #[inline]
    fn covers(&self, old: &Access) -> bool {
        let new = &self.access;
        let is_alike = new.kind == old.kind && (new.block == old.block || !old.is_for_block());
        old.bytes & !new.bytes == 0 && (is_alike || u32::from(new.kind) == how::WRITES)
    }
}

impl Access {
    fn is_for_block(&self) -> bool {
        u32::from(self.kind) & how::DEVICE == 0 && u32::from(self.kind) & (how::BLOCK | how::ALIKE) != 0
    }
}

impl History {
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Adds an access, or gives the one that it races with.
    #[inline]
    pub fn add(&mut self, arrival: &Arrival) -> Result<(), Access> {
        let new = arrival.access;
        for old in &mut self.few {
            let (conflicts, covers) = (arrival.conflicts(old), old.bytes != 0 && arrival.covers(old));
            if conflicts || covers {
                match arrival.follows(old) {
                    true if covers => old.bytes = 0,
                    false if conflicts => return Err(*old),
                    _ => {}
                }
            }
        }
        if let Some(crowds) = &mut self.crowds {
            for crowd in crowds.iter_mut().filter(|crowd| arrival.conflicts(&crowd.oldest)) {
                crowd.check(arrival)?;
            }
            if u32::from(new.kind) == how::WRITES {
                crowds.retain(|crowd| !arrival.covers(&crowd.oldest));
            } else if let Some(crowd) = crowds.iter_mut().find(|crowd| is_like(&crowd.oldest, &new)) {
                crowd.add(arrival);
                return Ok(());
            }
        }
        if let Some(free) = self.few.iter_mut().find(|old| old.bytes == 0) {
            *free = new;
        } else if !self.few.iter().any(|old| is_like(old, &new) && arrival.order.is_adrift(old)) {
            let crowds = self.crowds.get_or_insert_with(|| Box::new(Vec::with_capacity(1)));
            crowds.push(Crowd::of(new));
        }
        Ok(())
    }
}

/// Whether two accesses conflict with the same ones, if the older is of another block.
fn is_like(a: &Access, b: &Access) -> bool {
    (a.kind, a.bytes) == (b.kind, b.bytes) && (u32::from(a.kind) & how::ALIKE == 0 || a.site == b.site)
}

impl Crowd {
    fn of(access: Access) -> Self {
        Self { oldest: access, newest: access, earlier: Vec::new(), has_agents: access.agent >= THREADS }
    }

    fn check(&self, arrival: &Arrival) -> Result<(), Access> {
        if arrival.is_past(self) {
            return Ok(());
        }
        let mut members = self.earlier.iter().chain([&self.newest]);
        members.find(|old| arrival.conflicts(old) && !arrival.follows(old)).map_or(Ok(()), |old| Err(*old))
    }

    #[inline]
    fn add(&mut self, arrival: &Arrival) {
        let new = arrival.access;
        if arrival.order.is_adrift(&self.oldest) {
            *self = Self::of(self.oldest); // Whatever conflicts with the others races with this one.
            return;
        } else if arrival.is_past(self) {
            self.earlier.clear();
            self.oldest = new;
        } else if (self.newest.block, self.newest.agent) != (new.block, new.agent) {
            if self.earlier.len() == self.earlier.capacity() {
                self.make_room(arrival);
            }
            self.earlier.push(self.newest);
        }
        self.has_agents |= new.agent >= THREADS;
        self.newest = new;
    }

    /// Of a large crowd, keeps the newest access of each agent, or just one that is adrift.
    #[cold]
    fn make_room(&mut self, arrival: &Arrival) {
        let earlier = &mut self.earlier;
        if earlier.len() >= LARGE_CROWD {
            if let Some(adrift) = earlier.iter().find(|old| arrival.order.is_adrift(old)) {
                *earlier = vec![*adrift];
            }
            earlier.retain(|old| !(arrival.covers(old) && arrival.follows(old)));
            earlier.sort_unstable_by_key(|old| (old.block, old.agent, !old.time));
            earlier.dedup_by_key(|old| (old.block, old.agent));
            self.oldest = *earlier.first().unwrap_or(&self.newest);
        }
        earlier.reserve(earlier.len().max(4));
    }
}
