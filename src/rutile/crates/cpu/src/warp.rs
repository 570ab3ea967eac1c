//! Exchanges among the lanes of a warp.

use crate::fault::Checked;
use crate::fiber::{Fiber, State, checker};
use crate::interface::{Exchanged, Meeting};

/// Completes each exchange that all of its living lanes have reached, and tells whether there was one.
pub fn complete_exchanges(warp: &mut [Fiber]) -> Checked<bool> {
    let mut completed = false;
    let mut seen = 0u32;
    for first in 0..warp.len() {
        let State::Exchanging { meeting: kind, mask: wanted, .. } = warp[first].state else { continue };
        if seen >> first & 1 == 1 {
            continue;
        }
        let (mut arrived, mut living, mut nonzero, mut values) = (0u32, 0u32, 0u32, [0u32; 32]);
        for (lane, fiber) in warp.iter().enumerate() {
            living |= u32::from(fiber.state != State::Ended) << lane;
            if let State::Exchanging { meeting, mask, value, .. } = fiber.state
                && (meeting, mask) == (kind, wanted)
            {
                arrived |= 1 << lane;
                nonzero |= u32::from(value != 0) << lane;
                values[lane] = value;
            }
        }
        seen |= arrived;
        let wanted = if kind == Meeting::Chance { arrived } else { wanted };
        if wanted & living & !arrived != 0 {
            continue;
        }
        // SAFETY: no fiber runs meanwhile.
        if let Some(checker) = unsafe { checker() } {
            checker.exchange(warp, kind, wanted, arrived)?;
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
    Ok(completed)
}
