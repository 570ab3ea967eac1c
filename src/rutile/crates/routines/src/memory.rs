//! The parts of the C library that `core` expects.

routines! {
    fn memcmp(a: *const u8, b: *const u8, length: usize) -> i32 {
        let mut i = 0;
        while i < length {
            let difference = i32::from(*a.add(i)) - i32::from(*b.add(i));
            if difference != 0 {
                return difference;
            }
            i += 1;
        }
        0
    }

    fn strlen(text: *const u8) -> usize {
        let mut length = 0;
        while *text.add(length) != 0 {
            length += 1;
        }
        length
    }
}
