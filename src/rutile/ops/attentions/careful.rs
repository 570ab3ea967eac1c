//! The backward pass of attention for scores so large that `lse` has too few digits left to give their weights.
//!
//! Its kernels run after the usual ones, and replace the results of each head that has such a score. They usually
//! return at once.

pub use careful::*;

#[cutile::module]
mod careful {
    use crate::flash::*;
    use cutile::core::*;

    /// Says whether an `lse` has too few digits after the point to give weights as accurate as `E`.
    fn is_large<E>(lse: f32) -> bool {
        lse.is_finite() & (lse.abs() > if size_of::<E>() == 4 { 64.0 } else { 1024.0 })
    }

    /// Says whether any query of this block's `group` heads has a large `lse`.
    pub fn has_large_lse<E>(lse: &ByQuery, group: i32) -> bool {
        let (first, shape) = (get_tile_block_id().0 * group, const_shape![1, 4096]);
        let (tiles, mut counts) = (lse.partition(shape).with_padding(0.0), constant(0i32, shape));
        for head in first..first + group {
            for tile in 0..num_tiles(&tiles, 1) {
                counts = counts + tiles.load([head, tile]).map(|lse| i32::from(is_large::<E>(lse)));
            }
        }
        tile_to_scalar::<i32, i32>(counts.row_sum().reshape(const_shape![])) != 0
    }

    impl<E: ElementType, M: ElementType> Backward<'_, E, M> {
        /// Computes the gradients of one head of keys and values, and of its `GROUP` heads of queries, tile by tile.
        ///
        /// It trusts neither `out` nor `lse`. A weight is `exp2((score - top) * rate - level)` here, where `top` is the
        /// query's largest score. The weighted mean of the gradients of the weights comes from the products that it is
        /// later subtracted from, so the two cancel exactly where one key has all the weight. `statistics` is a
        /// workspace for each query's top, level and mean.
        pub fn carefully<const B: i32, const D: i32, const DV: i32, const GROUP: i32>(
            &self,
            own: Head,
            statistics: &mut Tensor<f32, { [GROUP, 3, -1] }>,
            mut store_queries: impl FnMut(i32, i32, Tile<E, { [B, D] }>),
            mut store_keys: impl FnMut(i32, Tile<E, { [B, D] }>, Tile<E, { [B, DV] }>),
        ) {
            let Self { scoring, grad, q, k, v } = *self;
            let (band, (sign, rate)) = (scoring.band, sign_and_rate(scoring.remaining_scale()));
            let (shape, column, row) = (const_shape![B, B], const_shape![B, 1], const_shape![1, 1, B]);
            let (head, query_tiles) = (|member| Head(own.0, own.1 * GROUP + member), ceil_div(band.queries, B));
            // Each pass gets its scores from this one place, so that all of them round alike.
            let products = |member, query_tile, key_tile| {
                let (head, tiles, zeros) = (head(member), (query_tile, key_tile), constant(0.0f32, shape));
                let (queries, grads) = (head.rows::<E, B, D>(q, query_tile), head.rows::<E, B, DV>(grad, query_tile));
                let products = mma(queries, own.rows::<E, B, D>(k, key_tile).transpose(), zeros);
                let (scores, slopes) = scoring.scores(products, scoring.mask.map(|mask| mask.bias(head, tiles)));
                let scores = if scoring.adjusts() { scores } else { products * sign };
                let grad_weights = mma(grads, own.rows::<E, B, DV>(v, key_tile).transpose(), zeros);
                (band.hide(tiles, scores, f32::NEG_INFINITY), slopes, grad_weights)
            };
            let weights_and_grad_scores = |member, query_tile, key_tile, statistics: [Tile<f32, { [B, 1] }>; 3]| {
                let [top, level, mean] = statistics.map(|each| each.broadcast(shape));
                let (scores, slopes, grad_weights) = products(member, query_tile, key_tile);
                let weights = exp2((scores - top) * rate - level, ftz::Enabled);
                (weights.cast::<E>(), (weights * (grad_weights - mean) * slopes).cast::<E>())
            };

            for iteration in 0..GROUP * query_tiles {
                let (member, query_tile) = (iteration / query_tiles, iteration % query_tiles);
                let mut top = constant(lowest_score(rate), column);
                let (mut sum, mut weighted_sum) = (constant(0.0f32, column), constant(0.0f32, column));
                for key_tile in band.key_tiles::<B, B>(query_tile) {
                    let (scores, _, grad_weights) = products(member, query_tile, key_tile);
                    let new_top = max_tile(top, scores.row_max());
                    let weights = exp2((scores - new_top.broadcast(shape)) * rate, ftz::Enabled);
                    let shrink = exp2((top - new_top) * rate, ftz::Enabled);
                    sum = sum * shrink + weights.row_sum();
                    weighted_sum = weighted_sum * shrink + (weights * grad_weights).row_sum();
                    top = new_top;
                }
                // The sum is at least 1, unless the query sees no key.
                let sum = max_tile(sum, constant(1.0, column));
                let found = [top, log2(sum), weighted_sum / sum];
                let mut saved = statistics.partition_mut(row);
                [0, 1, 2].map(|index| saved.store(found[index].reshape(row), [member, index as i32, query_tile]));

                let mut accumulator = constant(0.0f32, const_shape![B, D]);
                for key_tile in band.key_tiles::<B, B>(query_tile) {
                    let (_, grad_scores) = weights_and_grad_scores(member, query_tile, key_tile, found);
                    accumulator = mma(grad_scores, own.rows::<E, B, D>(k, key_tile), accumulator);
                }
                store_queries(member, query_tile, (accumulator * scoring.scale).cast());
            }

            for key_tile in 0..ceil_div(band.keys, B) {
                let mut for_keys = constant(0.0f32, const_shape![B, D]);
                let mut for_values = constant(0.0f32, const_shape![B, DV]);
                let tiles = band.query_tiles::<B, B>(key_tile);
                for iteration in tiles.start * GROUP..tiles.end * GROUP {
                    let (member, query_tile) = (iteration % GROUP, iteration / GROUP);
                    // A top and a level of `f32::MAX` leave no weight to a query past the end.
                    let saved = statistics.partition(row).with_padding(f32::MAX);
                    let found = [0, 1, 2].map(|index| saved.load([member, index, query_tile]).reshape(column));
                    let (weights, grad_scores) = weights_and_grad_scores(member, query_tile, key_tile, found);
                    for_values = mma(weights.transpose(), head(member).rows::<E, B, DV>(grad, query_tile), for_values);
                    for_keys = mma(grad_scores.transpose(), head(member).rows::<E, B, D>(q, query_tile), for_keys);
                }
                store_keys(key_tile, (for_keys * scoring.scale).cast(), for_values.cast());
            }
        }

        /// Does that for this block's head of a batch, whose outputs have batch and heads as their first axis.
        pub fn replace<const B: i32, const D: i32, const DV: i32, const GROUP: i32>(
            &self,
            grad_q: &mut Tensor<E, { [GROUP, -1, D] }>,
            grad_k: &mut Tensor<E, { [1, -1, D] }>,
            grad_v: &mut Tensor<E, { [1, -1, DV] }>,
            statistics: &mut Tensor<f32, { [GROUP, 3, -1] }>,
        ) {
            let (shape, of_values) = (const_shape![1, B, D], const_shape![1, B, DV]);
            self.carefully::<B, D, DV, GROUP>(
                Head::of_block(self.k),
                statistics,
                |member, tile, queries| grad_q.partition_mut(shape).store(queries.reshape(shape), [member, tile, 0]),
                |tile, keys, values| {
                    grad_k.partition_mut(shape).store(keys.reshape(shape), [0, tile, 0]);
                    grad_v.partition_mut(of_values).store(values.reshape(of_values), [0, tile, 0]);
                },
            );
        }
    }
}
