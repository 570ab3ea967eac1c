//! The parts of a transformer's layer between its products: the rotary embedding, SwiGLU, and the table of embeddings.

#[cutile::module]
pub mod layers {
    use crate::rows::rows::exp_fast;
    use cutile::core::*;

    /// Reads one element of a vector.
    pub fn element<E: ElementType>(vector: &Tensor<E, { [-1] }>, at: i32) -> E {
        tile_to_scalar(vector.load_tile(const_shape![1], [at]).reshape(const_shape![]))
    }

    /// Passes on indices into a table of `rows` rows, and panics at one that is outside it.
    fn checked<I: ElementType, const R: i32>(indices: Tile<I, { [R] }>, rows: i32) -> Tile<i32, { [R] }> {
        indices.cast::<i64>().map(move |index| {
            assert!((0..i64::from(rows)).contains(&index), "the index {index} is outside a table of {rows} rows");
            index as i32
        })
    }

    /// Turns each pair `(x[d], x[d + half])` by the angle of its position. The halves are the axis of length 2.
    ///
    /// Row `[a, b, c]` of `x` has the position number `a * step_a + b * step_b + c * step_c`, which is looked up in
    /// `positions` if there are any. A `direction` of -1 turns backwards.
    #[cutile::entry]
    fn rotary<E: ElementType, T: ElementType, I: ElementType, const R: i32, const HALF: i32>(
        out: &mut Tensor<E, { [1, 1, R, 2, HALF] }>,
        x: &Tensor<E, { [-1, -1, -1, 2, -1] }>,
        cos: &Tensor<T, { [-1, -1] }>,
        sin: &Tensor<T, { [-1, -1] }>,
        positions: Option<&Tensor<I, { [-1] }>>,
        step_a: i32,
        step_b: i32,
        step_c: i32,
        direction: f32,
    ) {
        let ([a, b, c, _, _], half) = (out.slab_index(), const_shape![1, 1, R, 1, HALF]);
        let [first, second] = [0, 1].map(|side| x.load_tile(half, [a, b, c, side, 0]).cast::<f32>());
        let numbers = (iota::<i32, _>(const_shape![R]) + c * R) * step_c + (a * step_a + b * step_b);
        let rows = positions.map_or(numbers, |positions| checked(positions.gather([numbers]), cos.shape()[0]));
        let look_up = |table: &Tensor<T, { [-1, -1] }>| table.gather_rows(rows, const_shape![R, HALF], 0).reshape(half);
        let (cos, sin) = (look_up(cos).cast::<f32>(), look_up(sin).cast::<f32>() * direction);
        let mut halves = out.partition_mut(half);
        halves.store((first * cos - second * sin).cast(), [0, 0, 0, 0, 0]);
        halves.store((second * cos + first * sin).cast(), [0, 0, 0, 1, 0]);
    }

    fn sigmoid<S: Dims>(x: Tile<f32, S>) -> Tile<f32, S> {
        1.0 / (1.0 + exp_fast(-x))
    }

    #[cutile::entry]
    fn swiglu<E: ElementType, const S: [i32; 2]>(
        out: &mut Tensor<E, S>,
        gate: &Tensor<E, { [-1, -1] }>,
        up: &Tensor<E, { [-1, -1] }>,
    ) {
        let (gate, up) = (gate.load_tile_like(out).cast::<f32>(), up.load_tile_like(out).cast::<f32>());
        out.store((gate * sigmoid(gate) * up).cast());
    }

    /// Stores the gradients of SwiGLU's inputs, and gives its result.
    fn write_swiglu_grad<E: ElementType, const S: [i32; 2]>(
        (grad_gate, grad_up): (&mut Tensor<E, S>, &mut Tensor<E, S>),
        (grad, gate, up): (&Tensor<E, { [-1, -1] }>, &Tensor<E, { [-1, -1] }>, &Tensor<E, { [-1, -1] }>),
    ) -> Tile<f32, S> {
        let load = |of: &Tensor<E, { [-1, -1] }>| of.load_tile_like(grad_up).cast::<f32>();
        let (grad, gate, up) = (load(grad), load(gate), load(up));
        let share = sigmoid(gate);
        grad_gate.store((grad * up * share * (1.0 + gate * (1.0 - share))).cast());
        grad_up.store((grad * gate * share).cast());
        gate * share * up
    }

    #[cutile::entry]
    fn swiglu_grad<E: ElementType, const S: [i32; 2]>(
        grad_gate: &mut Tensor<E, S>,
        grad_up: &mut Tensor<E, S>,
        grad: &Tensor<E, { [-1, -1] }>,
        gate: &Tensor<E, { [-1, -1] }>,
        up: &Tensor<E, { [-1, -1] }>,
    ) {
        write_swiglu_grad((grad_gate, grad_up), (grad, gate, up));
    }

    #[cutile::entry]
    fn swiglu_and_grad<E: ElementType, const S: [i32; 2]>(
        out: &mut Tensor<E, S>,
        grad_gate: &mut Tensor<E, S>,
        grad_up: &mut Tensor<E, S>,
        grad: &Tensor<E, { [-1, -1] }>,
        gate: &Tensor<E, { [-1, -1] }>,
        up: &Tensor<E, { [-1, -1] }>,
    ) {
        out.store(write_swiglu_grad((grad_gate, grad_up), (grad, gate, up)).cast());
    }

    #[cutile::entry]
    fn embedding<E: ElementType, I: ElementType, const R: i32, const N: i32>(
        out: &mut Tensor<E, { [R, N] }>,
        table: &Tensor<E, { [-1, -1] }>,
        ids: &Tensor<I, { [-1] }>,
    ) {
        let (block, part, _) = get_tile_block_id();
        let rows = checked(ids.load_tile(const_shape![R], [block]), table.shape()[0]);
        out.store(table.gather_rows(rows, const_shape![R, N], N * part));
    }

    /// Sums the gradients of each word in a fixed order. `ids` is sorted, and `order` has the row of `grad` for each.
    ///
    /// There is a block for each id, and the first of each run of equal ids does the work.
    #[cutile::entry]
    fn embedding_grad<E: ElementType, const R: i32, const N: i32>(
        grad_table: &ScatterTensor<E, { [-1, -1] }>,
        grad: &Tensor<E, { [-1, -1] }>,
        ids: &Tensor<i64, { [-1] }>,
        order: &Tensor<i64, { [-1] }>,
        _words: i32,
    ) {
        let ((first, part, _), line) = (get_tile_block_id(), const_shape![R]);
        let id = element(ids, first);
        if first > 0 && element(ids, first - 1) == id {
            return;
        }
        let (mut total, mut next) = (constant(0.0f32, const_shape![R, N]), first);
        while next < ids.shape()[0] && element(ids, next) == id {
            let is_own = eq_tile(ids.load_at(line, [next]).padded(-1), constant(id, line));
            let rows = select(is_own, order.load_at(line, [next]), constant(-1, line));
            total = total + grad.gather_rows(rows, const_shape![R, N], N * part).cast();
            next += R;
        }
        let sum: Tile<f32, { [1, N] }> = reduce_sum(total, 0);
        grad_table.store_at(sum.cast(), [id as i32, N * part]);
    }
}
