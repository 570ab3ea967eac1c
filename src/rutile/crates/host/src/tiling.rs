//! Lays out matrices as `tcgen05` reads them without a swizzle: in squares of 8 x 8, which go down first and then across.
//!
//! ```
//! use cuda_host::tiling::{k_major_index, mn_major_index, to_k_major_f16};
//!
//! assert_eq!([(0, 1), (1, 0), (8, 0), (0, 8)].map(|(row, col)| k_major_index(row, col, 16, 16)), [1, 8, 64, 128]);
//! assert_eq!([(0, 1), (1, 0), (8, 0), (0, 8)].map(|(row, col)| mn_major_index(row, col, 16, 16)), [8, 1, 64, 128]);
//! let (rows, mut squares): (Vec<u16>, _) = ((0..256).collect(), [0; 256]);
//! to_k_major_f16(&rows, &mut squares, 16, 16);
//! assert_eq!([squares[8], squares[128]], [16, 8]);
//! ```

/// The side of a square.
pub const TILE_SIZE: usize = 8;

fn start_of_square(row: usize, col: usize, rows: usize) -> usize {
    (col / TILE_SIZE * rows + row / TILE_SIZE * TILE_SIZE) * TILE_SIZE
}

/// Where an element goes if each square is stored row by row.
pub fn k_major_index(row: usize, col: usize, rows: usize, _cols: usize) -> usize {
    start_of_square(row, col, rows) + row % TILE_SIZE * TILE_SIZE + col % TILE_SIZE
}

/// Where it goes if each square is stored column by column.
pub fn mn_major_index(row: usize, col: usize, rows: usize, _cols: usize) -> usize {
    start_of_square(row, col, rows) + col % TILE_SIZE * TILE_SIZE + row % TILE_SIZE
}

type Index = fn(usize, usize, usize, usize) -> usize;

#[track_caller]
fn rearrange<T: Copy>(source: &[T], target: &mut [T], rows: usize, cols: usize, index: Index) {
    assert!(
        rows.is_multiple_of(TILE_SIZE) && cols.is_multiple_of(TILE_SIZE),
        "{rows} x {cols} is not made of squares of 8 x 8"
    );
    assert!(
        source.len() == rows * cols && target.len() == source.len(),
        "both slices must have {rows} x {cols} elements"
    );
    for (at, &element) in source.iter().enumerate() {
        target[index(at / cols, at % cols, rows, cols)] = element;
    }
}

/// Copies a row-major matrix of 16-bit elements to the places that [`k_major_index`] gives.
#[track_caller]
pub fn to_k_major_f16<T: Copy>(source: &[T], target: &mut [T], rows: usize, cols: usize) {
    rearrange(source, target, rows, cols, k_major_index);
}

/// The same for [`mn_major_index`].
#[track_caller]
pub fn to_mn_major_f16<T: Copy>(source: &[T], target: &mut [T], rows: usize, cols: usize) {
    rearrange(source, target, rows, cols, mn_major_index);
}

/// Prints where each element of a matrix goes.
pub fn print_layout_indices(rows: usize, cols: usize, index: impl Fn(usize, usize, usize, usize) -> usize) {
    for row in 0..rows {
        println!("{}", (0..cols).map(|col| format!("{:5}", index(row, col, rows, cols))).collect::<String>());
    }
}
