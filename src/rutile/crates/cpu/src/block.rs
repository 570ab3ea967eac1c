//! Runs blocks on one operating-system thread.
//!
//! Kernel code always runs on a fiber, so that a panic can leave it from any depth. A kernel without barriers gets one
//! fiber, which loops over blocks. Otherwise each thread has a fiber, and the scheduler resumes them warp by warp.
//! As on a GPU, a thread that has ended is not waited for.

use crate::check::Checker;
use crate::context::prepare;
use crate::fault::{Checked, fault, triple};
use crate::fiber::{Fiber, State, WORKER, Worker, checker, leave, resume};
use crate::gates;
use crate::interface::{Gate, Place, Room, Status};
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
    block_rooms: Region,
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
        let mut worker = Worker { job, checker: checks, scheduler: 0, running: std::ptr::null_mut() };
        WORKER.set(&raw mut worker);
        if launch.fibers == 0 {
            return run_to_end(job, fibers, loop_main);
        }
        for gang in std::iter::from_fn(|| job.take()).flatten().take_while(|_| !job.has_failed()) {
            for (block, member) in fibers.chunks_mut(launch.threads() as usize).zip(0..) {
                let place = launch.block_of(gang, member);
                block.iter_mut().for_each(|fiber| fiber.place.block = place);
                // SAFETY: the room is the block's own, and none of its threads has started.
                unsafe { (block[0].block_room as *mut Room).write_bytes(0, 1) };
            }
            // SAFETY: no fiber runs during either call.
            unsafe {
                if let Some(checker) = checker() {
                    checker.start_block(gang as u32);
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
        let (threads, blocks) = (if launch.fibers == 0 { 1 } else { launch.threads() }, launch.gang_blocks());
        let (count, shared_stride) = (threads * blocks, launch.shared_stride());
        // The odd number of cache lines keeps the tops of the stacks out of each other's cache sets.
        let stride = (launch.stack_bytes as usize).next_multiple_of(4096) + 9 * 64;
        let stacks = self.stacks.at_least(stride.checked_mul(count as usize)?)?;
        let shared = self.shared.at_least(shared_stride as usize * blocks as usize)?;
        let warp_rooms = self.warp_rooms.at_least((launch.lanes() * blocks / 32) as usize * WARP_ROOM)?;
        let block_rooms = self.block_rooms.at_least(blocks as usize * size_of::<Room>())?;
        self.fibers.clear();
        self.fibers.extend((0..count).map(|i| {
            let (member, thread) = (i / threads, i % threads);
            let place = Place {
                thread: coordinates(thread.into(), launch.block),
                block: [0; 3],
                block_dim: launch.block,
                grid_dim: launch.grid,
                shared: shared + member as usize * shared_stride as usize,
                stack_top: stacks + stride * (i as usize + 1),
                dynamic_shared_bytes: launch.dynamic_shared_bytes,
                shared_bytes: launch.static_shared_bytes + launch.dynamic_shared_bytes,
                shared_stride,
                cluster_rank: member % launch.cluster_blocks(),
                cluster_size: launch.cluster_blocks(),
            };
            let number = member * launch.lanes() + thread;
            let warp_room = warp_rooms + number as usize / 32 * WARP_ROOM;
            let block_room = block_rooms + member as usize * size_of::<Room>();
            Fiber { number: number as u16, place, warp_room, block_room, ..Fiber::default() }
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
        (fiber.room, fiber.arrivals) = (None, [0; 2]);
    }
    let threads = job.launch.threads() as usize;
    let worker = WORKER.get();
    // The rounds in a row in which no thread did anything. One may pass while a model completes work for another thread.
    let mut idle_rounds = 0;
    loop {
        idle_rounds += 1;
        for warp in fibers.chunks_mut(threads).flat_map(|block| block.chunks_mut(32)) {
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
        if job.has_failed() || fibers.iter().all(|f| f.state == State::Ended) {
            return Ok(());
        }
        // SAFETY: no fiber runs in the rest of the round.
        if complete_barriers(job, fibers)? {
            idle_rounds = 0;
        } else if let Some(checker) = unsafe { checker() } {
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

/// Wakes the threads at each barrier that is complete, and tells whether there was one.
fn complete_barriers(job: &Job, fibers: &mut [Fiber]) -> Checked<bool> {
    let (threads, mut completed) = (job.launch.threads() as usize, false);
    for block in fibers.chunks_mut(threads) {
        let waits = |fiber: &Fiber| fiber.state == State::AtBarrier;
        if block.iter().all(|f| waits(f) || f.state == State::Ended) && block.iter().any(waits) {
            // SAFETY: no fiber is running.
            unsafe { checker() }.map_or(Ok(()), |checker| checker.barrier(block))?;
            block.iter_mut().filter(|f| waits(f)).for_each(|f| f.state = State::Ready);
            completed = true;
        }
    }
    for cluster in fibers.chunks_mut(threads * job.launch.cluster_blocks() as usize) {
        completed |= gates::open(cluster, Gate::Cluster);
    }
    Ok(completed | (job.launch.cooperative != 0 && gates::open(fibers, Gate::Grid)))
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
