//! Attention to a cache of keys and values that is kept in pages, as in vLLM (Kwon and others, 2023).
//!
//! A cache is `[pages, PAGE, heads, size]`. Position `p` of sequence `s` is in the page `page_table[s, p / PAGE]`.

#[cutile::module]
mod paged_attention {
    use crate::flash::*;
    use cutile::core::*;

    fn checked_page(page: i64, pages: i32) -> i32 {
        assert!((0..pages.into()).contains(&page), "`page_table` has the page {page}, but the cache has {pages} pages");
        page as i32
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
        let page_of =
            |positions: Tile<i32, _>| page_table.gather([constant(head.0, positions.shape()), positions / PAGE]);
        let (key_head, shape) = (head.1 / (q.shape()[1] / kv_heads), const_shape![BN]);
        let rows = |tile| {
            let positions = iota::<i32, _>(shape) + tile * BN;
            let rows = (page_of(positions).cast::<i32>() * PAGE + positions % PAGE) * kv_heads + key_head;
            let is_seen = ge_tile(positions, constant(first, shape)) & lt_tile(positions, constant(end, shape));
            select(is_seen, rows, constant(-1, shape))
        };
        let (pages, mut checked) = (k_cache.shape()[0] / (page_size * kv_heads), first / PAGE * PAGE);
        while checked.max(first) < end {
            let positions = min_tile(iota(shape) * PAGE + checked, constant(end - 1, shape));
            page_of(positions).cast::<i64>().map(move |page| checked_page(page, pages));
            checked += BN * PAGE;
        }

        let scoring = Scoring::<bool> { band, scale, cap: CAPPED.then_some(cap), mask: None };
        let keys = |tile| k_cache.gather_rows(rows(tile), const_shape![BN, D], 0);
        let values = |tile| v_cache.gather_rows(rows(tile), const_shape![BN, DV], 0);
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
