//! Where the totals of a 16 x 8 product of [`crate::wmma`] lie. Each lane has four.

/// The row and the column of a lane's total.
pub const fn acc_coords(lane: usize, total: usize) -> (usize, usize) {
    assert!(lane < 32 && total < 4, "a product has 32 lanes of 4 totals");
    (lane / 4 + total / 2 * 8, lane % 4 * 2 + total % 2)
}

/// The lane that has an element, and which of its totals that is.
pub const fn acc_owner(row: usize, column: usize) -> (usize, usize) {
    assert!(row < 16 && column < 8, "a product has 16 rows of 8 columns");
    (row % 8 * 4 + column / 2, row / 8 * 2 + column % 2)
}
