//! Vector clocks over millions of threads.
//!
//! A clock gives each key a time. It is a tree that takes five bits of the key at each level, in which one time can stand
//! for a whole subtree, such as a warp or a block. Clocks share their nodes, so a join costs only what differs.

use std::rc::Rc;

pub type Time = u32;

/// The bits of a key that one level takes.
pub const LEVEL: u32 = 5;

#[derive(Clone)]
pub enum Clock {
    Flat(Time),
    Split(Rc<Node>),
}

pub struct Node {
    /// The time of the children that are absent. No other's is earlier.
    floor: Time,
    latest: Time,
    present: u32,
    children: Box<[Clock]>,
}

impl Default for Clock {
    fn default() -> Self {
        Self::Flat(0)
    }
}

impl Clock {
    /// Makes a clock for keys of `low` bits the part of one for keys of `bits` that `key` lies in.
    pub fn placed(self, low: u32, key: u64, bits: u32) -> Self {
        let time = self.parts().1;
        (low..bits).step_by(LEVEL as usize).filter(|_| time > 0).fold(self, |child, shift| {
            let present = 1 << (key >> shift & 31);
            Self::Split(Rc::new(Node { floor: 0, latest: time, present, children: Box::new([child]) }))
        })
    }

    pub fn get(&self, mut bits: u32, key: u64) -> Time {
        let mut clock = self;
        while let Self::Split(node) = clock {
            bits -= LEVEL;
            let bit = 1 << (key >> bits & 31);
            if node.present & bit == 0 {
                return node.floor;
            }
            clock = &node.children[(node.present & (bit - 1)).count_ones() as usize];
        }
        clock.parts().0
    }

    /// Takes the later time for each key.
    pub fn join(&mut self, other: &Self) {
        if !matches!(other, Self::Flat(0)) && !self.is(other) {
            *self = self.joined(other);
        }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Flat(a), Self::Flat(b)) => a == b,
            (Self::Split(a), Self::Split(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }

    /// The floor, the latest time, and the children.
    fn parts(&self) -> (Time, Time, u32, &[Self]) {
        match self {
            Self::Flat(time) => (*time, *time, 0, &[]),
            Self::Split(node) => (node.floor, node.latest, node.present, &node.children),
        }
    }

    /// Gives one of the two wherever it can, so that sharing is kept.
    #[inline(always)]
    fn joined(&self, other: &Self) -> Self {
        if self.is(other) || other.parts().1 <= self.parts().0 {
            self.clone()
        } else if self.parts().1 <= other.parts().0 {
            other.clone()
        } else {
            self.merged(other)
        }
    }

    fn merged(&self, other: &Self) -> Self {
        let ((floor_a, latest_a, in_a, a), (floor_b, latest_b, in_b, b)) = (self.parts(), other.parts());
        let (floor, flat_a, flat_b) = (floor_a.max(floor_b), Self::Flat(floor_a), Self::Flat(floor_b));
        let (mut is_a, mut is_b) = (floor == floor_a, floor == floor_b);
        let (mut next_a, mut next_b, mut left, mut present) = (a.iter(), b.iter(), in_a | in_b, 0);
        let mut children = Vec::with_capacity(left.count_ones() as usize);
        while left != 0 {
            let bit = left & left.wrapping_neg();
            left ^= bit;
            let child_a = if in_a & bit == 0 { None } else { next_a.next() }.unwrap_or(&flat_a);
            let child_b = if in_b & bit == 0 { None } else { next_b.next() }.unwrap_or(&flat_b);
            let child = child_a.joined(child_b);
            (is_a, is_b) = (is_a && child.is(child_a), is_b && child.is(child_b));
            if !child.is(&Self::Flat(floor)) {
                present |= bit;
                children.push(child);
            }
        }
        // Of two equal nodes the same one always wins, so that clocks come to share it.
        if is_a && !(is_b && b.as_ptr() < a.as_ptr()) {
            self.clone()
        } else if is_b {
            other.clone()
        } else {
            Self::Split(Rc::new(Node { floor, latest: latest_a.max(latest_b), present, children: children.into() }))
        }
    }
}
