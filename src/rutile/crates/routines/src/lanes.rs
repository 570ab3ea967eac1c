//! CPU models of what the lanes of a mask do together.

use crate::interface::Meeting;
use crate::models::SERVICES;
use crate::position::cpu_lane;

/// Folds the numbers and values of the lanes in `mask` that are there.
unsafe fn fold(mask: u64, value: u64, first: u32, step: impl Fn(u32, u32, u64) -> u32) -> (u32, u32) {
    unsafe {
        let room = (SERVICES.warp_room)().cast::<u64>();
        *room.add(8 * cpu_lane() as usize) = value;
        let present = (SERVICES.exchange)(Meeting::Vote, mask as u32, 1, 0).nonzero;
        let lanes = (0..32).filter(|lane| present >> lane & 1 == 1);
        let result = lanes.fold(first, |result, lane| step(result, lane, *room.add(8 * lane as usize)));
        (SERVICES.exchange)(Meeting::Vote, mask as u32, 1, 0);
        (result, present)
    }
}

/// Combines two values as `redux.sync` does.
pub(crate) fn reduced(operation: u32, a: u32, b: u32) -> u32 {
    match operation {
        0 => a.wrapping_add(b),
        1 => a & b,
        2 => a | b,
        3 => a ^ b,
        4 => a.min(b),
        5 => a.max(b),
        6 => (a as i32).min(b as i32) as u32,
        _ => (a as i32).max(b as i32) as u32,
    }
}

routines! {
    #[inline(never)]
    fn model_match(operands: *const u64, results: *mut u32, needs_all: u32) {
        let own = *operands.add(1);
        let (alike, present) = fold(*operands, own, 0, |alike, lane, value| alike | u32::from(value == own) << lane);
        *results = if needs_all == 0 || alike == present { alike } else { 0 };
    }

    #[inline(never)]
    fn model_redux(operands: *const u64, results: *mut u32, operation: u32) {
        let own = *operands.add(1);
        let others = |total, lane, value| if lane == cpu_lane() { total } else { reduced(operation, total, value as u32) };
        *results = fold(*operands, own, own as u32, others).0;
    }

    fn model_elect_among(operands: *const u64, results: *mut u32) {
        *results = (SERVICES.exchange)(Meeting::Vote, *operands as u32, 1, 0).nonzero.trailing_zeros();
        *results.add(1) = u32::from(*results == cpu_lane());
    }

    fn model_active_mask(_operands: *const u64, results: *mut u32, call: u32) {
        *results = (SERVICES.exchange)(Meeting::Chance, call, 1, 0).nonzero;
    }
}
