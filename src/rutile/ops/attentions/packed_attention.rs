//! Attention within each of several sequences that lie one after another, with no padding between them.
//!
//! Inputs are `[1, heads, tokens, size]`, and outputs `[tokens, heads, size]`. A block works on views that are narrowed
//! to its sequence, so nothing of another sequence can reach it, not even a NaN.
//!
//! The host never learns the lengths. So `plan_packed` lists the tiles of all sequences on the device, by how much work
//! they take, and the other kernels get that list as `sequences`. Their grid is `(heads in a group, entries, groups)`.
//! The heads of a group run together, and there are few enough that their keys stay in the L2 cache. The groups go
//! through the list in alternate directions, so that a persistent block, which takes every n-th place, gets its share.

#[cutile::module]
mod packed_attention {
    use crate::careful::has_large_lse;
    use crate::flash::*;
    use cutile::core::*;

    type Plan = Tensor<i32, { [4, -1] }>;

    /// In the arrays of levels and means, each sequence starts at a multiple of this, which no tile's height exceeds.
    const KEPT_ALIGNMENT: i32 = 128;

    /// Lists `N` tiles of `B` tokens, with the most work first. Each has the four numbers of a `Task`.
    ///
    /// Sequence `s` gets the entries from `starts[s] / B + s` on, which needs no prefix sum, and wastes at most one.
    #[cutile::entry]
    fn plan_packed<L: ElementType, const B: i32, const N: i32>(
        plan: &mut Tensor<i32, { [4, N] }>,
        starts: &Tensor<L, { [-1] }>,
        tokens: i32,
        causal: bool,
    ) {
        let (shape, count) = (const_shape![N], starts.shape()[0] - 1);
        let entries = iota::<i32, _>(shape) + get_tile_block_id().1 * N;
        let read = |sequences| starts.gather([min_tile(sequences, constant(count, shape))]).cast::<i64>();
        read(entries).zip_map(read(entries + 1), |start, end| {
            assert!(start <= end, "`starts` must not decrease, but it goes from {start} to {end}");
            start
        });
        read(constant(0, shape)).zip_map(read(constant(count, shape)), move |first, last| {
            let covers = first == 0 && last == tokens.into();
            assert!(covers, "`starts` must run from 0 to the {tokens} tokens, but it runs from {first} to {last}");
            first
        });

        let start_of = |sequences| read(sequences).cast::<i32>();
        let first_entry = |sequences| start_of(sequences) / B + sequences;
        let mut sequences = constant(0, shape);
        for bit in (0..i32::BITS - count.leading_zeros()).rev() {
            let later = sequences + (1 << bit);
            sequences = select(le_tile(first_entry(later), entries), later, sequences);
        }
        let length_of = |sequences| start_of(sequences + 1) - start_of(sequences);
        let (tiles, counts) = (entries - first_entry(sequences), (length_of(sequences) + (B - 1)) / B);
        let work = select(lt_tile(tiles, counts), if causal { tiles + 1 } else { counts }, constant(0, shape));
        let (keys, sequences) = (work * N + entries % N).sort_with(sequences, 0, direction::Descending);
        let tiles = entries / N * N + keys % N - first_entry(sequences);

        let (row, start) = (const_shape![1, N], start_of(sequences));
        let mut rows = plan.partition_mut(row);
        for (index, numbers) in (0..).zip([start, length_of(sequences), tiles, start / KEPT_ALIGNMENT + sequences]) {
            rows.store(numbers.reshape(row), [index, 0]);
        }
    }

    /// Describes the work of one block.
    #[derive(Clone, Copy)]
    struct Task {
        head: Head,
        start: i32,
        length: i32,
        tile: i32,
        /// Where the sequence starts in the arrays of levels and means.
        kept_at: i32,
    }

    impl Task {
        /// Gives this block's task, unless its entry is a spare one.
        fn of_block<const B: i32>(plan: &Plan, tokens: i32) -> Option<Self> {
            let ((member, step, group), (members, steps, groups)) = (get_tile_block_id(), get_num_tile_blocks());
            let entry = if (groups - group) % 2 == 1 { step } else { steps - 1 - step };
            let number = |row| tile_to_scalar(plan.load_tile(const_shape![1, 1], [row, entry]).reshape(const_shape![]));
            let [start, length, tile, kept]: [i32; 4] = [number(0), number(1), number(2), number(3)];
            let length = length.min(tokens); // If the plan's launch has panicked, the loops must still be short.
            let task =
                Self { head: Head(0, group * members + member), start, length, tile, kept_at: kept * KEPT_ALIGNMENT };
            (tile * B < length).then_some(task)
        }

        fn view<E: ElementType>(self, heads: &Heads<E>) -> Narrowed<'_, Heads<E>> {
            heads.narrow(2, self.start, self.length)
        }

        fn scoring(self, causal: bool, window: i32, scale: f32, cap: Option<f32>) -> Scoring<'static, bool> {
            let band = Band { queries: self.length, keys: self.length, causal, window: Some(window) };
            Scoring { band, scale, cap, mask: None }
        }

        fn store<E: ElementType, const B: i32, const D: i32>(
            self,
            out: &ScatterTensor<E, { [-1, -1, -1] }>,
            rows: Tile<E, { [B, D] }>,
        ) {
            let rows = rows.reshape(const_shape![B, 1, D]);
            out.narrow(0, self.start, self.length).store_at(rows, [self.tile * B, self.head.1, 0]);
        }
    }

    /// `lse` is `[heads, tokens]`. `PLAIN_CAUSAL` says that it is causal and has no window, which makes its mask cheaper.
    #[cutile::entry]
    fn packed_attention<
        E: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const CAPPED: bool,
        const PLAIN_CAUSAL: bool,
    >(
        out: &ScatterTensor<E, { [-1, -1, -1] }>,
        lse: &ScatterTensor<f32, { [-1, -1] }>,
        sequences: &Tensor<i32, { [4, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        let Some(task @ Task { head, tile, .. }) = Task::of_block::<BM>(sequences, q.shape()[2]) else { return };
        let (key_head, mut scoring) = (head.of_keys(q, k), task.scoring(causal, window, scale, CAPPED.then_some(cap)));
        if PLAIN_CAUSAL {
            scoring.band = Band { causal: true, window: None, ..scoring.band };
        }
        let queries = head.rows::<E, BM, D>(&task.view(q), tile);
        let keys = |tile| key_head.rows::<E, BN, D>(&task.view(k), tile);
        let values = |tile| key_head.rows::<E, BN, DV>(&task.view(v), tile);
        let tiles = scoring.band.key_tiles::<BM, BN>(tile);
        let (result, sums) = attend(scoring, (head, tile), queries, keys, values, tiles);
        task.store(out, result.cast());
        lse.narrow(1, task.start, task.length).store_at(sums.reshape(const_shape![1, BM]), [head.1, tile * BM]);
    }

    /// Computes the gradient of a tile of queries, and the levels and the means for `packed_attention_grad_kv`.
    #[cutile::entry]
    fn packed_attention_grad_q<
        E: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const CAPPED: bool,
    >(
        grad_q: &ScatterTensor<E, { [-1, -1, -1] }>,
        levels: &ScatterTensor<f32, { [-1, -1] }>,
        means: &ScatterTensor<f32, { [-1, -1] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        out: &Tensor<E, { [-1, -1, -1, -1] }>,
        lse: &Tensor<f32, { [-1, -1] }>,
        sequences: &Tensor<i32, { [4, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        let Some(task @ Task { head, tile, .. }) = Task::of_block::<BM>(sequences, q.shape()[2]) else { return };
        let scoring = task.scoring(causal, window, scale, CAPPED.then_some(cap));
        let backward =
            Backward { scoring, grad: &task.view(grad), q: &task.view(q), k: &task.view(k), v: &task.view(v) };
        let lse = lse.narrow(1, task.start, task.length).load_tile(const_shape![1, BM], [head.1, tile]);
        let result = backward.of_queries::<BM, BN, D, DV>((head, tile), &task.view(out), lse, |level, mean| {
            levels.store_at(level, [head.1, task.kept_at + tile * BM]);
            means.store_at(mean, [head.1, task.kept_at + tile * BM]);
        });
        task.store(grad_q, result);
    }

    /// Computes the gradients of a tile of keys and of their values. Its `BM` must not exceed that of the queries'.
    #[cutile::entry]
    fn packed_attention_grad_kv<
        E: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const CAPPED: bool,
    >(
        grad_k: &ScatterTensor<E, { [-1, -1, -1] }>,
        grad_v: &ScatterTensor<E, { [-1, -1, -1] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        levels: &Tensor<f32, { [-1, -1] }>,
        means: &Tensor<f32, { [-1, -1] }>,
        sequences: &Tensor<i32, { [4, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        let Some(task) = Task::of_block::<BN>(sequences, q.shape()[2]) else { return };
        // Of a causal sequence's keys, the first take the most work.
        let task = Task { tile: ceil_div(task.length, BN) - 1 - task.tile, ..task };
        let scoring = task.scoring(causal, window, scale, CAPPED.then_some(cap));
        let backward =
            Backward { scoring, grad: &task.view(grad), q: &task.view(q), k: &task.view(k), v: &task.view(v) };
        let kept = |head: Head, tile: i32| {
            let start = [head.1, task.kept_at + tile * BM];
            (levels.load_at(const_shape![1, BM], start), means.load_at(const_shape![1, BM], start))
        };
        let results = backward.of_keys::<BM, BN, D, DV>((task.head, task.tile), false, kept, no_share());
        task.store(grad_k, results.0);
        task.store(grad_v, results.1);
    }

    /// Does the work of `attention_grad_careful`, for each sequence on its own. Its `sequences` are their starts.
    #[cutile::entry]
    fn packed_attention_grad_careful<
        E: ElementType,
        L: ElementType,
        const B: i32,
        const D: i32,
        const DV: i32,
        const GROUP: i32,
        const CAPPED: bool,
    >(
        grad_q: &ScatterTensor<E, { [-1, -1, -1] }>,
        grad_k: &ScatterTensor<E, { [-1, -1, -1] }>,
        grad_v: &ScatterTensor<E, { [-1, -1, -1] }>,
        statistics: &mut Tensor<f32, { [GROUP, 3, -1] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        _out: &Tensor<E, { [-1, -1, -1, -1] }>,
        lse: &Tensor<f32, { [-1, -1] }>,
        sequences: &Tensor<L, { [-1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        if !has_large_lse::<E>(lse, GROUP) {
            return;
        }
        let (head, tokens) = (Head(0, get_tile_block_id().0), q.shape()[2]);
        let start_of = |sequence| {
            let start = sequences.load_tile(const_shape![1], [sequence]).reshape(const_shape![]);
            tile_to_scalar::<L, i32>(start).max(0).min(tokens)
        };
        for sequence in 0..sequences.shape()[0] - 1 {
            let (start, end) = (start_of(sequence), start_of(sequence + 1));
            let task = Task { head, start, length: end - start, tile: 0, kept_at: 0 };
            if has_large_lse::<E>(&lse.narrow(1, start, task.length), GROUP) {
                let scoring = task.scoring(causal, window, scale, CAPPED.then_some(cap));
                let (grad, q, k, v) = (task.view(grad), task.view(q), task.view(k), task.view(v));
                Backward { scoring, grad: &grad, q: &q, k: &k, v: &v }.carefully::<B, D, DV, GROUP>(
                    head,
                    statistics,
                    |member, tile, rows| {
                        Task { head: Head(0, head.1 * GROUP + member), tile, ..task }.store(grad_q, rows)
                    },
                    |tile, keys, values| {
                        Task { tile, ..task }.store(grad_k, keys);
                        Task { tile, ..task }.store(grad_v, values);
                    },
                );
            }
        }
    }
}
