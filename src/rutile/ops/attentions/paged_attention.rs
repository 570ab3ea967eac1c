//! Attention to a cache of keys and values that is kept in pages, as in vLLM (Kwon and others, 2023).
//!
//! A cache is `[pages, PAGE, heads, size]`. Position `p` of sequence `s` is in the page `page_table[s, p / PAGE]`.

#[cutile::module]
mod paged_attention {
    use crate::flash::*;
    use core::f32::consts::LOG2_E;
    use core::ops::Range;
    use cutile::core::*;

    fn checked_page(page: i64, pages: i32) -> i32 {
        assert!((0..pages.into()).contains(&page), "`page_table` has the page {page}, but the cache has {pages} pages");
        page as i32
    }

    /// Checks the pages of some positions of a sequence. Unlike a check of scalars, this holds up no load.
    fn check_pages<I: ElementType, const PAGE: i32>(
        page_table: &Tensor<I, { [-1, -1] }>,
        sequence: i32,
        positions: Range<i32>,
        pages: i32,
    ) {
        let (shape, mut first) = (const_shape![128], positions.start / PAGE);
        while positions.start.max(first * PAGE) < positions.end {
            let entries = min_tile(iota(shape) + first, constant((positions.end - 1) / PAGE, shape));
            page_table.gather([constant(sequence, shape), entries]).cast().map(move |page| checked_page(page, pages));
            first += 128;
        }
    }

    /// Each cache comes as a matrix, with a row for each head of each position. The outputs and `SPREAD` are those
    /// of `masked_attention`.
    #[cutile::entry]
    fn paged_attention<
        E: ElementType,
        O: ElementType,
        I: ElementType,
        L: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const PAGE: i32,
        const CAPPED: bool,
        const SPREAD: bool,
    >(
        out: &mut Tensor<O, { [1, BM, DV] }>,
        lse: &mut Tensor<f32, { [1, BM, 1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k_cache: &Tensor<E, { [-1, -1] }>,
        v_cache: &Tensor<E, { [-1, -1] }>,
        page_table: &Tensor<I, { [-1, -1] }>,
        lengths: &Tensor<L, { [-1] }>,
        page_size: i32,
        kv_heads: i32,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        let (head, (_, query_tile, part)) = (Head::of_block(q), get_tile_block_id());
        let length = length_of(lengths, head.0, page_table.shape()[1].saturating_mul(PAGE));
        let band = Band { queries: q.shape()[2], keys: length, causal, window: Some(window) };
        let tiles = band.key_tiles::<BM, BN>(query_tile);
        let tiles = if SPREAD { part_of(&tiles, part, get_num_tile_blocks().2) } else { tiles };

        // No query sees a position outside these. Its page may belong to another sequence by now, so it is not read.
        let (first, end) = (band.start(0).max(tiles.start * BN), length.min(tiles.end * BN));
        check_pages::<I, PAGE>(page_table, head.0, first..end, k_cache.shape()[0] / (page_size * kv_heads));
        let (key_head, shape) = (head.1 / (q.shape()[1] / kv_heads), const_shape![BN]);
        let rows = |tile| {
            let positions = iota::<i32, _>(shape) + tile * BN;
            let pages = page_table.gather([constant(head.0, shape), positions / PAGE]).cast::<i32>();
            let rows = (pages * PAGE + positions % PAGE) * kv_heads + key_head;
            let is_seen = ge_tile(positions, constant(first, shape)) & lt_tile(positions, constant(end, shape));
            select(is_seen, rows, constant(-1, shape))
        };

        let scoring = Scoring::<bool> { band, scale, cap: CAPPED.then_some(cap), mask: None };
        let keys = |tile| k_cache.gather_rows(rows(tile), const_shape![BN, D], 0);
        let values = |tile| v_cache.gather_rows(rows(tile), const_shape![BN, DV], 0);
        let queries = head.rows::<E, BM, D>(q, query_tile);
        let (result, sums) = attend(scoring, (head, query_tile), queries, keys, values, tiles);
        out.store(result.cast().reshape(const_shape![1, BM, DV]));
        lse.store(sums.reshape(const_shape![1, BM, 1]));
    }

    /// Does the work of `paged_attention` for one position of queries, with no window, where there are so few keys that
    /// only the time from start to end counts. `q` is `[batch, heads, size]`, and a cluster takes one head.
    ///
    /// It has no pipeline to fill, and nothing that it loads waits for the length.
    #[cutile::entry]
    fn short_paged_attention<
        E: ElementType,
        I: ElementType,
        L: ElementType,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const PAGE: i32,
        const CAPPED: bool,
        const CLUSTER: i32,
    >(
        out: &mut Tensor<E, { [1, 1, DV] }>,
        lse: &mut Tensor<f32, { [1, 1, 1] }>,
        q: &Tensor<E, { [-1, -1, -1] }>,
        k_cache: &Tensor<E, { [-1, -1] }>,
        v_cache: &Tensor<E, { [-1, -1] }>,
        page_table: &Tensor<I, { [-1, -1] }>,
        lengths: &Tensor<L, { [-1] }>,
        pages: i32,
        kv_heads: i32,
        scale: f32,
        cap: f32,
    ) {
        let ((sequence, head, _), one, column) = (get_tile_block_id(), const_shape![1, 1], const_shape![BN, 1]);
        let (key_head, most) = (head * kv_heads / q.shape()[1], page_table.shape()[1].saturating_mul(PAGE));
        let length = lengths.load_tile(const_shape![1], [sequence]).cast::<i64>().reshape(one);
        let length = number(length.map(move |length| if length > most.into() { 0 } else { length.max(0) as i32 }));
        let query = q.load_tile(const_shape![1, 1, D], [sequence, head, 0]).reshape(const_shape![1, D]).cast::<f32>();
        let step = |merged: Merged<DV>, start: i32| {
            let (shape, positions) = (const_shape![BN], iota::<i32, _>(const_shape![BN]) + start);
            let own = page_table.gather([constant(sequence, shape), positions / PAGE]).cast::<i64>();
            let rows = own.zip_map(positions, move |page, position: i32| match position < length {
                true => (checked_page(page, pages) * PAGE + position % PAGE) * kv_heads + key_head,
                false => -1,
            });
            let keys = k_cache.gather_rows(rows, const_shape![BN, D], 0).cast::<f32>();
            let values = v_cache.gather_rows(rows, const_shape![BN, DV], 0).cast::<f32>();
            let scores = (keys * query.broadcast(keys.shape())).row_sum() * scale;
            let scores = if CAPPED { tanh(scores / cap) * cap } else { scores };
            let is_seen = lt_tile(iota(column) + start, constant(length, column));
            merged.with(select(is_seen, scores, constant(f32::NEG_INFINITY, column)), values)
        };
        let of_part = |part: i32| {
            let (mut merged, mut start) = (Merged::new(), part * BN);
            loop {
                (merged, start) = (step(merged, start), start + CLUSTER * BN);
                if start >= length {
                    return (merged.top, merged.sum, merged.total);
                }
            }
        };
        let (top, sum, total) = split_reduce(CLUSTER, of_part, |(top_a, sum_a, a), (top_b, sum_b, b)| {
            let top = max_tile(top_a, top_b);
            let (of_a, of_b) = (exp2((top_a - top) * LOG2_E, ftz::Enabled), exp2((top_b - top) * LOG2_E, ftz::Enabled));
            (top, sum_a * of_a + sum_b * of_b, a * of_a.broadcast(a.shape()) + b * of_b.broadcast(b.shape()))
        });
        Merged { top, sum, total }.store(out, lse);
        length_of(lengths, sequence, most); // A bad length has counted as 0.
    }

    /// A mean of rows, each weighted by the exponential of its score, that grows by some rows at a time.
    #[derive(Clone, Copy)]
    struct Merged<const DV: i32> {
        top: Tile<f32, { [1, 1] }>,
        sum: Tile<f32, { [1, 1] }>,
        total: Tile<f32, { [1, DV] }>,
    }

    impl<const DV: i32> Merged<DV> {
        fn new() -> Self {
            let one = const_shape![1, 1];
            Self { top: constant(f32::MIN, one), sum: constant(0.0, one), total: constant(0.0, const_shape![1, DV]) }
        }

        fn with<const N: i32>(self, scores: Tile<f32, { [N, 1] }>, rows: Tile<f32, { [N, DV] }>) -> Self {
            let top = max_tile(self.top, reduce_max(scores, 0));
            let weights = exp2((scores - top.broadcast(scores.shape())) * LOG2_E, ftz::Enabled);
            let shrink = exp2((self.top - top) * LOG2_E, ftz::Enabled);
            let sum: Tile<f32, { [1, 1] }> = reduce_sum(weights, 0);
            let more: Tile<f32, { [1, DV] }> = reduce_sum(rows * weights.broadcast(rows.shape()), 0);
            Self { top, sum: self.sum * shrink + sum, total: self.total * shrink.broadcast(more.shape()) + more }
        }

        fn store<E: ElementType>(self, out: &mut Tensor<E, { [1, 1, DV] }>, lse: &mut Tensor<f32, { [1, 1, 1] }>) {
            let share = self.sum.map(|sum| if sum > 0.0 { sum.recip() } else { 0.0 });
            out.store((self.total * share.broadcast(self.total.shape())).cast().reshape(const_shape![1, 1, DV]));
            lse.store((self.top + log(self.sum)).reshape(const_shape![1, 1, 1]));
        }
    }

    fn number(tile: Tile<i32, { [1, 1] }>) -> i32 {
        tile_to_scalar(tile.reshape(const_shape![]))
    }

    /// Lays the sequences' steps end to end, and divides them equally among the blocks, as Stream-K does (Osama and
    /// others, 2023). Gives a block's share, the sequence in which this block's starts, and the steps before that.
    fn share_out<L: ElementType>(
        lengths: &Tensor<L, { [-1] }>,
        most: i32,
        steps_of: impl Fn(i32) -> i32 + Copy + Sync,
    ) -> (i32, i32, i32) {
        let (shape, batch) = (const_shape![1, 256], lengths.shape()[0]);
        let steps = |chunk: i32| {
            let lengths = lengths.load_tile(const_shape![256], [chunk]).cast::<i64>().reshape(shape);
            lengths.map(move |length| steps_of(length.max(0).min(most.into()) as i32)).padded(0)
        };
        let total: i32 = (0..ceil_div(batch, 256)).map(|chunk| number(steps(chunk).row_sum())).sum();
        let share = ceil_div(total, get_num_tile_blocks().0);
        let (start, mut sequence, mut before) = (get_tile_block_id().0 * share, 0, 0);
        for chunk in 0..ceil_div(batch, 256) {
            let steps = steps(chunk);
            let is_over = le_tile(scan_sum(steps, 1, reverse::Forward, 0), constant(start - before, shape));
            before += number(select(is_over, steps, constant(0, shape)).row_sum());
            sequence += number(is_over.cast::<i32>().row_sum());
            if sequence < (chunk + 1) * 256 {
                break;
            }
        }
        (share, sequence, before)
    }

    /// Does the work of `paged_attention` for one position of queries, with no window. `q` is `[batch, 1, heads, size]`.
    ///
    /// A block takes all the heads, so a tile of keys is `BN` consecutive rows of one page, and needs no gather. Most of
    /// its products are with the wrong head, and are masked, but the tensor cores have time to spare.
    ///
    /// Each block takes as many tiles, whatever the lengths. What it has of a sequence is the part numbered
    /// `block + sequence`, and `merge_spans` combines those.
    #[cutile::entry]
    fn whole_page_attention<
        E: ElementType,
        I: ElementType,
        L: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const PAGE: i32,
        const KV_HEADS: i32,
        const CAPPED: bool,
    >(
        part_outs: &ScatterTensor<f32, { [-1, -1, -1] }>,
        part_lses: &ScatterTensor<f32, { [-1, -1, -1] }>,
        spans: &ScatterTensor<i32, { [-1, 2] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k_cache: &Tensor<E, { [-1, -1] }>,
        v_cache: &Tensor<E, { [-1, -1] }>,
        page_table: &Tensor<I, { [-1, -1] }>,
        lengths: &Tensor<L, { [-1] }>,
        scale: f32,
        cap: f32,
    ) {
        let (block, page_rows, most) =
            (get_tile_block_id().0, PAGE * KV_HEADS, page_table.shape()[1].saturating_mul(PAGE));
        let tiles_of = |length: i32| (length * KV_HEADS + BN - 1) / BN;
        // The start and the end of a sequence take about as long as one more tile.
        let (share, mut sequence, mut before) = share_out(lengths, most, move |length| tiles_of(length) + 1);
        while sequence < q.shape()[0] && before < (block + 1) * share {
            let length = length_of(lengths, sequence, most);
            let band = Band { queries: q.shape()[2], keys: length * KV_HEADS, causal: false, window: None };
            let tiles = (block * share - before).max(0)..tiles_of(length).min((block + 1) * share - before);
            let positions = tiles.start * BN / KV_HEADS..length.min(ceil_div(tiles.end * BN, KV_HEADS));
            check_pages::<I, PAGE>(page_table, sequence, positions, k_cache.shape()[0] / page_rows);

            let rows_of = |tile: i32| {
                let page = page_table.load_tile(const_shape![1, 1], [sequence, tile * BN / page_rows]).cast::<i32>();
                (number(page).wrapping_mul(page_rows) + tile * BN % page_rows, band.keys - tile * BN)
            };
            // The band hides any keys past the end.
            let keys = |tile| k_cache.load_at(const_shape![BN, D], [rows_of(tile).0, 0]);
            let values =
                |tile| v_cache.narrow(0, rows_of(tile).0, rows_of(tile).1).load_at(const_shape![BN, DV], [0, 0]);
            let mask = Mask::Interleaved { heads: KV_HEADS, group: band.queries / KV_HEADS };
            let scoring = Scoring::<bool> { band, scale, cap: CAPPED.then_some(cap), mask: Some(mask) };
            let queries = Head(sequence, 0).rows::<E, BM, D>(q, 0);
            let (result, sums) = attend(scoring, (Head(sequence, 0), 0), queries, keys, values, tiles);
            part_outs.store_at(result.reshape(const_shape![1, BM, DV]), [block + sequence, 0, 0]);
            part_lses.store_at(sums.reshape(const_shape![1, BM, 1]), [block + sequence, 0, 0]);

            let ends = iota::<i32, _>(const_shape![1, 2]) * tiles_of(length) + before;
            spans.store_at(ends / share + sequence, [sequence, 0]);
            (sequence, before) = (sequence + 1, before + tiles_of(length) + 1);
        }
    }

    /// Combines the parts of one head's attention, `P` at a time. A sequence's span has its first part and its last.
    #[cutile::entry]
    fn merge_spans<E: ElementType, const P: i32, const DV: i32>(
        out: &mut Tensor<E, { [1, 1, DV] }>,
        lse: &mut Tensor<f32, { [1, 1, 1] }>,
        part_outs: &Tensor<f32, { [-1, -1, -1] }>,
        part_lses: &Tensor<f32, { [-1, -1, -1] }>,
        spans: &Tensor<i32, { [-1, 2] }>,
    ) {
        let ((sequence, head, _), one, shape) = (get_tile_block_id(), const_shape![1, 1], const_shape![P, DV]);
        // After a panic, a span may hold anything.
        let end = |end| number(spans.load_tile(one, [sequence, end])).max(0).min(part_outs.shape()[0] - 1);
        let (first, last) = (end(0), end(1));
        let mut merged = Merged::<DV>::new();
        for start in (first..last + 1).step_by(P as usize) {
            let (outs, lses) =
                (part_outs.narrow(0, start, last + 1 - start), part_lses.narrow(0, start, last + 1 - start));
            let outs = outs.load_tile(const_shape![P, 1, DV], [0, head, 0]).reshape(shape);
            let lses = lses.load_tile(const_shape![P, 1, 1], [0, head, 0]).padded(f32::NEG_INFINITY);
            merged = merged.with(lses.reshape(const_shape![P, 1]), outs);
        }
        merged.store(out, lse);
    }

    /// Copies the last positions of each sequence into the caches. A block takes `H` heads of one position.
    #[cutile::entry]
    fn append_to_cache<E: ElementType, I: ElementType, L: ElementType, const H: i32, const D: i32>(
        k_cache: &ScatterTensor<E, { [-1, -1, -1, -1] }>,
        v_cache: &ScatterTensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        page_table: &Tensor<I, { [-1, -1] }>,
        lengths: &Tensor<L, { [-1] }>,
    ) {
        let ((heads, token, sequence), page_size) = (get_tile_block_id(), k_cache.shape()[1]);
        let rows = |of: &Heads<E>| of.load_tile(const_shape![1, H, 1, D], [sequence, heads, token, 0]);
        let (keys, values) = (rows(k).reshape(const_shape![1, 1, H, D]), rows(v).reshape(const_shape![1, 1, H, D]));
        let length = length_of(lengths, sequence, page_table.shape()[1].saturating_mul(page_size));
        let position = length - k.shape()[2] + token;
        if position >= 0 {
            let page = page_table.load_tile(const_shape![1, 1], [sequence, position / page_size]).cast::<i64>();
            let page = checked_page(tile_to_scalar(page.reshape(const_shape![])), k_cache.shape()[0]);
            k_cache.store_at(keys, [page, position % page_size, heads * H, 0]);
            v_cache.store_at(values, [page, position % page_size, heads * H, 0]);
        }
    }
}
