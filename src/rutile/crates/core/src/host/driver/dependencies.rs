//! Works out which launches of a graph must wait for which, from what each reads and writes.
//!
//! `runtime/launch/dependencies.py` does the same for Python.

/// After so many launches, one follows all before it. That keeps the time to plan in proportion to their number.
pub(crate) const WINDOW: usize = 1024;

/// The bytes that an array spans.
#[derive(Clone, Copy)]
pub struct Access {
    pub low: u64,
    pub high: u64,
    pub writes: bool,
}

impl Access {
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes) && self.low < other.high && other.low < self.high
    }
}

/// Gives the earlier launches that each must follow, but for those that it follows through another.
///
/// `None` stands for work that may touch anything. It follows all before it, and all after it follow it.
pub fn predecessors(launches: &[Option<&[Access]>]) -> Vec<Vec<usize>> {
    let (mut all, mut start, mut has_barrier) = (Vec::new(), 0, false);
    // For each launch from `start` on, whether it is or follows each of those up to itself.
    let mut ancestors: Vec<Vec<bool>> = Vec::new();
    for (number, accesses) in launches.iter().enumerate() {
        let is_barrier = accesses.is_none() || number - start == WINDOW;
        let conflicts = |other: usize| match (accesses, launches[other]) {
            _ if is_barrier || (has_barrier && other == start) => true,
            (Some(ours), Some(theirs)) => ours.iter().any(|a| theirs.iter().any(|b| a.conflicts_with(b))),
            _ => true,
        };
        let (mut direct, mut followed) = (Vec::new(), vec![false; number - start]);
        for other in (start..number).rev() {
            if !followed[other - start] && conflicts(other) {
                direct.insert(0, other);
                followed.iter_mut().zip(&ancestors[other - start]).for_each(|(ours, theirs)| *ours |= theirs);
            }
        }
        all.push(direct);
        if is_barrier {
            (start, has_barrier, ancestors, followed) = (number, true, Vec::new(), Vec::new());
        }
        followed.push(true);
        ancestors.push(followed);
    }
    all
}
