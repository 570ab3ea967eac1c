//! Runs blocks on one operating-system thread.
//!
//! Kernel code always runs on a fiber, so that a panic can leave it from any depth. A kernel without barriers gets one
//! fiber, which loops over blocks. Otherwise each thread has a fiber, and the scheduler resumes them warp by warp.
//! As on a GPU, a thread that has ended is not waited for.
//!
//! The scheduler and the fibers take turns with one `Worker`, so neither holds a reference to it across a switch.

use crate::context::{prepare, switch};
use crate::copies::Copies;
use crate::interface::{Exchanged, Place, Services, Status};
use crate::launch::Job;
use crate::memory::Region;
use std::cell::{Cell, RefCell};

const WARP_ROOM: usize = size_of::<[[u64; 8]; 32]>();

pub const SERVICES: Services = Services { place, barrier, exchange, pause, abandon, warp_room, copy, commit, wait };

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Ready,
    Paused,
    AtBarrier,
    Exchanging {
        mask: u32,
        value: u32,
        source: u32,
    },
    Ended,
    Panicked,
}

#[derive(Default)]
struct Fiber {
    copies: Copies,
    warp_room: usize,
    place: Place,
    stack: usize,
    state: State,
    received: Exchanged,
}

struct Worker {
    job: *const Job,
    scheduler: usize,
    running: *mut Fiber,
}

/// What a thread keeps between launches.
#[derive(Default)]
struct Storage {
    stacks: Region,
    shared: Region,
    warp_rooms: Region,
    fibers: Vec<Fiber>,
}

thread_local! {
    static WORKER: Cell<*mut Worker> = const { Cell::new(std::ptr::null_mut()) };
    static STORAGE: RefCell<Storage> = RefCell::default();
}

/// Runs blocks of `job` until none is left.
pub fn work_on(job: &Job) {
    STORAGE.with_borrow_mut(|storage| {
        if storage.lay_out(job).is_none() {
            return job.fail(Status::OutOfMemory, [0; 3]);
        }
        let mut worker = Worker { job, scheduler: 0, running: std::ptr::null_mut() };
        WORKER.set(&raw mut worker);
        let fibers = &mut storage.fibers;
        if job.launch.fibers == 0 {
            return run_to_end(job, fibers, loop_main);
        }
        for block in std::iter::from_fn(|| job.take()).flatten().take_while(|_| !job.has_failed()) {
            let coordinates = job.coordinates(block);
            fibers.iter_mut().for_each(|fiber| fiber.place.block = coordinates);
            run_to_end(job, fibers, thread_main);
        }
    });
}

impl Storage {
    fn lay_out(&mut self, job: &Job) -> Option<()> {
        let launch = &job.launch;
        let [width, height, depth] = launch.block;
        let count = if launch.fibers == 0 { 1 } else { width * height * depth };
        // The odd number of cache lines keeps the tops of the stacks out of each other's cache sets.
        let stride = (launch.stack_bytes as usize).next_multiple_of(4096) + 9 * 64;
        let stacks = self.stacks.at_least(stride.checked_mul(count as usize)?)?;
        let shared = self.shared.at_least((launch.static_shared_bytes + launch.dynamic_shared_bytes).max(1) as usize)?;
        let warp_rooms = self.warp_rooms.at_least(32 * WARP_ROOM)?;
        self.fibers.clear();
        self.fibers.extend((0..count).map(|i| {
            let place = Place {
                thread: [i % width, i / width % height, i / width / height],
                block: [0; 3],
                block_dim: launch.block,
                grid_dim: launch.grid,
                shared,
                stack_top: stacks + stride * (i as usize + 1),
                dynamic_shared_bytes: launch.dynamic_shared_bytes,
            };
            Fiber { place, warp_room: warp_rooms + i as usize / 32 * WARP_ROOM, ..Fiber::default() }
        }));
        Some(())
    }
}

fn run_to_end(job: &Job, fibers: &mut [Fiber], main: unsafe extern "C" fn() -> !) {
    for fiber in fibers.iter_mut() {
        // SAFETY: each fiber has a stack of its own, and whatever ran on it before is never resumed.
        fiber.stack = unsafe { prepare(fiber.place.stack_top, main) };
        fiber.state = State::Ready;
        fiber.copies.clear();
    }
    let status = schedule(job, fibers);
    if status != Status::Finished {
        job.fail(status, fibers[0].place.block);
    }
}

fn schedule(job: &Job, fibers: &mut [Fiber]) -> Status {
    let worker = WORKER.get();
    loop {
        let mut exchanged = false;
        for warp in fibers.chunks_mut(32) {
            for fiber in warp.iter_mut().filter(|f| matches!(f.state, State::Ready | State::Paused)) {
                let fiber = &raw mut *fiber;
                // SAFETY: the fiber is suspended, and gives control back through `suspend`.
                unsafe {
                    (*worker).running = fiber;
                    switch(&raw mut (*worker).scheduler, (*fiber).stack);
                    if (*fiber).state == State::Panicked {
                        return Status::Panicked;
                    }
                }
            }
            exchanged |= complete_exchanges(warp);
        }
        if job.has_failed() || fibers.iter().all(|f| f.state == State::Ended) {
            return Status::Finished;
        } else if fibers.iter().all(|f| matches!(f.state, State::AtBarrier | State::Ended)) {
            fibers.iter_mut().filter(|f| f.state == State::AtBarrier).for_each(|f| f.state = State::Ready);
        } else if !exchanged && !fibers.iter().any(|f| f.state == State::Paused) {
            return Status::Deadlocked;
        }
    }
}

/// Completes each exchange that all of its living lanes have reached, and tells whether there was one.
fn complete_exchanges(warp: &mut [Fiber]) -> bool {
    let mut completed = false;
    let mut seen = 0u32;
    for first in 0..warp.len() {
        let State::Exchanging { mask: wanted, .. } = warp[first].state else { continue };
        if seen >> first & 1 == 1 {
            continue;
        }
        let (mut arrived, mut living, mut nonzero, mut values) = (0u32, 0u32, 0u32, [0u32; 32]);
        for (lane, fiber) in warp.iter().enumerate() {
            living |= u32::from(fiber.state != State::Ended) << lane;
            if let State::Exchanging { mask, value, .. } = fiber.state
                && mask == wanted
            {
                arrived |= 1 << lane;
                nonzero |= u32::from(value != 0) << lane;
                values[lane] = value;
            }
        }
        seen |= arrived;
        if wanted & living & !arrived != 0 {
            continue;
        }
        for (_, fiber) in warp.iter_mut().enumerate().filter(|(lane, _)| arrived >> lane & 1 == 1) {
            if let State::Exchanging { value, source, .. } = fiber.state {
                let value = if source < 32 && arrived >> source & 1 == 1 { values[source as usize] } else { value };
                fiber.received = Exchanged { value, nonzero: nonzero & wanted };
                fiber.state = State::Ready;
            }
        }
        completed = true;
    }
    completed
}

/// Returns to the scheduler until it resumes this fiber.
unsafe fn suspend(state: State) -> Exchanged {
    unsafe {
        let worker = WORKER.get();
        let fiber = (*worker).running;
        (*fiber).state = state;
        switch(&raw mut (*fiber).stack, (*worker).scheduler);
        (*fiber).received
    }
}

unsafe fn leave(state: State) -> ! {
    unsafe { suspend(state) };
    unreachable!("a fiber that has ended is never resumed")
}

unsafe extern "C" fn thread_main() -> ! {
    unsafe {
        let launch = &(*(*WORKER.get()).job).launch;
        (launch.entry)(launch.parameters, place());
        leave(State::Ended)
    }
}

unsafe extern "C" fn loop_main() -> ! {
    unsafe {
        let (job, fiber) = (&*(*WORKER.get()).job, (*WORKER.get()).running);
        for block in std::iter::from_fn(|| job.take()).flatten() {
            (*fiber).place.block = job.coordinates(block);
            (job.launch.entry)(job.launch.parameters, &raw const (*fiber).place);
        }
        leave(State::Ended)
    }
}

unsafe extern "C" fn place() -> *const Place {
    unsafe { &raw const (*(*WORKER.get()).running).place }
}

unsafe extern "C" fn barrier() {
    unsafe { suspend(State::AtBarrier) };
}

unsafe extern "C" fn exchange(mask: u32, value: u32, source: u32) -> Exchanged {
    unsafe { suspend(State::Exchanging { mask, value, source }) }
}

unsafe extern "C" fn pause() {
    unsafe { suspend(State::Paused) };
}

unsafe extern "C" fn abandon() -> ! {
    unsafe { leave(State::Panicked) }
}

unsafe extern "C" fn warp_room() -> *mut [[u64; 8]; 32] {
    unsafe { (*(*WORKER.get()).running).warp_room as _ }
}

unsafe extern "C" fn copy(target: *mut u8, source: *const u8, bytes: u32, size: u32) {
    unsafe { (*(*WORKER.get()).running).copies.start(target, source, bytes as usize, size as usize) }
}

unsafe extern "C" fn commit() {
    unsafe { (*(*WORKER.get()).running).copies.commit() }
}

unsafe extern "C" fn wait(pending: u32) {
    unsafe { (*(*WORKER.get()).running).copies.wait(pending as usize) }
}
