//! Happens-before: which earlier accesses each thread of the running block is ordered after.
//!
//! A block has one time, which moves on at each release. An access bears the time at which it was made, and is ordered
//! before a thread whose clock has a later time for its agent. An agent is a thread, a thread's copies, or the
//! asynchronous work that completes on one synchronisation object.
//!
//! A gang of blocks that run at once counts as one block here, and in the rest of the checker.

use super::Map;
use super::clock::{Clock, LEVEL, Time};
use super::history::Access;
use crate::fault::{Checked, fault};
use crate::interface::{Status, how};
use std::ops::Range;

const AGENT_BITS: u32 = 3 * LEVEL;
/// The agents below this are the block's threads. As many again are their copies.
pub const THREADS: u16 = 1 << (AGENT_BITS - 2);

/// An address, and a key such as the phase.
pub type Object = (usize, u32);

/// The accesses that come before some point. The running block's are apart, because only they keep changing.
#[derive(Clone, Default)]
struct Known {
    /// By agent.
    near: Clock,
    /// By block and agent.
    far: Clock,
}

/// What is known within the block, and what of that the other blocks may learn.
#[derive(Clone, Default)]
struct Scoped {
    block: Known,
    device: Known,
}

#[derive(Clone, Default)]
struct Thread {
    clock: Known,
    /// What its fences have released, for its later atomic writes to carry.
    fenced: Scoped,
    /// What its atomic reads have met, for its later fences to acquire.
    met: Scoped,
}

/// What an atomic variable's value carries.
#[derive(Default)]
struct Carried {
    clocks: Scoped,
    /// The block that was running when it was last used.
    block: u32,
}

#[derive(Default)]
struct Released {
    clock: Known,
    agent: Option<u16>,
}

#[derive(Default)]
pub struct Order {
    pub block: u32,
    pub now: Time,
    /// The time of the last barrier.
    pub floor: Time,
    key_bits: u32,
    threads: Vec<Thread>,
    variables: Map<usize, Carried>,
    objects: Map<Object, Released>,
    agents: u16,
    /// For each block so far, the time of its last release to other blocks.
    published: Vec<Time>,
}

impl Order {
    pub fn new(blocks: u64, threads: usize) -> Self {
        let key_bits = AGENT_BITS + blocks.next_power_of_two().ilog2().next_multiple_of(LEVEL);
        Self { key_bits, threads: vec![Thread::default(); threads], ..Self::default() }
    }

    pub fn start_block(&mut self, block: u32) {
        (self.block, self.now, self.floor, self.agents) = (block, 0, 0, 2 * THREADS);
        self.threads.fill(Thread::default());
        self.objects.clear();
        self.published.push(0);
    }

    /// Whether an earlier access happens before what `thread` does now.
    #[inline]
    pub fn precedes(&self, access: &Access, thread: u16) -> bool {
        let known = || &self.threads[usize::from(thread)].clock;
        if access.block != self.block {
            return access.time < known().far.get(self.key_bits, key(access.block, access.agent));
        }
        access.agent == thread
            || (access.agent < THREADS && access.time < self.floor)
            || access.time < known().near.get(AGENT_BITS, access.agent.into())
    }

    /// Whether an access is from a block that has ended, and can never be ordered before anything.
    #[inline]
    pub fn is_adrift(&self, access: &Access) -> bool {
        access.block != self.block && access.time >= self.published[access.block as usize]
    }

    /// Gives the time before.
    pub fn tick(&mut self) -> Checked<Time> {
        self.now = self.now.checked_add(1).ok_or_else(|| {
            fault(Status::Limit, "synchronises more than 2^32 times in a block, too often to check".into())
        })?;
        Ok(self.now - 1)
    }

    /// All that happens before this point of a thread.
    fn past(&mut self, thread: u16, how: u32) -> Checked<Known> {
        self.tick()?;
        if how & how::DEVICE != 0 {
            self.published[self.block as usize] = self.now;
        }
        let mut past = Known::work_of(thread, 0, self.now);
        past.join(&self.threads[usize::from(thread)].clock);
        Ok(past)
    }

    /// Of the block whose threads have these numbers.
    pub fn barrier(&mut self, members: Range<u16>) -> Checked {
        self.tick()?;
        let mut work = Known::default();
        if self.threads.len() - members.len() < 32 {
            (self.floor, work) = (self.now, Known::work_of(0, 2 * LEVEL, self.now));
        } else {
            members.clone().step_by(32).for_each(|first| work.join(&Known::work_of(first, LEVEL, self.now)));
        }
        self.meet(work, members.map(usize::from));
        Ok(())
    }

    /// `first` is the warp's first thread.
    pub fn warp_barrier(&mut self, first: u16, lanes: u32) -> Checked {
        self.tick()?;
        let members = (0..32).filter(move |lane| lanes >> lane & 1 == 1).map(move |lane| first + lane);
        let mut work = Known::default();
        if lanes == u32::MAX {
            work = Known::work_of(first, LEVEL, self.now);
        } else {
            members.clone().for_each(|thread| work.join(&Known::work_of(thread, 0, self.now)));
        }
        self.meet(work, members.map(usize::from));
        Ok(())
    }

    fn meet(&mut self, work: Known, members: impl Iterator<Item = usize> + Clone) {
        let mut all = Known::default();
        members.clone().for_each(|thread| all.join(&self.threads[thread].clock));
        all.join(&work);
        members.for_each(|thread| self.threads[thread].clock = all.clone());
    }

    pub fn fence(&mut self, thread: u16, how: u32) -> Checked {
        if how & how::ACQUIRES != 0 {
            let Thread { clock, met, .. } = &mut self.threads[usize::from(thread)];
            clock.join(&std::mem::take(&mut met.block));
            if how & how::DEVICE != 0 {
                clock.join(&std::mem::take(&mut met.device));
            }
        }
        if how & how::RELEASES != 0 {
            let past = self.past(thread, how)?;
            self.threads[usize::from(thread)].fenced.set(past, how);
        }
        Ok(())
    }

    /// A store starts afresh what a variable carries, and an update adds to it.
    pub fn atomic(&mut self, thread: u16, address: usize, how: u32) -> Checked {
        let own = &mut self.threads[usize::from(thread)];
        if how & how::READS == 0 {
            self.variables.remove(&address);
        } else if let Some(carried) = self.variables.get_mut(&address) {
            if carried.block != self.block {
                let Known { near, mut far } = std::mem::take(&mut carried.clocks).device;
                far.join(&near.placed(AGENT_BITS, key(carried.block, 0), self.key_bits));
                (carried.block, carried.clocks.device.far) = (self.block, far);
            }
            let acquires = how & how::ACQUIRES != 0;
            if acquires { &mut own.clock } else { &mut own.met.block }.join(&carried.clocks.block);
            if how & how::DEVICE != 0 {
                if acquires { &mut own.clock } else { &mut own.met.device }.join(&carried.clocks.device);
            }
        }
        if how & how::WRITES == 0 || (how & how::RELEASES == 0 && matches!(own.fenced.block.near, Clock::Flat(0))) {
            return Ok(());
        }
        let mut released = own.fenced.clone();
        if how & how::RELEASES != 0 {
            released.set(self.past(thread, how)?, how);
        }
        let carried = self.variables.entry(address).or_default();
        carried.block = self.block;
        carried.clocks.block.join(&released.block);
        if how & how::DEVICE != 0 {
            carried.clocks.device.join(&released.device);
        }
        Ok(())
    }

    /// After a plain write, a variable carries nothing.
    #[inline]
    pub fn overwrite(&mut self, address: usize, bytes: usize) {
        if !self.variables.is_empty() {
            (address..address + bytes).step_by(4).for_each(|word| drop(self.variables.remove(&word)));
        }
    }

    pub fn release(&mut self, thread: u16, object: Object) -> Checked {
        let past = self.past(thread, how::BLOCK)?;
        self.objects.entry(object).or_default().clock.join(&past);
        Ok(())
    }

    pub fn acquire(&mut self, thread: u16, object: Object) -> Checked {
        self.tick()?;
        if let Some(released) = self.objects.get(&object) {
            let work = released.agent.map(|agent| Known::work_of(agent, 0, self.now)).unwrap_or_default();
            let clock = &mut self.threads[usize::from(thread)].clock;
            clock.join(&released.clock);
            clock.join(&work);
        }
        Ok(())
    }

    /// The agent of the asynchronous work that completes on an object.
    pub fn agent_of(&mut self, object: Object) -> Checked<u16> {
        let agent = *self.objects.entry(object).or_default().agent.get_or_insert_with(|| {
            self.agents += 1;
            self.agents - 1
        });
        if agent >> AGENT_BITS != 0 {
            return Err(fault(Status::Limit, "has too many kinds of asynchronous work to check".into()));
        }
        Ok(agent)
    }

    /// Orders a thread after its copies, up to the one that it started at `last`.
    pub fn await_copies(&mut self, thread: u16, last: Time) {
        let work = Known::work_of(THREADS + thread, 0, last + 1);
        self.threads[usize::from(thread)].clock.join(&work);
    }
}

impl Known {
    /// All that the agents that equal `agent` but for their `low` bits have done before `time`.
    fn work_of(agent: u16, low: u32, time: Time) -> Self {
        Self { near: Clock::Flat(time).placed(low, agent.into(), AGENT_BITS), far: Clock::default() }
    }

    fn join(&mut self, other: &Self) {
        self.near.join(&other.near);
        self.far.join(&other.far);
    }
}

impl Scoped {
    fn set(&mut self, clock: Known, how: u32) {
        if how & how::DEVICE != 0 {
            self.device = clock.clone();
        }
        self.block = clock;
    }
}

fn key(block: u32, agent: u16) -> u64 {
    u64::from(block) << AGENT_BITS | u64::from(agent)
}
