//! The barriers of a cluster and of the grid. A thread arrives and waits in two steps, and one that has ended has arrived.

use crate::fiber::{Fiber, State};
use crate::interface::Gate;

/// Wakes the members that wait at `gate` for a round that all have arrived in, and tells whether there was one.
pub fn open(members: &mut [Fiber], gate: Gate) -> bool {
    let waits = |fiber: &Fiber| fiber.state == State::AtGate(gate);
    if !members.iter().any(waits) {
        return false;
    }
    let living = members.iter().filter(|fiber| fiber.state != State::Ended);
    let rounds = living.map(|fiber| fiber.arrivals[gate as usize]).min().unwrap_or(0);
    let passing = members.iter_mut().filter(|fiber| waits(fiber) && fiber.arrivals[gate as usize] <= rounds);
    passing.map(|fiber| fiber.state = State::Ready).count() > 0
}
