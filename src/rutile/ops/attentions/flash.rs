//! Flash attention, `softmax(q · kᵀ · scale) · v`, and its gradients: the loops that all kernels of attention share.
//!
//! Inputs are `[batch, heads, positions, size]`. Several heads of queries may share one of keys and values. A tile has
//! `BM` queries or `BN` keys, of `D` elements each, and a value has `DV`. All of this is inlined, so an option that a
//! kernel leaves out costs it nothing.
//!
//! The algorithm is that of FlashAttention-2 (Dao, 2023), with the online softmax of Milakov and Gimelshein (2018).

pub use flash::*;

#[cutile::module]
mod flash {
    use core::f32::consts::{LN_2, LOG2_E};
    use core::ops::Range;
    use cutile::core::*;

    pub type Heads<E> = Tensor<E, { [-1, -1, -1, -1] }>;
    pub type ByQuery = Tensor<f32, { [-1, -1] }>;

    /// Names one head of one sequence, by its indices on the first two axes.
    #[derive(Clone, Copy)]
    pub struct Head(pub i32, pub i32);

    impl Head {
        /// Gives this block's head, if the first axis of the grid runs over batch and heads.
        pub fn of_block<E: ElementType>(heads: &Heads<E>) -> Self {
            let (number, count) = (get_tile_block_id().0, heads.shape()[1]);
            Self(number / count, number % count)
        }

        /// Gives the head of keys and values that this head of queries uses.
        pub fn of_keys<E: ElementType>(self, q: &Heads<E>, k: &Heads<E>) -> Self {
            Self(self.0, self.1 / (q.shape()[1] / k.shape()[1]))
        }

        /// Loads a tile of `R` positions.
        pub fn rows<E: ElementType, const R: i32, const D: i32>(self, of: &Heads<E>, tile: i32) -> Tile<E, { [R, D] }> {
            of.load_tile(const_shape![1, 1, R, D], [self.0, self.1, tile, 0]).reshape(const_shape![R, D])
        }
    }

    /// Reads the length of a sequence that has room for `most` positions.
    pub fn length_of<L: ElementType>(lengths: &Tensor<L, { [-1] }>, sequence: i32, most: i32) -> i32 {
        let length = lengths.load_tile(const_shape![1], [sequence]).cast::<i64>();
        let length: i64 = tile_to_scalar(length.reshape(const_shape![]));
        assert!((0..=most.into()).contains(&length), "`lengths[{sequence}]` is {length}, but must be from 0 to {most}");
        length as i32
    }

    /// Says which keys each query of a sequence sees, by their positions alone.
    #[derive(Clone, Copy)]
    pub struct Band {
        pub queries: i32,
        pub keys: i32,
        /// Whether only the last query sees the last key, and each query before it stops one key sooner.
        pub causal: bool,
        /// How many keys a query sees at most. They are the latest ones.
        pub window: Option<i32>,
    }

    impl Band {
        /// Gives the position after the last key that a query sees.
        fn end(self, query: i32) -> i32 {
            if self.causal { query + self.keys - self.queries + 1 } else { self.keys }
        }

        /// Gives the position of the first key that a query sees.
        pub fn start(self, query: i32) -> i32 {
            self.window.map_or(0, |window| (self.end(query) - window).max(0))
        }

        /// Gives the tiles of keys that any query of a tile sees.
        pub fn key_tiles<const BM: i32, const BN: i32>(self, query_tile: i32) -> Range<i32> {
            self.start(query_tile * BM) / BN..ceil_div(self.keys.min(self.end(query_tile * BM + BM - 1)), BN)
        }

        /// Gives the tiles of queries that may see any key of a tile.
        pub fn query_tiles<const BM: i32, const BN: i32>(self, key_tile: i32) -> Range<i32> {
            let first = if self.causal { key_tile * BN + self.queries - self.keys } else { 0 };
            let reach = self.window.filter(|_| self.causal).map(|window| first + BN - 1 + window);
            first.max(0) / BM..ceil_div(reach.map_or(self.queries, |reach| reach.clamp(0, self.queries)), BM)
        }

        /// Says whether some key of a tile is hidden from some query of a tile.
        fn is_partial<const BM: i32, const BN: i32>(self, query_tile: i32, key_tile: i32) -> bool {
            let starts_later = self.window.is_some() && key_tile * BN < self.start(query_tile * BM + BM - 1);
            (key_tile + 1) * BN > self.end(query_tile * BM) || starts_later
        }

        /// Compares the positions of some queries with those of some keys. Each lies along one axis of `shape`.
        fn sees<Q: Dims, K: Dims, S: Dims>(
            self,
            queries: Tile<i32, Q>,
            keys: Tile<i32, K>,
            shape: Shape<'_, S>,
        ) -> Tile<bool, S> {
            let end = (queries * i32::from(self.causal) + self.end(0)).broadcast(shape);
            let keys = keys.broadcast(shape);
            let is_before = lt_tile(keys, end);
            self.window.map_or(is_before, |window| is_before & ge_tile(keys, end - window))
        }

        /// Puts `filler` wherever a query does not see a key.
        pub fn hide<const BM: i32, const BN: i32>(
            self,
            (query_tile, key_tile): (i32, i32),
            values: Tile<f32, { [BM, BN] }>,
            filler: f32,
        ) -> Tile<f32, { [BM, BN] }> {
            let queries = iota(const_shape![BM, 1]) + query_tile * BM;
            let keys = iota(const_shape![1, BN]) + key_tile * BN;
            select(self.sees(queries, keys, values.shape()), values, constant(filler, values.shape()))
        }
    }

    /// Hides keys in ways that a band cannot.
    #[derive(Clone, Copy)]
    pub enum Mask<'a, M> {
        /// Has numbers to add to the scores, or else `bool`s that are true where a query sees a key. It is
        /// `[batch, heads, queries, keys]`, but any of the first three may be 1.
        Tensor { tensor: &'a Heads<M>, varies_by_query: bool },
        /// The keys belong to `heads` heads in turn, a power of two, and each `group` of queries sees those of one.
        Interleaved { heads: i32, group: i32 },
    }

    impl<M: ElementType> Mask<'_, M> {
        pub fn bias<const BM: i32, const BN: i32>(self, head: Head, tiles: (i32, i32)) -> Tile<f32, { [BM, BN] }> {
            let shape = const_shape![BM, BN];
            let is_seen = match self {
                Self::Tensor { tensor, varies_by_query } => {
                    let (batch, head) = (head.0.min(tensor.shape()[0] - 1), head.1.min(tensor.shape()[1] - 1));
                    let numbers = if varies_by_query {
                        tensor.load_tile(const_shape![1, 1, BM, BN], [batch, head, tiles.0, tiles.1]).reshape(shape)
                    } else {
                        let row = tensor.load_tile(const_shape![1, 1, 1, BN], [batch, head, 0, tiles.1]);
                        row.reshape(const_shape![1, BN]).broadcast(shape)
                    };
                    if size_of::<M>() > 1 {
                        return numbers.cast();
                    }
                    numbers.cast()
                }
                Self::Interleaved { heads, group } => {
                    let of_queries = (iota::<i32, _>(const_shape![BM, 1]) + tiles.0 * BM) / group;
                    let of_keys = (iota::<i32, _>(const_shape![1, BN]) + tiles.1 * BN) & (heads - 1);
                    eq_tile(of_queries.broadcast(shape), of_keys.broadcast(shape))
                }
            };
            select(is_seen, constant(0.0, shape), constant(f32::NEG_INFINITY, shape))
        }
    }

    /// Says how the product of a query and a key becomes a score.
    #[derive(Clone, Copy)]
    pub struct Scoring<'a, M> {
        pub band: Band,
        pub scale: f32,
        /// The bound that `tanh` puts on the scores, before the mask applies.
        pub cap: Option<f32>,
        pub mask: Option<Mask<'a, M>>,
    }

    impl<M: ElementType> Scoring<'_, M> {
        /// Says whether scores are more than scaled products. If they are not, the scale is applied with the exponent.
        pub fn adjusts(self) -> bool {
            self.cap.is_some() || self.mask.is_some()
        }

        /// Gives the part of the scale that is left to apply with the exponent.
        pub fn remaining_scale(self) -> f32 {
            if self.adjusts() { 1.0 } else { self.scale }
        }

        /// Gives the scores, and the slope of the cap at each.
        pub fn scores<S: Dims>(
            self,
            products: Tile<f32, S>,
            bias: Option<Tile<f32, S>>,
        ) -> (Tile<f32, S>, Tile<f32, S>) {
            let (scores, slopes) = match self.cap {
                Some(cap) => {
                    let squashed = tanh(products * (self.scale / cap));
                    (squashed * cap, 1.0 - squashed * squashed)
                }
                None => (products * self.scale, constant(1.0, products.shape())),
            };
            (bias.map_or(scores, |bias| scores + bias), slopes)
        }

        /// Gives the form of `lse` that `weights` takes. A query that sees no key must have no weights.
        pub fn level<S: Dims>(self, lse: Tile<f32, S>) -> Tile<f32, S> {
            if self.adjusts() { lse.map(|lse| if lse == f32::NEG_INFINITY { -lse } else { lse }) } else { lse * LOG2_E }
        }

        /// Works out the weights again for the backward pass, and the slopes of the cap.
        fn weights<S: Dims>(
            self,
            products: Tile<f32, S>,
            bias: Option<Tile<f32, S>>,
            level: Tile<f32, S>,
        ) -> (Tile<f32, S>, Tile<f32, S>) {
            let (scores, slopes) = self.scores(products, bias);
            let exponents =
                if self.adjusts() { (scores - level) * LOG2_E } else { products * (self.scale * LOG2_E) - level };
            (exp2(exponents, ftz::Enabled), slopes)
        }
    }

    /// Splits a scale into a sign, and a positive rate that turns a score into an exponent of 2.
    pub fn sign_and_rate(scale: f32) -> (f32, f32) {
        if scale == 0.0 { (0.0, 1.0) } else { (scale.signum(), scale.abs() * LOG2_E) }
    }

    /// From this exponent on, a score that is not the largest has a weight below 2^-16, however close it is.
    const HUGE_EXPONENT: f32 = (1 << 28) as f32;

    /// Rounds a positive number up to a power of two.
    fn next_power_of_two(x: f32) -> f32 {
        const FRACTION: u32 = (1 << (f32::MANTISSA_DIGITS - 1)) - 1;
        f32::from_bits((x.to_bits() + FRACTION) & !FRACTION)
    }

    /// Gives the lowest score whose exponent is finite at a rate, even if that is rounded up to a power of two.
    pub fn lowest_score(rate: f32) -> f32 {
        f32::from_bits(f32::MIN.to_bits() - next_power_of_two(rate).to_bits().saturating_sub(1.0f32.to_bits()))
    }

    /// Divides some tiles into equal parts, and gives one of those.
    pub fn part_of(tiles: &Range<i32>, part: i32, parts: i32) -> Range<i32> {
        let share = ceil_div(tiles.end - tiles.start, parts);
        tiles.start + part * share..tiles.end.min(tiles.start + (part + 1) * share)
    }

    /// Gives the attention of a tile of queries to some tiles of keys, and the logarithm of each sum of exponentials.
    ///
    /// A weight's exponent is `score * rate - level` in one fused step, where `level` is the rounded product for the
    /// largest score. That rounding scales all of a query's weights alike, which is harmless while it is small. For
    /// huge scores it would overflow them, so such a query takes a power of two as its rate, whose products are exact.
    pub fn attend<E: ElementType, M: ElementType, const BM: i32, const BN: i32, const D: i32, const DV: i32>(
        scoring: Scoring<M>,
        (head, query_tile): (Head, i32),
        queries: Tile<E, { [BM, D] }>,
        keys: impl Fn(i32) -> Tile<E, { [BN, D] }>,
        values: impl Fn(i32) -> Tile<E, { [BN, DV] }>,
        tiles: Range<i32>,
    ) -> (Tile<f32, { [BM, DV] }>, Tile<f32, { [BM, 1] }>) {
        let (band, shape) = (scoring.band, const_shape![BM, BN]);
        let scale = scoring.remaining_scale();
        // Scaling after the maximum saves a step, but needs a positive rate. The sign is applied with the band.
        let (sign, usual_rate) = sign_and_rate(scale);
        let exact_rate = next_power_of_two(usual_rate);
        let rate_for = |top: f32| if (top * usual_rate).abs() < HUGE_EXPONENT { usual_rate } else { exact_rate };
        let mut top = constant(lowest_score(usual_rate), const_shape![BM, 1]);
        let mut level = constant(f32::MIN, const_shape![BM, 1]);
        let mut sum = constant(0.0f32, const_shape![BM, 1]);
        let mut accumulator = constant(0.0f32, const_shape![BM, DV]);
        for tile in tiles {
            let bias = scoring.mask.map(|mask| mask.bias::<BM, BN>(head, (query_tile, tile)));
            let mut scores = mma(queries, keys(tile).transpose(), constant(0.0f32, shape));
            if scoring.adjusts() {
                scores = scoring.scores(scores, bias).0;
            }
            if band.is_partial::<BM, BN>(query_tile, tile) || sign != 1.0 {
                scores = band.hide((query_tile, tile), scores * sign, f32::NEG_INFINITY);
            }
            top = max_tile(top, scores.row_max());
            let rate = top.map(rate_for);
            let new_level = top * rate;
            let weights = exp2(scores * rate.broadcast(shape) - new_level.broadcast(shape), ftz::Enabled);
            let shrink = exp2(level - new_level, ftz::Enabled);
            sum = sum * shrink + weights.row_sum();
            accumulator = mma(weights.cast::<E>(), values(tile), accumulator * shrink.broadcast(accumulator.shape()));
            level = new_level;
        }
        let share = sum.map(|sum| if sum > 0.0 { sum.recip() } else { 0.0 });
        let top_exponent = top.zip_map(level, |top, level| top.mul_add(rate_for(top), -level));
        (accumulator * share.broadcast(accumulator.shape()), top * (scale * sign) + (log2(sum) - top_exponent) * LN_2)
    }

    /// Holds what the backward pass reads of one call, or of one sequence. `grad` is the gradient of the result.
    pub struct Backward<'a, E, M> {
        pub scoring: Scoring<'a, M>,
        pub grad: &'a Heads<E>,
        pub q: &'a Heads<E>,
        pub k: &'a Heads<E>,
        pub v: &'a Heads<E>,
    }

    /// Stands for a `share` where the queries' gradients are not wanted.
    pub fn no_share<T>() -> Option<fn(Head, i32, T)> {
        None
    }

    /// Gives the mean of the gradients of each query's weights, weighted by those.
    pub fn mean_gradient<E: ElementType, const BM: i32, const DV: i32>(
        grads: Tile<E, { [BM, DV] }>,
        out: Tile<E, { [BM, DV] }>,
    ) -> Tile<f32, { [BM, 1] }> {
        (grads.cast::<f32>() * out.cast::<f32>()).row_sum()
    }

    impl<E: ElementType, M: ElementType> Backward<'_, E, M> {
        /// Gives the gradient of a tile of queries. It first hands `keep` the level and the mean of each.
        pub fn of_queries<const BM: i32, const BN: i32, const D: i32, const DV: i32>(
            &self,
            (head, query_tile): (Head, i32),
            out: &Heads<E>,
            lse: Tile<f32, { [1, BM] }>,
            keep: impl FnOnce(Tile<f32, { [1, BM] }>, Tile<f32, { [1, BM] }>),
        ) -> Tile<E, { [BM, D] }> {
            let (scoring, key_head, shape) = (self.scoring, head.of_keys(self.q, self.k), const_shape![BM, BN]);
            let (queries, grads) = (head.rows::<E, BM, D>(self.q, query_tile), head.rows(self.grad, query_tile));
            let mean = mean_gradient::<E, BM, DV>(grads, head.rows(out, query_tile));
            let level = scoring.level(lse.reshape(const_shape![BM, 1]));
            keep(level.reshape(lse.shape()), mean.reshape(lse.shape()));

            let mut accumulator = constant(0.0f32, const_shape![BM, D]);
            for tile in scoring.band.key_tiles::<BM, BN>(query_tile) {
                let bias = scoring.mask.map(|mask| mask.bias::<BM, BN>(head, (query_tile, tile)));
                let (keys, values) =
                    (key_head.rows::<E, BN, D>(self.k, tile), key_head.rows::<E, BN, DV>(self.v, tile));
                let products = mma(queries, keys.transpose(), constant(0.0f32, shape));
                let grad_weights = mma(grads, values.transpose(), constant(0.0f32, shape));
                let (mut weights, slopes) = scoring.weights(products, bias, level.broadcast(shape));
                if scoring.band.is_partial::<BM, BN>(query_tile, tile) {
                    weights = scoring.band.hide((query_tile, tile), weights, 0.0);
                }
                let grad_scores = weights * (grad_weights - mean.broadcast(shape));
                accumulator = mma((grad_scores * slopes).cast(), keys, accumulator);
            }
            (accumulator * scoring.scale).cast()
        }

        /// Gives the gradients of a tile of keys and of their values.
        ///
        /// `kept` gives the levels and the means of a tile of queries. `share` is handed these keys' share of each
        /// such tile's gradient, unscaled. Unless `hides_padding`, the keys past the last get any gradient.
        ///
        /// The weights are transposed, so that they can be the left operand of an `mma` without leaving their
        /// registers. A query past the end adds nothing, since its gradient and its mean are zero.
        pub fn of_keys<const BM: i32, const BN: i32, const D: i32, const DV: i32>(
            &self,
            (own, key_tile): (Head, i32),
            hides_padding: bool,
            kept: impl Fn(Head, i32) -> (Tile<f32, { [1, BM] }>, Tile<f32, { [1, BM] }>),
            share: Option<impl Fn(Head, i32, Tile<f32, { [BM, D] }>)>,
        ) -> (Tile<E, { [BN, D] }>, Tile<E, { [BN, DV] }>) {
            let (scoring, band, shape) = (self.scoring, self.scoring.band, const_shape![BN, BM]);
            let (keys, values) = (own.rows::<E, BN, D>(self.k, key_tile), own.rows::<E, BN, DV>(self.v, key_tile));
            let (group, tiles) = (self.q.shape()[1] / self.k.shape()[1], band.query_tiles::<BM, BN>(key_tile));

            let mut for_keys = constant(0.0f32, const_shape![BN, D]);
            let mut for_values = constant(0.0f32, const_shape![BN, DV]);
            let (mut member, mut tile) = (0, tiles.start);
            for _ in 0..group * (tiles.end - tiles.start) {
                let head = Head(own.0, own.1 * group + member);
                let (queries, grads) = (head.rows::<E, BM, D>(self.q, tile), head.rows::<E, BM, DV>(self.grad, tile));
                let (level, mean) = kept(head, tile);
                let bias = scoring.mask.map(|mask| mask.bias::<BM, BN>(head, (tile, key_tile)).transpose());
                let products = mma(keys, queries.transpose(), constant(0.0f32, shape));
                let grad_weights = mma(values, grads.transpose(), constant(0.0f32, shape));
                let (mut weights, slopes) = scoring.weights(products, bias, level.broadcast(shape));
                if (band.causal || hides_padding) && band.is_partial::<BM, BN>(tile, key_tile) {
                    let queries = iota(const_shape![1, BM]) + tile * BM;
                    let keys = iota(const_shape![BN, 1]) + key_tile * BN;
                    weights = select(band.sees(queries, keys, shape), weights, constant(0.0, shape));
                }
                let grad_scores = (weights * (grad_weights - mean.broadcast(shape)) * slopes).cast();
                for_values = mma(weights.cast(), grads, for_values);
                // The queries' share comes before the last product, so that this runs while that is handed over.
                let for_queries = mma(grad_scores.transpose(), keys, constant(0.0f32, const_shape![BM, D]));
                for_keys = mma(grad_scores, queries, for_keys);
                if let Some(share) = &share {
                    share(head, tile, for_queries);
                }
                (member, tile) = if tile + 1 == tiles.end { (member + 1, tiles.start) } else { (member, tile + 1) };
            }
            ((for_keys * scoring.scale).cast(), for_values.cast())
        }
    }

    /// Loads the levels and the means of a tile of queries, from arrays whose first axis runs over batch and heads.
    pub fn kept_by_head<E: ElementType, const BM: i32>(
        q: &Heads<E>,
        levels: &ByQuery,
        means: &ByQuery,
    ) -> impl Fn(Head, i32) -> (Tile<f32, { [1, BM] }>, Tile<f32, { [1, BM] }>) {
        move |head, tile| {
            let index = [head.0 * q.shape()[1] + head.1, tile];
            (levels.load_tile(const_shape![1, BM], index), means.load_tile(const_shape![1, BM], index))
        }
    }
}
