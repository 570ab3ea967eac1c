//! A kernel's thread on a stack of its own.
//!
//! The scheduler and the fibers take turns with one `Worker`, so neither holds a reference to it across a switch.

use crate::check::Checker;
use crate::context::switch;
use crate::copies::Copies;
use crate::interface::{Exchanged, Gate, Meeting, Place, Room};
use crate::launch::Job;
use std::cell::Cell;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Ready,
    Paused,
    /// Waits for another thread of the block. If `again`, it has done nothing since it was last resumed.
    Stalled {
        again: bool,
    },
    AtBarrier,
    AtGate(Gate),
    Exchanging {
        meeting: Meeting,
        mask: u32,
        value: u32,
        source: u32,
    },
    Ended,
    /// Has ended the launch.
    Failed,
}

#[derive(Default)]
pub struct Fiber {
    /// Its number in the gang, where each block starts a new warp.
    pub number: u16,
    /// The last site that checked code named.
    pub site: u16,
    pub copies: Copies,
    /// At each `Gate`.
    pub arrivals: [u32; 2],
    pub warp_room: usize,
    pub block_room: usize,
    pub room: Option<Box<Room>>,
    pub place: Place,
    pub stack: usize,
    pub state: State,
    pub received: Exchanged,
}

pub struct Worker {
    pub job: *const Job,
    /// Null if the launch is not checked.
    pub checker: *mut Checker,
    pub scheduler: usize,
    pub running: *mut Fiber,
}

thread_local! {
    pub static WORKER: Cell<*mut Worker> = const { Cell::new(std::ptr::null_mut()) };
}

/// The launch's checker, which must not be held across a switch.
pub unsafe fn checker<'a>() -> Option<&'a mut Checker> {
    unsafe { (*WORKER.get()).checker.as_mut() }
}

/// Runs a suspended fiber until it gives control back.
pub unsafe fn resume(worker: *mut Worker, fiber: *mut Fiber) -> State {
    unsafe {
        (*worker).running = fiber;
        switch(&raw mut (*worker).scheduler, (*fiber).stack);
        (*fiber).state
    }
}

/// Returns to the scheduler until it resumes this fiber.
pub unsafe fn suspend(state: State) -> Exchanged {
    unsafe {
        let worker = WORKER.get();
        let fiber = (*worker).running;
        (*fiber).state = state;
        switch(&raw mut (*fiber).stack, (*worker).scheduler);
        (*fiber).received
    }
}

pub unsafe fn leave(state: State) -> ! {
    unsafe { suspend(state) };
    unreachable!("a fiber that has ended is never resumed")
}
