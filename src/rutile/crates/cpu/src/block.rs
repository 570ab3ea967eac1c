//! Runs blocks on one operating-system thread.
//!
//! Kernel code always runs on a fiber, so that a panic can leave it from any depth. A kernel without barriers gets one
//! fiber, which loops over blocks. Otherwise each thread has a fiber, and the scheduler resumes them warp by warp.
//! As on a GPU, a thread that has ended is not waited for.

use crate::check::Checker;
use crate::context::prepare;
use crate::fault::{Checked, fault, triple};
use crate::fiber::{Fiber, State, WORKER, Worker, checker, leave, resume};
use crate::interface::{Place, Status};
use crate::launch::{Job, coordinates};
use crate::memory::Region;
use crate::warp::complete_exchanges;
use std::cell::RefCell;

const WARP_ROOM: usize = size_of::<[[u64; 8]; 32]>();

/// What a thread keeps between launches.
#[derive(Default)]
struct Storage {
    stacks: Region,
    shared: Region,
    warp_rooms: Region,
    fibers: Vec<Fiber>,
}

thread_local! {
    static STORAGE: RefCell<Storage> = RefCell::default();
}

/// Runs blocks of `job` until none is left.
pub fn work_on(job: &Job) {
    if let Err(fault) = STORAGE.with_borrow_mut(|storage| storage.run(job)) {
        job.fail(*fault);
    }
}

impl Storage {
    fn run(&mut self, job: &Job) -> Checked {
        let launch = &job.launch;
        self.lay_out(job).ok_or_else(|| {
            fault(Status::OutOfMemory, format!("has no memory for stacks of {} bytes a thread", launch.stack_bytes))
        })?;
        let fibers = &mut self.fibers;
        // SAFETY: the host vouches for the launch.
        let mut own =
            unsafe { launch.check.as_ref().map(|check| Checker::new(job, check, &fibers[0].place)) }.transpose()?;
        let checks = own.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
        let mut worker = Worker { job, checker: checks, scheduler: 0, running: std::ptr::null_mut(), room: [0; 32] };
        WORKER.set(&raw mut worker);
        if launch.fibers == 0 {
            return run_to_end(job, fibers, loop_main);
        }
        for block in std::iter::from_fn(|| job.take()).flatten().take_while(|_| !job.has_failed()) {
            let place = coordinates(block, launch.grid);
            fibers.iter_mut().for_each(|fiber| fiber.place.block = place);
            // SAFETY: no fiber runs during either call.
            unsafe {
                if let Some(checker) = checker() {
                    checker.start_block(block as u32);
                }
                let result = run_to_end(job, fibers, thread_main);
                match checker() {
                    Some(checker) => checker.end_block(result)?,
                    None => result?,
                }
            }
        }
        Ok(())
    }

    fn lay_out(&mut self, job: &Job) -> Option<()> {
        let launch = &job.launch;
        let count = if launch.fibers == 0 { 1 } else { launch.block.iter().product() };
        // The odd number of cache lines keeps the tops of the stacks out of each other's cache sets.
        let stride = (launch.stack_bytes as usize).next_multiple_of(4096) + 9 * 64;
        let stacks = self.stacks.at_least(stride.checked_mul(count as usize)?)?;
        let shared = self.shared.at_least((launch.static_shared_bytes + launch.dynamic_shared_bytes).max(1) as usize)?;
        let warp_rooms = self.warp_rooms.at_least(32 * WARP_ROOM)?;
        self.fibers.clear();
        self.fibers.extend((0..count).map(|i| {
            let place = Place {
                thread: coordinates(i.into(), launch.block),
                block: [0; 3],
                block_dim: launch.block,
                grid_dim: launch.grid,
                shared,
                stack_top: stacks + stride * (i as usize + 1),
                dynamic_shared_bytes: launch.dynamic_shared_bytes,
            };
            Fiber { number: i as u16, place, warp_room: warp_rooms + i as usize / 32 * WARP_ROOM, ..Fiber::default() }
        }));
        Some(())
    }
}

fn run_to_end(job: &Job, fibers: &mut [Fiber], main: unsafe extern "C" fn() -> !) -> Checked {
    for fiber in fibers.iter_mut() {
        // SAFETY: each fiber has a stack of its own, and whatever ran on it before is never resumed.
        fiber.stack = unsafe { prepare(fiber.place.stack_top, main) };
        fiber.state = State::Ready;
        fiber.copies.clear();
        fiber.room = None;
    }
    // SAFETY: no fiber is running.
    unsafe { (*WORKER.get()).room = [0; 32] };
    let worker = WORKER.get();
    // The rounds in a row in which no thread did anything. One may pass while a model completes work for another thread.
    let mut idle_rounds = 0;
    loop {
        idle_rounds += 1;
        for warp in fibers.chunks_mut(32) {
            let runnable = |f: &&mut Fiber| matches!(f.state, State::Ready | State::Paused | State::Stalled { .. });
            for fiber in warp.iter_mut().filter(runnable) {
                // SAFETY: the fiber is suspended.
                match unsafe { resume(worker, fiber) } {
                    State::Failed => return Err(fault(Status::Panicked, String::new())),
                    State::Stalled { again: true } => {}
                    _ => idle_rounds = 0,
                }
            }
            if complete_exchanges(warp)? {
                idle_rounds = 0;
            }
        }
        // SAFETY: no fiber runs in the rest of the round.
        let checker = unsafe { checker() };
        if job.has_failed() || fibers.iter().all(|f| f.state == State::Ended) {
            return Ok(());
        } else if fibers.iter().all(|f| matches!(f.state, State::AtBarrier | State::Ended)) {
            checker.map_or(Ok(()), |checker| checker.barrier(fibers))?;
            fibers.iter_mut().filter(|f| f.state == State::AtBarrier).for_each(|f| f.state = State::Ready);
        } else if let Some(checker) = checker {
            if idle_rounds > 1 || checker.goes_in_circles(fibers) {
                return Err(checker.deadlock(fibers));
            }
        } else if idle_rounds > 1 {
            let block = triple(fibers[0].place.block);
            let cause = "its threads wait for each other at different barriers or warp operations";
            return Err(fault(Status::Deadlock, format!("deadlocked in block {block}: {cause}")));
        }
    }
}

unsafe extern "C" fn thread_main() -> ! {
    unsafe {
        let (launch, fiber) = (&(*(*WORKER.get()).job).launch, (*WORKER.get()).running);
        (launch.entry)(launch.parameters, &raw const (*fiber).place);
        leave(State::Ended)
    }
}

unsafe extern "C" fn loop_main() -> ! {
    unsafe {
        let (job, fiber) = (&*(*WORKER.get()).job, (*WORKER.get()).running);
        for block in std::iter::from_fn(|| job.take()).flatten() {
            (*fiber).place.block = coordinates(block, job.launch.grid);
            (job.launch.entry)(job.launch.parameters, &raw const (*fiber).place);
        }
        leave(State::Ended)
    }
}
