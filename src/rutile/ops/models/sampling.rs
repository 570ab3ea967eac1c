//! Kernels that choose a word from each row of logits.

#[cutile::module]
mod sampling {
    use crate::layers::layers::element;
    use crate::rows::rows::exp_fast;
    use cutile::core::*;

    /// Loads a tile of this block's row. A word that does not exist has no chance.
    fn load<E: ElementType, const N: i32>(logits: &Tensor<E, { [-1, -1] }>, step: i32) -> Tile<f32, { [1, N] }> {
        logits.load_tile(const_shape![1, N], [get_tile_block_id().0, step]).cast().padded(f32::NEG_INFINITY)
    }

    fn nan_as_infinity<S: Dims>(x: Tile<f32, S>) -> Tile<f32, S> {
        x.map(|x| if x.is_nan() { f32::INFINITY } else { x })
    }

    fn number<E: ElementType>(tile: Tile<E, { [1, 1] }>) -> E {
        tile_to_scalar(tile.reshape(const_shape![]))
    }

    /// Finds the greatest float that passes a test, which all lesser ones pass too, by bisecting its first `bits` bits.
    fn greatest(bits: i32, passes: impl Fn(f32) -> bool) -> f32 {
        let float = |key: u32| f32::from_bits(if key >> 31 == 1 { key ^ (1 << 31) } else { !key });
        let refine = |key: u32, bit: u32| if passes(float(key | bit)) { key | bit } else { key };
        float((0..bits).map(|place| 1u32 << (31 - place)).fold(0, refine)).max(f32::NEG_INFINITY)
    }

    /// Gives the first word with the greatest logit.
    #[cutile::entry]
    fn likeliest<E: ElementType, const N: i32, const SPLIT: i32>(
        word: &mut Tensor<i32, { [1] }>,
        logits: &Tensor<E, { [-1, -1] }>,
    ) {
        type Best = (Tile<f32, { [1, 1] }>, Tile<i32, { [1, 1] }>);
        let share = ceil_div(ceil_div(logits.shape()[1], N), SPLIT);
        let of_tile = |step| {
            let x = nan_as_infinity(load::<E, N>(logits, step));
            (x.row_max(), x.row_argmax() + step * N)
        };
        let better = |(a, i): Best, (b, j): Best| (max_tile(a, b), select(gt_tile(b, a), j, i));
        let of_part = |part| (part * share + 1..(part + 1) * share).map(of_tile).fold(of_tile(part * share), better);
        word.store(split_reduce(SPLIT, of_part, better).1.reshape(const_shape![1]));
    }

    /// Draws a word. Nothing is sorted: top-k and top-p each come down to the least logit that is kept.
    ///
    /// `BITS` is the number of an `f32`'s bits that tell any two numbers of the type `E` apart.
    #[cutile::entry]
    fn sample<E: ElementType, const N: i32, const BITS: i32>(
        word: &mut Tensor<i32, { [1] }>,
        logits: &Tensor<E, { [-1, -1] }>,
        uniform: &Tensor<f32, { [-1] }>,
        temperature: f32,
        top_k: i32,
        top_p: f32,
    ) {
        let (row, words, shape) = (get_tile_block_id().0, logits.shape()[1], const_shape![1, N]);
        let (steps, zeros) = (ceil_div(words, N), constant(0.0f32, shape));
        let tiles = || (0..steps).map(|step| load::<E, N>(logits, step));
        let tops = tiles().map(nan_as_infinity).fold(constant(f32::NEG_INFINITY, shape), max_tile);
        let top = number(tops.row_max());
        let is_kept = |x, least| ge_tile(x, constant(least, shape));
        let weights = |x, least| select(is_kept(x, least), exp_fast((x - top) * temperature.recip()), zeros);
        let count = |least| number(tiles().fold(zeros, |sum, x| sum + is_kept(x, least).cast()).row_sum());
        let mass = |least| number(tiles().fold(zeros, |sum, x| sum + weights(x, least)).row_sum());

        let mut least = f32::NEG_INFINITY;
        if top_k < words {
            // Each of `tops` stands for up to `steps` words, which settles most tests without a pass over the row.
            least = greatest(BITS, |bound| {
                let (sure, wanted) = (number(is_kept(tops, bound).cast::<f32>().row_sum()), top_k as f32);
                sure >= wanted || (sure * steps as f32 >= wanted && count(bound) >= wanted)
            });
        }
        if top_p < 1.0 {
            let wanted = top_p * mass(least);
            least = least.max(greatest(BITS, |bound| bound <= least || (bound <= top && mass(bound) >= wanted)));
        }

        // The kept words lie end to end, and the last that starts at or before the goal is chosen.
        let draw = element(uniform, row);
        assert!((0.0..=1.0).contains(&draw), "the uniform number of row {row} is {draw}, and not from 0 to 1");
        let (mut goal, mut found) = (draw * mass(least), (-1, 0.0));
        for step in 0..steps {
            let sum = number(weights(load::<E, N>(logits, step), least).row_sum());
            if sum > 0.0 && goal >= 0.0 {
                found = (step, goal);
            }
            goal -= sum;
        }
        let (step, goal) = found;
        assert!(step >= 0, "the greatest logit of row {row} is not finite");
        let own = weights(load::<E, N>(logits, step), least);
        let starts = scan_sum(own, 1, reverse::Forward, 0.0) - own;
        let has_begun = own.zip_map(starts, move |weight, start| weight > 0.0 && start <= goal);
        let last = select(has_begun, iota::<i32, _>(shape), constant(0, shape)).row_max();
        word.store((last + step * N).reshape(const_shape![1]));
    }
}
