//! Attention to a cache of keys and values that is kept in pages, as in vLLM (Kwon and others, 2023).
//!
//! A cache is `[pages, PAGE, heads, size]`. Position `p` of sequence `s` is in the page `page_table[s, p / PAGE]`.

#[cutile::module]
mod paged_attention {
    use crate::flash::*;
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

    /// Each cache comes as a matrix, with a row for each head of each position. The outputs, `SPREAD` and `CLUSTER` are
    /// those of `masked_attention`.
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
        const CLUSTER: i32,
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
        let (result, sums) = attend(scoring, (head, query_tile), queries, keys, values, (tiles, CLUSTER));
        out.store(result.cast().reshape(const_shape![1, BM, DV]));
        lse.store(sums.reshape(const_shape![1, BM, 1]));
    }

    /// Does the same for one position of queries, with no window. `q` is `[batch, 1, heads, size]`.
    ///
    /// A block takes all the heads, so a tile of keys is `BN` consecutive rows of one page, and needs no gather. Most of
    /// its products are with the wrong head, and are masked, but the tensor cores have time to spare.
    #[cutile::entry]
    fn whole_page_attention<
        E: ElementType,
        O: ElementType,
        I: ElementType,
        L: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const PAGE: i32,
        const KV_HEADS: i32,
        const CAPPED: bool,
        const SPREAD: bool,
        const CLUSTER: i32,
    >(
        out: &mut Tensor<O, { [1, BM, DV] }>,
        lse: &mut Tensor<f32, { [1, BM, 1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k_cache: &Tensor<E, { [-1, -1] }>,
        v_cache: &Tensor<E, { [-1, -1] }>,
        page_table: &Tensor<I, { [-1, -1] }>,
        lengths: &Tensor<L, { [-1] }>,
        scale: f32,
        cap: f32,
    ) {
        let ((sequence, query_tile, part), page_rows) = (get_tile_block_id(), PAGE * KV_HEADS);
        let length = length_of(lengths, sequence, page_table.shape()[1].saturating_mul(PAGE));
        let band = Band { queries: q.shape()[2], keys: length * KV_HEADS, causal: false, window: None };
        let tiles = band.key_tiles::<BM, BN>(query_tile);
        let tiles = if SPREAD { part_of(&tiles, part, get_num_tile_blocks().2) } else { tiles };
        let positions = tiles.start * BN / KV_HEADS..ceil_div(tiles.end * BN, KV_HEADS);
        check_pages::<I, PAGE>(page_table, sequence, positions, k_cache.shape()[0] / page_rows);

        let rows_of = |tile: i32| {
            let page = page_table.load_tile(const_shape![1, 1], [sequence, tile * BN / page_rows]).cast::<i32>();
            let page: i32 = tile_to_scalar(page.reshape(const_shape![]));
            (page.wrapping_mul(page_rows) + tile * BN % page_rows, band.keys - tile * BN)
        };
        let keys = |tile| k_cache.load_at(const_shape![BN, D], [rows_of(tile).0, 0]); // The band hides any past the end.
        let values = |tile| v_cache.narrow(0, rows_of(tile).0, rows_of(tile).1).load_at(const_shape![BN, DV], [0, 0]);
        let mask = Mask::Interleaved { heads: KV_HEADS, group: band.queries / KV_HEADS };
        let (head, scoring) =
            (Head(sequence, 0), Scoring::<bool> { band, scale, cap: CAPPED.then_some(cap), mask: Some(mask) });
        let queries = head.rows::<E, BM, D>(q, query_tile);
        let (result, sums) = attend(scoring, (head, query_tile), queries, keys, values, (tiles, CLUSTER));
        out.store(result.cast().reshape(const_shape![1, BM, DV]));
        lse.store(sums.reshape(const_shape![1, BM, 1]));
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
