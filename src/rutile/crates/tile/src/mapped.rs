//! Outputs whose tiles are shared out among a chosen number of blocks.

use crate::dims::{Dims, Dims2, Dims3, MAX_RANK, each_axis};
use crate::element::ElementType;
use crate::intrinsics::{self as raw, require};
use crate::modes::Token;
use crate::partition::Tiled;
use crate::strided::Tensor;
use crate::tile::Tile;
use ::core::marker::PhantomData;

/// An output with tiles of shape `D`, numbered in the order that `M` sets. Block `b` takes the numbers `b`,
/// `b + blocks`, and so on.
///
/// `[1, 1]` is row-major. `[G, H]` goes through bands of `G` tile rows, and through each band in groups of `H` columns.
#[repr(C)]
pub struct MappedPartitionMut<E, D, M> {
    tensor: Tensor<E, D>,
    marker: PhantomData<M>,
}

/// The place of a tile that this block owns. Only [`MappedPartitionMut::iter_indices`] makes one.
#[derive(Clone, Copy)]
pub struct PartitionIndex<D> {
    place: [i32; MAX_RANK],
    owner: *const (),
    marker: PhantomData<D>,
}

impl<D: Dims> PartitionIndex<D> {
    pub fn coords(self) -> D::Index {
        D::index(self.place)
    }
}

impl<const A: i32, const B: i32> PartitionIndex<Dims2<A, B>> {
    pub fn components(self) -> (i32, i32) {
        (self.place[0], self.place[1])
    }
}

impl<const A: i32, const B: i32, const C: i32> PartitionIndex<Dims3<A, B, C>> {
    pub fn components(self) -> (i32, i32, i32) {
        (self.place[0], self.place[1], self.place[2])
    }
}

impl<E: ElementType, D: Dims, M: Dims> Tiled for MappedPartitionMut<E, D, M> {
    type Dims = D;

    fn tiles(&self) -> [i32; MAX_RANK] {
        self.tensor.whole().tiles::<D>()
    }
}

impl<E: ElementType, D: Dims, M: Dims> MappedPartitionMut<E, D, M> {
    /// This block's tiles.
    pub fn iter_indices(&self) -> impl Iterator<Item = PartitionIndex<D>> + use<E, D, M> {
        let [a, b, c, ..] = M::EXTENTS;
        require(M::RANK == D::RANK && a > 0 && b > 0 && c > 0, "a map has a positive entry for each axis of the tile");
        let (tiles, owner) = (each_axis(|axis| self.tiles()[axis] as u32), self.tensor.whole().ptr.cast_const().cast());
        let mut next = raw::tile_block(0) as u32;
        ::core::iter::from_fn(move || {
            let number = next;
            (number < tiles[0] * tiles[1] * tiles[2]).then(|| {
                next += raw::tile_grid(0) as u32;
                let [x, y, z] = match D::RANK {
                    1 => [number, 0, 0],
                    2 => grouped(number, tiles[0], tiles[1], a as u32, b as u32),
                    _ => {
                        let plane = (tiles[1] * tiles[2]).max(1);
                        let [row, column, _] = grouped(number % plane, tiles[1], tiles[2], b as u32, c as u32);
                        [number / plane, row, column]
                    }
                };
                PartitionIndex { place: [x as i32, y as i32, z as i32, 0, 0, 0], owner, marker: PhantomData }
            })
        })
    }

    /// Panics if the index comes from another output.
    #[track_caller]
    pub fn store(&mut self, tile: Tile<E, D>, index: PartitionIndex<D>) -> Token {
        let window = self.tensor.whole();
        assert!(index.owner == window.ptr.cast_const().cast(), "this index belongs to another mapped partition");
        window.store(tile, index.place)
    }
}

/// The row and the column of a tile's number.
fn grouped(number: u32, rows: u32, columns: u32, band: u32, group: u32) -> [u32; 3] {
    let per_band = band.saturating_mul(columns).max(1);
    let (first_row, number) = (number / per_band * band, number % per_band);
    let height = band.min(rows - first_row).max(1);
    let per_group = height.saturating_mul(group).max(1);
    let (first_column, number) = (number / per_group * group, number % per_group);
    let width = group.min(columns - first_column).max(1);
    [first_row + number / width, first_column + number % width, 0]
}
