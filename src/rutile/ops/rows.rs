//! Kernels that reduce along rows: softmax, the norms and cross entropy, with their gradients.
//!
//! Each block takes `R` rows. If `WHOLE`, one tile of `N` columns holds them, and is loaded once. Longer rows are read
//! again for each sum, a tile at a time. The `split_` kernels instead divide the rows among the blocks of a cluster.
//!
//! A norm tries plain sums first. In the rare case that those are not accurate, it does its work again with more care.
//! That pass reads the rows anew in tiles of only `NARROW` columns, so it adds no registers to the usual one.

#[cutile::module]
pub mod rows {
    use cutile::core::*;

    type Matrix<E> = Tensor<E, { [-1, -1] }>;
    /// Each row's maximum, and its sum of `exp(x - maximum)`.
    type Terms<const R: i32> = (Tile<f32, { [R, 1] }>, Tile<f32, { [R, 1] }>);

    /// Says how a norm maps the elements of each row: to `(x - centre) * scale - offset`.
    #[derive(Clone, Copy)]
    struct Norm<const R: i32> {
        centre: Tile<f32, { [R, 1] }>,
        scale: Tile<f32, { [R, 1] }>,
        /// Holds the part of the mean that `centre` does not.
        offset: Tile<f32, { [R, 1] }>,
    }

    impl<const R: i32> Norm<R> {
        /// Makes the norm of plain sums, and says for which rows it is accurate.
        ///
        /// The squares must neither overflow nor vanish, and the squared mean may be only `spare` times the variance.
        fn plain(
            centre: Tile<f32, { [R, 1] }>,
            variance: Tile<f32, { [R, 1] }>,
            epsilon: f32,
            spare: f32,
        ) -> (Self, Tile<bool, { [R, 1] }>) {
            let is_accurate = centre.zip_map(variance, |centre, variance| {
                (1e-30..1e30).contains(&(variance + epsilon)) & (centre * centre <= spare * variance)
            });
            let (scale, offset) = (rsqrt(variance + epsilon, ftz::Disabled), constant(0.0, centre.shape()));
            (Self { centre, scale, offset }, is_accurate)
        }

        fn apply<const N: i32>(self, x: Tile<f32, { [R, N] }>, centred: bool) -> Tile<f32, { [R, N] }> {
            if centred {
                (x - across(self.centre)) * across(self.scale) - across(self.offset)
            } else {
                x * across(self.scale)
            }
        }

        /// Replaces the norms of the rows that are not accurate, so that no row's result depends on its neighbours.
        fn or_else(self, is_accurate: Tile<bool, { [R, 1] }>, other: Self) -> Self {
            Self {
                centre: select(is_accurate, self.centre, other.centre),
                scale: select(is_accurate, self.scale, other.scale),
                offset: select(is_accurate, self.offset, other.offset),
            }
        }
    }

    /// Gives access to a range of columns of this block's rows of a matrix, in tiles of `N` columns.
    #[derive(Clone, Copy)]
    struct Rows<'a, E, const R: i32, const N: i32> {
        matrix: &'a Matrix<E>,
        /// Is added to `matrix`, and the sum rounded as if it had been stored.
        residual: Option<&'a Matrix<E>>,
        /// The first tile, which stays in registers if it is the only one.
        held: Option<Tile<E, { [R, N] }>>,
        /// The number of the tile of rows.
        row: i32,
        first: i32,
        tiles: i32,
        columns: i32,
        padding: f32,
    }

    impl<'a, E: ElementType, const R: i32, const N: i32> Rows<'a, E, R, N> {
        fn new(matrix: &'a Matrix<E>, whole: bool, padding: f32) -> Self {
            Self::part(matrix, 0, 1, padding).held_if(whole)
        }

        /// Takes one of `parts` runs of tiles.
        fn part(matrix: &'a Matrix<E>, part: i32, parts: i32, padding: f32) -> Self {
            let (length, all) = (matrix.shape()[1], num_tiles(&matrix.partition(const_shape![R, N]), 1));
            let share = ceil_div(all, parts);
            let (first, tiles) = (part * share, share.min(all - part * share));
            let columns = if part + 1 == parts { length - first * N } else { tiles * N };
            Self { matrix, residual: None, held: None, row: get_tile_block_id().0, first, tiles, columns, padding }
        }

        fn held_if(self, whole: bool) -> Self {
            if whole { Self { held: Some(self.load(0)), tiles: 1, ..self } } else { self }
        }

        /// Takes a part to hold if it is `whole`. If it is long, it first asks for the same part of a later block's row.
        ///
        /// Few such rows fit a multiprocessor, so the memory would otherwise idle while they are reduced.
        fn prefetching(matrix: &'a Matrix<E>, (part, parts): (i32, i32), whole: bool, padding: f32) -> Self {
            const BYTES_AHEAD: i32 = 4 << 20;
            let rows = Self::part(matrix, part, parts, padding);
            if whole && N >= 8192 {
                let ahead = ceil_div(BYTES_AHEAD, parts * N * size_of::<E>() as i32);
                matrix.prefetch([rows.row * R + ahead, rows.first * N], N);
            }
            rows.held_if(whole)
        }

        /// Gives the same columns in narrower tiles.
        fn narrowed<const M: i32>(&self) -> Rows<'a, E, R, M> {
            let Self { matrix, residual, row, columns, padding, .. } = *self;
            let (first, tiles) = (self.first * (N / M), ceil_div(columns, M));
            Rows { matrix, residual, held: None, row, first, tiles, columns, padding }
        }

        /// Gives the same rows and columns of another matrix.
        fn of(&self, matrix: &'a Matrix<E>) -> Self {
            Self { matrix, residual: None, held: None, ..*self }.held_if(self.held.is_some())
        }

        fn load(&self, column: i32) -> Tile<E, { [R, N] }> {
            let at = [self.row, self.first + column];
            let x = self.matrix.partition(const_shape![R, N]).with_padding(convert_scalar(self.padding)).load(at);
            self.residual.map_or(x, |residual| x + residual.load_tile(const_shape![R, N], at))
        }

        fn tile(&self, column: i32) -> Tile<f32, { [R, N] }> {
            self.held.unwrap_or_else(|| self.load(column)).cast()
        }

        /// Sums each row of the tiles that `f` gives for each column of tiles.
        fn sum(&self, f: impl Fn(i32) -> Tile<f32, { [R, N] }>) -> Tile<f32, { [R, 1] }> {
            (1..self.tiles).fold(f(0), |accumulator, column| accumulator + f(column)).row_sum()
        }

        fn mean(&self, f: impl Fn(i32) -> Tile<f32, { [R, N] }>) -> Tile<f32, { [R, 1] }> {
            self.sum(f) / self.columns as f32
        }

        fn max(&self, f: impl Fn(i32) -> Tile<f32, { [R, N] }>) -> Tile<f32, { [R, 1] }> {
            let step = |accumulator, column| max_tile(accumulator, f(column).padded(f32::NEG_INFINITY));
            (0..self.tiles).fold(constant(f32::NEG_INFINITY, const_shape![R, N]), step).row_max()
        }

        /// Sums each row's elements if `centred`, and their squares, in one pass.
        fn moments(&self, centred: bool) -> (Tile<f32, { [R, 1] }>, Tile<f32, { [R, 1] }>) {
            let (first, tiles) = (self.tile(0), (1..self.tiles).map(|column| self.tile(column)));
            let (sums, squares) = tiles.fold((first, square(first)), |(sums, squares), x| (sums + x, squares + x * x));
            (if centred { sums.row_sum() } else { constant(0.0, const_shape![R, 1]) }, squares.row_sum())
        }

        /// Finds each row's norm from plain sums, and says for which rows that is accurate.
        fn plain_norm(&self, centred: bool, epsilon: f32) -> (Norm<R>, Tile<bool, { [R, 1] }>) {
            if centred && size_of::<E>() >= 4 {
                let centre = self.mean(|column| self.tile(column));
                let variance = self.mean(|column| square((self.tile(column) - across(centre)).padded(0.0)));
                return Norm::plain(centre, variance, epsilon, 64.0);
            }
            // This may lose six bits of the variance, which a result of 16 bits can spare.
            let ((sum, squares), share) = (self.moments(centred), (self.columns as f32).recip());
            let centre = if centred { sum * share } else { sum };
            Norm::plain(centre, squares * share - square(centre), epsilon, 64.0)
        }

        /// Normalises a tile, and applies the weight. It is a layer norm if there is a bias.
        fn weighted<W: ElementType>(
            &self,
            norm: Norm<R>,
            weight: &Tensor<W, { [-1] }>,
            bias: Option<&Tensor<W, { [-1] }>>,
            column: i32,
        ) -> Tile<f32, { [R, N] }> {
            let scaled = norm.apply(self.tile(column), bias.is_some()) * down(weight, self.first + column);
            bias.map_or(scaled, |bias| scaled + down(bias, self.first + column))
        }

        /// Finds each row's norm after moving its range to [-1, 1]. A constant row becomes exact zeros.
        fn careful_norm(&self, centred: bool, epsilon: f32) -> Norm<R> {
            let zeros = constant(0.0, const_shape![R, 1]);
            let (centre, radius) = if centred {
                let (high, low) = (self.max(|column| self.tile(column)), -self.max(|column| -self.tile(column)));
                let radius = high.zip_map(low, |high, low| high * 0.5 - low * 0.5);
                (low + radius, radius)
            } else {
                (zeros, self.max(|column| absf(self.tile(column))))
            };
            // The unit is never subnormal, since a Vulkan device may take that for zero.
            let (least, most) = (epsilon.sqrt().max(f32::MIN_POSITIVE), f32::MIN_POSITIVE.recip());
            let unit = radius.map(|radius| radius.max(least).min(most).recip());
            let moved = |column| (self.tile(column) - across(centre)) * across(unit);
            let mean = if centred { self.mean(|column| moved(column).padded(0.0)) } else { zeros };
            let variance = self.mean(|column| square((moved(column) - across(mean)).padded(0.0)));
            let scale = rsqrt(variance + unit * epsilon * unit, ftz::Disabled);
            Norm { centre, scale: scale * unit, offset: mean * scale }
        }

        /// Gives the terms of each row's softmax, by an online softmax over the tiles.
        fn softmax_terms(&self) -> Terms<R> {
            let terms = |column| {
                let x = self.tile(column);
                // The bound keeps a tile of nothing but -inf from giving NaN.
                let top = max_tile(x.row_max(), constant(f32::MIN, const_shape![R, 1]));
                (top, exp_fast(x - across(top)).row_sum())
            };
            (1..self.tiles).map(terms).fold(terms(0), merge_terms)
        }

        /// Stores the tile that `f` gives for each column of tiles.
        fn write(&self, out: &mut Tensor<E, { [R, -1] }>, f: impl Fn(i32) -> Tile<f32, { [R, N] }>) {
            let mut tiles = out.partition_mut(const_shape![R, N]);
            tiles.store(f(0).cast(), [0, 0]);
            for column in 1..self.tiles {
                tiles.store(f(column).cast(), [0, column]);
            }
        }

        /// Does the same for one part of the rows, of which other blocks write the rest.
        fn write_part(&self, out: &ScatterTensor<E, { [-1, -1] }>, f: impl Fn(i32) -> Tile<f32, { [R, N] }>) {
            let store = |column| out.store_at(f(column).cast(), [R * self.row, N * (self.first + column)]);
            store(0);
            for column in 1..self.tiles {
                store(column);
            }
        }
    }

    fn merge_terms<const R: i32>((a, sum_a): Terms<R>, (b, sum_b): Terms<R>) -> Terms<R> {
        let top = max_tile(a, b);
        (top, sum_a * exp_fast(a - top) + sum_b * exp_fast(b - top))
    }

    /// Repeats one number for each row across a tile.
    fn across<const R: i32, const N: i32>(column: Tile<f32, { [R, 1] }>) -> Tile<f32, { [R, N] }> {
        column.broadcast(const_shape![R, N])
    }

    /// Loads a tile of a vector, and repeats it down the rows.
    fn down<E: ElementType, const R: i32, const N: i32>(
        row: &Tensor<E, { [-1] }>,
        column: i32,
    ) -> Tile<f32, { [R, N] }> {
        row.load_tile(const_shape![N], [column]).cast().reshape(const_shape![1, N]).broadcast(const_shape![R, N])
    }

    fn all<const R: i32>(conditions: Tile<bool, { [R, 1] }>) -> bool {
        let failures: Tile<i32, { [1] }> = reduce_sum(conditions.map(|holds| i32::from(!holds)).padded(0), 0);
        tile_to_scalar::<i32, i32>(failures.reshape(const_shape![])) == 0
    }

    fn square<S: Dims>(x: Tile<f32, S>) -> Tile<f32, S> {
        x * x
    }

    pub fn exp_fast<S: Dims>(x: Tile<f32, S>) -> Tile<f32, S> {
        exp2(x * core::f32::consts::LOG2_E, ftz::Enabled)
    }

    #[cutile::entry]
    fn softmax<E: ElementType, const R: i32, const N: i32, const WHOLE: bool>(
        out: &mut Tensor<E, { [R, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
    ) {
        let x = Rows::<E, R, N>::prefetching(x, (0, 1), WHOLE, f32::NEG_INFINITY);
        let (top, sum) = x.softmax_terms();
        x.write(out, |column| exp_fast(x.tile(column) - across(top)) * across(1.0 / sum));
    }

    #[cutile::entry]
    fn split_softmax<E: ElementType, const R: i32, const N: i32, const WHOLE: bool, const PARTS: i32>(
        out: &ScatterTensor<E, { [-1, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
    ) {
        // A part that is one tile keeps its exponentials, and has only to scale them.
        let load = |part| {
            let x = Rows::<E, R, N>::prefetching(x, (part, PARTS), WHOLE, f32::NEG_INFINITY);
            let own = x.softmax_terms();
            (x, own, WHOLE.then(|| exp_fast(x.tile(0) - across(own.0))))
        };
        split_all_reduce(
            PARTS,
            load,
            |part| part.1,
            merge_terms,
            |(x, (own, _), powers), (top, sum)| {
                let factor = across(exp_fast(own - top) / sum);
                x.write_part(out, |column| powers.unwrap_or_else(|| exp_fast(x.tile(column) - across(own))) * factor)
            },
        );
    }

    #[cutile::entry]
    fn softmax_grad<E: ElementType, const R: i32, const N: i32, const WHOLE: bool>(
        grad_x: &mut Tensor<E, { [R, -1] }>,
        grad: &Tensor<E, { [-1, -1] }>,
        out: &Tensor<E, { [-1, -1] }>,
    ) {
        let (grad, out) = (Rows::<E, R, N>::new(grad, WHOLE, 0.0), Rows::<E, R, N>::new(out, WHOLE, 0.0));
        let mean = across(out.sum(|column| grad.tile(column) * out.tile(column)));
        out.write(grad_x, |column| (grad.tile(column) - mean) * out.tile(column));
    }

    fn write_norm<E: ElementType, W: ElementType, const R: i32, const N: i32, const NARROW: i32>(
        out: &mut Tensor<E, { [R, -1] }>,
        (rows, weight, bias): (Rows<E, R, N>, &Tensor<W, { [-1] }>, Option<&Tensor<W, { [-1] }>>),
        epsilon: f32,
    ) {
        let (norm, is_accurate) = rows.plain_norm(bias.is_some(), epsilon);
        // Rows that are read again anyway are stored without waiting for the test.
        if rows.held.is_none() || all(is_accurate) {
            rows.write(out, |column| rows.weighted(norm, weight, bias, column));
            if rows.held.is_some() || all(is_accurate) {
                return;
            }
        }
        let rows = rows.narrowed::<NARROW>();
        let norm = norm.or_else(is_accurate, rows.careful_norm(bias.is_some(), epsilon));
        rows.write(out, |column| rows.weighted(norm, weight, bias, column));
    }

    #[cutile::entry]
    fn rms_norm<E: ElementType, W: ElementType, const R: i32, const N: i32, const NARROW: i32, const WHOLE: bool>(
        out: &mut Tensor<E, { [R, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<W, { [-1] }>,
        epsilon: f32,
    ) {
        write_norm::<E, W, R, N, NARROW>(out, (Rows::prefetching(x, (0, 1), WHOLE, 0.0), weight, None), epsilon);
    }

    #[cutile::entry]
    fn add_rms_norm<
        E: ElementType,
        W: ElementType,
        const R: i32,
        const N: i32,
        const NARROW: i32,
        const WHOLE: bool,
    >(
        out: &mut Tensor<E, { [R, -1] }>,
        sum: &mut Tensor<E, { [R, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        residual: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<W, { [-1] }>,
        epsilon: f32,
    ) {
        let rows = Rows { residual: Some(residual), ..Rows::new(x, false, 0.0) }.held_if(WHOLE);
        rows.write(sum, |column| rows.tile(column));
        write_norm::<E, W, R, N, NARROW>(out, (rows, weight, None), epsilon);
    }

    #[cutile::entry]
    fn layer_norm<E: ElementType, W: ElementType, const R: i32, const N: i32, const NARROW: i32, const WHOLE: bool>(
        out: &mut Tensor<E, { [R, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<W, { [-1] }>,
        bias: &Tensor<W, { [-1] }>,
        epsilon: f32,
    ) {
        write_norm::<E, W, R, N, NARROW>(out, (Rows::prefetching(x, (0, 1), WHOLE, 0.0), weight, Some(bias)), epsilon);
    }

    /// Computes a norm of rows that are split into parts. It is a layer norm if there is a bias.
    ///
    /// If the plain sums are not accurate, each block reads the whole rows for the careful pass.
    fn split_norm<E: ElementType, W: ElementType, const R: i32, const N: i32, const NARROW: i32>(
        out: &ScatterTensor<E, { [-1, -1] }>,
        (x, weight, bias): (&Matrix<E>, &Tensor<W, { [-1] }>, Option<&Tensor<W, { [-1] }>>),
        (parts, whole): (i32, bool),
        epsilon: f32,
    ) {
        let (centred, share) = (bias.is_some(), (x.shape()[1] as f32).recip());
        let load = |part| Rows::<E, R, N>::prefetching(x, (part, parts), whole, 0.0);
        let finish = |rows: Rows<E, R, N>, (sum, squares): (Tile<f32, { [R, 1] }>, Tile<f32, { [R, 1] }>)| {
            let centre = if centred { sum * share } else { constant(0.0, sum.shape()) };
            let spare = if size_of::<E>() < 4 { 64.0 } else { 4.0 };
            let (norm, is_accurate) = Norm::plain(centre, squares * share - square(centre), epsilon, spare);
            if all(is_accurate) {
                rows.write_part(out, |column| rows.weighted(norm, weight, bias, column));
            } else {
                let careful = Rows::<E, R, NARROW>::new(x, false, 0.0).careful_norm(centred, epsilon);
                let (norm, rows) = (norm.or_else(is_accurate, careful), rows.narrowed::<NARROW>());
                rows.write_part(out, |column| rows.weighted(norm, weight, bias, column));
            }
        };
        // Sums that are padded have no masks to pass between the blocks.
        let summarize = |rows: Rows<E, R, N>| {
            let (sum, squares) = rows.moments(centred);
            (sum.padded(0.0), squares.padded(0.0))
        };
        split_all_reduce(parts, load, summarize, |a, b| (a.0 + b.0, a.1 + b.1), finish);
    }

    #[cutile::entry]
    fn split_rms_norm<
        E: ElementType,
        W: ElementType,
        const R: i32,
        const N: i32,
        const NARROW: i32,
        const WHOLE: bool,
        const PARTS: i32,
    >(
        out: &ScatterTensor<E, { [-1, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<W, { [-1] }>,
        epsilon: f32,
    ) {
        split_norm::<E, W, R, N, NARROW>(out, (x, weight, None), (PARTS, WHOLE), epsilon);
    }

    #[cutile::entry]
    fn split_layer_norm<
        E: ElementType,
        W: ElementType,
        const R: i32,
        const N: i32,
        const NARROW: i32,
        const WHOLE: bool,
        const PARTS: i32,
    >(
        out: &ScatterTensor<E, { [-1, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<W, { [-1] }>,
        bias: &Tensor<W, { [-1] }>,
        epsilon: f32,
    ) {
        split_norm::<E, W, R, N, NARROW>(out, (x, weight, Some(bias)), (PARTS, WHOLE), epsilon);
    }

    /// Stores the gradient of a norm's input.
    fn write_norm_grad<E: ElementType, W: ElementType, const R: i32, const N: i32>(
        grad_x: &mut Tensor<E, { [R, -1] }>,
        (grad, x, weight): (&Matrix<E>, &Rows<E, R, N>, &Tensor<W, { [-1] }>),
        carried: Option<&Matrix<E>>,
        norm: Norm<R>,
        centred: bool,
    ) {
        let grad = x.of(grad);
        let normal = |column| norm.apply(x.tile(column), centred);
        let grad_normal = |column| grad.tile(column) * down(weight, column);
        let stretch = across(x.mean(|column| (grad_normal(column) * normal(column)).padded(0.0)));
        let shift = across(if centred { x.mean(grad_normal) } else { constant(0.0, const_shape![R, 1]) });
        x.write(grad_x, |column| {
            let own = (grad_normal(column) - shift - normal(column) * stretch) * across(norm.scale);
            carried.map_or(own, |matrix| own + x.of(matrix).tile(column))
        });
    }

    /// Computes the gradient of the input of a layer norm if `CENTRED`, and else of an RMS norm.
    ///
    /// `carried` is added to it. It also gives the `Norm` of each row, for `norm_shares`.
    #[cutile::entry]
    fn norm_grad_x<
        E: ElementType,
        W: ElementType,
        const R: i32,
        const N: i32,
        const NARROW: i32,
        const WHOLE: bool,
        const CENTRED: bool,
    >(
        grad_x: &mut Tensor<E, { [R, -1] }>,
        centres: &mut Tensor<f32, { [R] }>,
        scales: &mut Tensor<f32, { [R] }>,
        offsets: &mut Tensor<f32, { [R] }>,
        grad: &Tensor<E, { [-1, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<W, { [-1] }>,
        carried: Option<&Tensor<E, { [-1, -1] }>>,
        epsilon: f32,
    ) {
        let rows = Rows::<E, R, N>::new(x, WHOLE, 0.0);
        let (mut norm, is_accurate) = rows.plain_norm(CENTRED, epsilon);
        write_norm_grad(grad_x, (grad, &rows, weight), carried, norm, CENTRED);
        if !all(is_accurate) {
            let rows = rows.narrowed::<NARROW>();
            norm = norm.or_else(is_accurate, rows.careful_norm(CENTRED, epsilon));
            write_norm_grad(grad_x, (grad, &rows, weight), carried, norm, CENTRED);
        }
        centres.store(norm.centre.reshape(const_shape![R]));
        scales.store(norm.scale.reshape(const_shape![R]));
        offsets.store(norm.offset.reshape(const_shape![R]));
    }

    /// Does the work of `norm_grad_x` and `norm_shares` in one pass, for an RMS norm of many rows that fit a tile.
    #[cutile::entry]
    fn rms_norm_grad<E: ElementType, W: ElementType, const R: i32, const N: i32, const NARROW: i32>(
        grad_x: &ScatterTensor<E, { [-1, -1] }>,
        for_weight: &mut Tensor<f32, { [1, N] }>,
        grad: &Tensor<E, { [-1, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<W, { [-1] }>,
        carried: Option<&Tensor<E, { [-1, -1] }>>,
        epsilon: f32,
    ) {
        let (mut sums, shares) = (constant(0.0f32, const_shape![R, N]), get_num_tile_blocks().0);
        let share = ceil_div(ceil_div(x.shape()[0], R), shares);
        for row in get_tile_block_id().0 * share..((get_tile_block_id().0 + 1) * share).min(ceil_div(x.shape()[0], R)) {
            let rows = Rows { row, ..Rows::<E, R, N>::new(x, false, 0.0) }.held_if(true);
            let grad = rows.of(grad).tile(0);
            let carried = carried.map_or(constant(E::ZERO, grad.shape()), |matrix| rows.of(matrix).load(0));
            let (mut norm, is_accurate) = rows.plain_norm(false, epsilon);
            if !all(is_accurate) {
                norm = norm.or_else(is_accurate, rows.narrowed::<NARROW>().careful_norm(false, epsilon));
            }
            let (normal, grad_normal) = (norm.apply(rows.tile(0), false).padded(0.0), grad * down(weight, 0));
            let stretch = across(rows.mean(|_| grad_normal * normal));
            rows.write_part(grad_x, |_| (grad_normal - normal * stretch) * across(norm.scale) + carried.cast());
            sums = sums + grad * normal;
        }
        for_weight.store(reduce_sum(sums, 0));
    }

    /// Computes partial sums over rows for the gradients of a norm's weight and bias, one to each row of the outputs.
    #[cutile::entry]
    fn norm_shares<E: ElementType, const R: i32, const N: i32>(
        for_weight: &mut Tensor<f32, { [1, N] }>,
        for_bias: &mut Tensor<f32, { [1, N] }>,
        grad: &Tensor<E, { [-1, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        centres: &Tensor<f32, { [-1] }>,
        scales: &Tensor<f32, { [-1] }>,
        offsets: &Tensor<f32, { [-1] }>,
    ) {
        let ((share, column, _), shares, shape) = (get_tile_block_id(), get_num_tile_blocks().0, const_shape![R, N]);
        let (mut weight, mut bias) = (constant(0.0f32, shape), constant(0.0f32, shape));
        for iteration in 0..ceil_div(num_tiles(&x.partition(shape), 0), shares) {
            let row = iteration * shares + share;
            let tile = |of: &Matrix<E>| of.load_tile(shape, [row, column]).cast::<f32>();
            let term = |of: &Tensor<f32, { [-1] }>| of.load_tile(const_shape![R], [row]).reshape(const_shape![R, 1]);
            let norm = Norm { centre: term(centres), scale: term(scales), offset: term(offsets) };
            weight = weight + tile(grad) * norm.apply(tile(x), true);
            bias = bias + tile(grad);
        }
        for_weight.store(reduce_sum(weight, 0));
        for_bias.store(reduce_sum(bias, 0));
    }

    /// Adds up the partial sums of `norm_shares`.
    #[cutile::entry]
    fn column_sums<E: ElementType, const R: i32, const N: i32>(
        out: &mut Tensor<E, { [N] }>,
        x: &Tensor<f32, { [-1, -1] }>,
    ) {
        let (x, zeros) = (x.partition(const_shape![R, N]), constant(0.0f32, const_shape![R, N]));
        let tiles = (0..num_tiles(&x, 0)).map(|row| x.load([row, get_tile_block_id().0]));
        let sums: Tile<f32, { [N] }> = reduce_sum(tiles.fold(zeros, |accumulator, tile| accumulator + tile), 0);
        out.store(sums.cast());
    }

    /// Reads the label of this block's row. A negative one gives `None`.
    pub fn label_of<L: ElementType>(labels: &Tensor<L, { [-1] }>) -> Option<u64> {
        let label = labels.load_tile(const_shape![1], [get_tile_block_id().0]).reshape(const_shape![]);
        let (signed, unsigned): (f32, u64) = (tile_to_scalar(label), tile_to_scalar(label));
        (signed >= 0.0).then_some(unsigned)
    }

    pub fn require_class(label: u64, classes: i32) {
        assert!(label < classes as u64, "the label {label} is not one of the {classes} classes");
    }

    /// Computes the loss of one row in each block. A negative label marks a row to ignore.
    #[cutile::entry]
    fn cross_entropy<E: ElementType, L: ElementType, const N: i32, const WHOLE: bool>(
        loss: &mut Tensor<f32, { [1] }>,
        logits: &Tensor<E, { [-1, -1] }>,
        labels: &Tensor<L, { [-1] }>,
    ) {
        let label = label_of(labels);
        let class = label.unwrap_or(0);
        let chosen = logits.load_tile(const_shape![1, 1], [get_tile_block_id().0, class as i32]).cast::<f32>();
        let (top, sum) = Rows::<E, 1, N>::new(logits, WHOLE, f32::NEG_INFINITY).softmax_terms();
        require_class(class, logits.shape()[1]);
        let value = (top - chosen + log(sum)).reshape(const_shape![1]);
        loss.store(if label.is_none() { constant(0.0, const_shape![1]) } else { value });
    }

    #[cutile::entry]
    fn cross_entropy_grad<E: ElementType, L: ElementType, const N: i32, const WHOLE: bool>(
        grad_logits: &mut Tensor<E, { [1, -1] }>,
        grad: &Tensor<f32, { [-1] }>,
        logits: &Tensor<E, { [-1, -1] }>,
        labels: &Tensor<L, { [-1] }>,
    ) {
        let (row, shape, classes) = ([get_tile_block_id().0], const_shape![1, N], logits.shape()[1]);
        let label = label_of(labels);
        let class = label.unwrap_or(0);
        let grad = across(grad.load_tile(const_shape![1], row).reshape(const_shape![1, 1]));
        let x = Rows::<E, 1, N>::new(logits, WHOLE, f32::NEG_INFINITY);
        let (top, sum) = x.softmax_terms();
        require_class(class, classes);
        x.write(grad_logits, |column| {
            let chosen =
                iota::<i32, _>(shape).zip_map(constant(class as i32 - column * N, shape), |a, b| f32::from(a == b));
            let slope = exp_fast(x.tile(column) - across(top)) * across(1.0 / sum) - chosen;
            if label.is_none() { constant(0.0, shape) } else { slope * grad }
        });
    }
}
