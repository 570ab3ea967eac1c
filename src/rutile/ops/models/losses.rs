//! The steps of a linear layer with cross entropy, which works on a few rows of logits at a time.

#[cutile::module]
mod losses {
    use crate::layers::layers::element;
    use crate::rows::rows::{exp_fast, label_of, require_class};
    use cutile::core::*;

    /// Computes the loss of a row. If `wants_grad`, it replaces the logits with their gradient, times the row's `grad`.
    #[cutile::entry]
    fn cross_entropy_in_place<E: ElementType, L: ElementType, const N: i32>(
        logits: &mut Tensor<E, { [1, -1] }>,
        loss: &mut Tensor<f32, { [1] }>,
        labels: &Tensor<L, { [-1] }>,
        grad: Option<&Tensor<f32, { [-1] }>>,
        classes: i32,
        wants_grad: bool,
    ) {
        let (shape, one, steps) = (const_shape![1, N], const_shape![1, 1], ceil_div(classes, N));
        let label = label_of(labels);
        require_class(label.unwrap_or(0), classes);
        let class = label.unwrap_or(0) as i32;
        let chosen = logits.partition(one).load([0, class]).cast::<f32>();
        let (mut top, mut sum) = (constant(f32::MIN, one), constant(0.0f32, one));
        for step in 0..steps {
            let x = logits.partition(shape).load([0, step]).cast::<f32>().padded(f32::NEG_INFINITY);
            let new_top = max_tile(top, x.row_max());
            (top, sum) = (new_top, sum * exp_fast(top - new_top) + exp_fast(x - new_top.broadcast(shape)).row_sum());
        }
        loss.store(if label.is_none() { constant(0.0, one) } else { top - chosen + log(sum) }.reshape(const_shape![1]));
        let grad = grad.map_or(1.0, |grad| element(grad, get_tile_block_id().0));
        // The last tiles are the likeliest to be in the cache still.
        for step in (0..if wants_grad { steps } else { 0 }).rev() {
            let x = logits.partition(shape).load([0, step]).cast::<f32>();
            let is_chosen = eq_tile(iota::<i32, _>(shape), constant(class - step * N, shape));
            let slope = exp_fast(x - top.broadcast(shape)) * (1.0 / sum).broadcast(shape) - is_chosen.cast();
            let slope = if label.is_none() { constant(0.0, shape) } else { slope * grad };
            logits.partition_mut(shape).store(slope.cast(), [0, step]);
        }
    }

    /// Computes `c += a · b`. Each element gets one addition, so the result is the same in every run.
    #[cutile::entry]
    fn add_product<E: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        c: &AtomicTensor<f32, { [-1, -1] }>,
        a: &Tensor<E, { [-1, -1] }>,
        b: &Tensor<E, { [-1, -1] }>,
    ) {
        let (column, row, _) = get_tile_block_id(); // Blocks that run together then share the larger factor.
        let (a, b) = (a.partition(const_shape![BM, BK]), b.partition(const_shape![BK, BN]));
        let mut total = constant(0.0, const_shape![BM, BN]);
        for k in 0..num_tiles(&a, 1) {
            total = mma(a.load([row, k]), b.load([k, column]), total);
        }
        c.add_at(total, [BM * row, BN * column]);
    }

    /// Sums the losses, or averages those that have a label. `share` is the weight that each has in the result.
    #[cutile::entry]
    fn total_loss<L: ElementType>(
        total: &mut Tensor<f32, { [1] }>,
        share: &mut Tensor<f32, { [1] }>,
        losses: &Tensor<f32, { [-1] }>,
        labels: &Tensor<L, { [-1] }>,
        is_mean: bool,
    ) {
        let shape = const_shape![1024];
        let (mut sums, mut counts) = (constant(0.0f32, shape), constant(0.0f32, shape));
        for step in 0..ceil_div(losses.shape()[0], 1024) {
            sums = sums + losses.load_tile(shape, [step]);
            counts = counts + labels.load_tile(shape, [step]).cast().map(|x: f32| f32::from(x >= 0.0)).padded(0.0);
        }
        let count = if is_mean { reduce_sum(counts, 0) } else { constant(1.0, const_shape![1]) };
        total.store(reduce_sum(sums, 0) / count);
        share.store(count.map(|count| count.max(1.0).recip()));
    }

    /// Multiplies a matrix by a number that is on the device, and converts it.
    #[cutile::entry]
    fn scaled<E: ElementType, X: ElementType>(
        out: &mut Tensor<E, { [4, 512] }>,
        x: &Tensor<X, { [-1, -1] }>,
        factor: &Tensor<f32, { [-1] }>,
    ) {
        out.store((x.load_tile_like(out).cast::<f32>() * element(factor, 0)).cast());
    }
}
