//! Accesses that start at any element of a tensor, or that go where tiles of indices say. All of them are masked.

use crate::dims::{Dims, MAX_RANK, each_axis};
use crate::element::{ElementType, same_name, to_bits};
use crate::intrinsics::{self as raw, FAR, Function, Handle, form};
use crate::tile::Tile;

type Axes = [i64; MAX_RANK];

/// Where a region lies in its tensor. The compiler fills a parameter's with zeros.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cut {
    /// The first index that exists along each axis.
    pub starts: Axes,
    /// The coordinates of the region's origin in the tensor.
    corner: Axes,
    /// 1 if the tensor may have elements outside the region, and otherwise 0.
    pub is_set: i64,
}

impl Cut {
    pub const NONE: Self = Self { starts: [0; MAX_RANK], corner: [0; MAX_RANK], is_set: 0 };

    pub fn region<E>(self, ptr: *mut E, ends: Axes, strides: Axes) -> Option<Region<E>> {
        (self.is_set != 0).then_some(Region { ptr, ends, strides, cut: self })
    }
}

/// A box of elements. Along each axis, those from `cut.starts` up to `ends` exist, and `ptr` is the address of index 0.
#[derive(Clone, Copy)]
pub struct Region<E> {
    pub ptr: *mut E,
    pub ends: Axes,
    pub strides: Axes,
    pub cut: Cut,
}

/// What a scatter does: a constant of `raw::write`, and the function that does it to one element, or null.
pub struct Write(pub u32, pub Function);

/// The elements of a region that some tiles of indices name.
pub struct Indexed<E> {
    region: Region<E>,
    indices: [Handle; MAX_RANK],
    /// The first position that exists along the tile's last axis, the end of those, and their stride.
    run: (i32, i32, i64),
}

impl<E: ElementType> Region<E> {
    /// All of a tensor, or the slab of it that starts at `corner`.
    pub fn new(ptr: *mut E, ends: Axes, strides: Axes, corner: Option<[u32; MAX_RANK]>) -> Self {
        let cut = corner.map(|corner| Cut { corner: each_axis(|axis| corner[axis].into()), is_set: 1, ..Cut::NONE });
        Self { ptr, ends, strides, cut: cut.unwrap_or(Cut::NONE) }
    }

    pub fn permuted(self, pick: impl Fn(Axes) -> Axes) -> Self {
        let cut = Cut { starts: pick(self.cut.starts), corner: pick(self.cut.corner), ..self.cut };
        Self { ends: pick(self.ends), strides: pick(self.strides), cut, ..self }
    }

    /// Along each axis for which `bounds` gives a start and a length, keeps only those elements, and counts from there.
    fn part(self, bounds: impl Fn(usize) -> Option<(i64, i64)>) -> Self {
        let clipped = |limits: Axes| {
            each_axis(|axis| bounds(axis).map_or(limits[axis], |(start, len)| (limits[axis] - start).min(len).max(0)))
        };
        let start = each_axis(|axis| bounds(axis).map_or(0, |(start, _)| start));
        let mut ptr = self.ptr;
        each_axis(|axis| ptr = ptr.wrapping_offset(start[axis].wrapping_mul(self.strides[axis]) as isize));
        let corner = each_axis(|axis| self.cut.corner[axis] + start[axis]);
        Self {
            ptr,
            ends: clipped(self.ends),
            cut: Cut { starts: clipped(self.cut.starts), corner, ..self.cut },
            ..self
        }
    }

    pub fn narrow(self, axis: usize, start: i32, len: i32) -> Self {
        let mut part = self.part(|each| (each == axis).then_some((start.into(), len.into())));
        part.cut.is_set = 1;
        part
    }

    fn tile_at<D: Dims>(self, start: Axes) -> Self {
        self.part(|axis| (axis < D::RANK).then_some((start[axis], D::EXTENTS[axis].into())))
    }

    pub fn load<D: Dims>(self, start: Axes, padding: Option<E>) -> Tile<E, D> {
        let tile = self.tile_at::<D>(start);
        let [a, b, c, d, e, f] = each_axis(|axis| tile.ends[axis] as i32);
        let [g, h, i, j, k, l] = each_axis(|axis| tile.cut.starts[axis] as i32);
        let [u, v, w, x, y, z] = each_axis(|axis| tile.cut.corner[axis].min(FAR.into()).max(-i64::from(FAR)) as i32);
        let (origin, [m, n, o, p, q, r], is_cut) = (tile.ptr.cast(), tile.strides, tile.cut.is_set != 0);
        let (padding, is_chosen) = (padding.map_or(0, to_bits), padding.is_some());
        // SAFETY: only the elements that exist are read.
        loaded(|form| unsafe {
            raw::tile_load_at(
                form, origin, a, b, c, d, e, f, m, n, o, p, q, r, g, h, i, j, k, l, u, v, w, x, y, z, is_cut, padding,
                is_chosen,
            )
        })
    }

    pub fn store<D: Dims>(self, values: Tile<E, D>, start: Axes, Write(write, function): Write) {
        let tile = self.tile_at::<D>(start);
        let [a, b, c, d, e, f] = each_axis(|axis| tile.ends[axis] as i32);
        let [g, h, i, j, k, l] = each_axis(|axis| tile.cut.starts[axis] as i32);
        let (form, origin, [m, n, o, p, q, r]) = (form::<E, D>(), tile.ptr.cast(), tile.strides);
        // SAFETY: only the elements that exist are written, in a tensor that no block reads.
        unsafe {
            raw::tile_store_at(
                form, origin, a, b, c, d, e, f, m, n, o, p, q, r, g, h, i, j, k, l, write, function, values.0,
            )
        }
    }

    pub fn prefetch(self, rank: usize, start: Axes, len: i32) {
        /// A prefetch moves whole chunks of this many bytes, so it leaves out any that are only partly inside.
        const CHUNK: u64 = 16;
        const MOST_BYTES: u64 = 1 << 24;
        let last = rank.saturating_sub(1);
        let run = self.part(|axis| (axis < rank).then_some((start[axis], if axis == last { len.into() } else { 1 })));
        let mut exists = run.strides[last] == 1;
        each_axis(|axis| exists &= axis >= rank || run.cut.starts[axis] < run.ends[axis]);
        let address = |index: i64| run.ptr.wrapping_offset(index as isize) as u64;
        let first = address(run.cut.starts[last]).wrapping_add(CHUNK - 1) / CHUNK * CHUNK;
        let bytes = (address(run.ends[last]) / CHUNK * CHUNK).saturating_sub(first).min(MOST_BYTES);
        raw::tile_prefetch(first, if exists { bytes as i32 } else { 0 });
    }

    /// Takes a tile of indices for each axis, all of the shape `D`.
    pub fn elements<D: Dims>(self, indices: [Handle; MAX_RANK]) -> Indexed<E> {
        Indexed { region: self, indices, run: (0, D::EXTENTS[D::RANK.saturating_sub(1)], 0) }
    }

    /// Takes a column of row numbers, and `width` elements of each row from `column` on.
    pub fn rows(self, rows: Handle, column: i32, width: i32) -> Indexed<E> {
        let region = self.part(|axis| (axis == 1).then_some((column.into(), width.into())));
        let run = (region.cut.starts[1] as i32, region.ends[1] as i32, region.strides[1]);
        Indexed { region, indices: [rows, 0, 0, 0, 0, 0], run }
    }
}

impl<E: ElementType> Indexed<E> {
    pub fn gather<D: Dims>(self) -> Tile<E, D> {
        let Self { region, indices: [a, b, c, d, e, f], run: (first, end, stride) } = self;
        let ([g, h, i, j, k, l], [m, n, o, p, q, r]) = (region.cut.starts, region.ends);
        let (origin, [u, v, w, x, y, z]) = (region.ptr.cast(), region.strides);
        // SAFETY: only the elements that exist are read.
        loaded(|form| unsafe {
            raw::tile_gather(
                form, origin, first, end, stride, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, u, v, w, x, y,
                z,
            )
        })
    }

    pub fn scatter<D: Dims>(self, values: Tile<E, D>, Write(write, function): Write) {
        let Self { region, indices: [a, b, c, d, e, f], run: (first, end, stride) } = self;
        let ([g, h, i, j, k, l], [m, n, o, p, q, r]) = (region.cut.starts, region.ends);
        let (form, origin, [u, v, w, x, y, z]) = (form::<E, D>(), region.ptr.cast(), region.strides);
        // SAFETY: only the elements that exist are written, in a tensor that no block reads.
        unsafe {
            raw::tile_scatter(
                form, origin, first, end, stride, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, u, v, w, x, y,
                z, write, function, values.0,
            )
        }
    }
}

/// Runs a load, which is given the form to read. An array's `bool` may be any byte, and all but zero count as true.
pub fn loaded<E: ElementType, D: Dims>(load: impl FnOnce(&'static raw::Form) -> Handle) -> Tile<E, D> {
    if const { same_name(E::NAME, "bool") } {
        Tile::<u8, D>::new(load(form::<u8, D>())).cast()
    } else {
        Tile::new(load(form::<E, D>()))
    }
}
