"""The gradients of the operations of language models, against PyTorch's autograd in double precision."""

import pytest

from rutile import ops
from tests.ops.test_autograd import check, layers, leaves
from tests.support import heavy, on_gpu

torch = pytest.importorskip("torch", reason="PyTorch is optional, and is not installed")
pytestmark = pytest.mark.slow


def integers(high, shape, like, low=0):
    return torch.randint(low, high, shape, device=like.device)


@pytest.mark.parametrize("tokens", [37, 0])
def test_rotary(tokens):
    x, cos, sin = leaves(torch.bfloat16, (2, tokens, 3, 40), (50, 20), (50, 20))
    cos, sin, positions = cos.detach(), sin.detach(), integers(50, (2, 1, tokens), x)

    def theirs(x):
        first, second = x.transpose(1, 2).chunk(2, -1)
        c, s = cos[positions], sin[positions]
        return torch.cat([first * c - second * s, second * c + first * s], -1)

    check(lambda x: ops.rotary(x.transpose(1, 2), cos, sin, positions), theirs, [x])


@pytest.mark.parametrize("rows", [21, 0])
def test_add_rms_norm_and_swiglu(rows):
    x, residual, weight = inputs = leaves(torch.bfloat16, (rows, 100), (rows, 100), (100,))
    check(
        lambda *arrays: torch.stack(ops.add_rms_norm(*arrays)),
        lambda x, residual, weight: torch.stack([layers.rms_norm(x + residual, (100,), weight, 1e-6), x + residual]),
        inputs,
    )
    check(lambda x: ops.add_rms_norm(x, residual, weight)[1], lambda x: x + residual, [x])
    check(lambda x: ops.swiglu(*x.chunk(2, 1)), lambda x: layers.silu(x[:, :50]) * x[:, 50:], [x])


def test_the_norm_of_many_rows_takes_one_pass():
    x, residual, weight = leaves(torch.bfloat16, (4301, 520), (4301, 520), (520,))
    with torch.no_grad():
        x[7] *= 1e30
    check(
        lambda x, weight: ops.rms_norm(x, weight),
        lambda x, weight: layers.rms_norm(x, (520,), weight, 1e-6),
        [x, weight],
    )
    check(
        lambda x, weight: sum(ops.add_rms_norm(x, x, weight)),
        lambda x, weight: layers.rms_norm(x + x, (520,), weight, 1e-6) + x + x,
        [residual, weight],
    )


@pytest.mark.parametrize("shape", [(3, 70), (0,)])
def test_embedding(shape):
    (table,) = leaves(torch.bfloat16, (90, 300))
    ids = integers(70, shape, table, low=-30).clamp(min=0)
    check(lambda table: ops.embedding(table, ids), lambda table: table[ids], [table])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [300, 0])
def test_linear_cross_entropy(rows, reduction):
    x, weight = leaves(torch.bfloat16, (rows, 24), (2101, 24))
    labels = integers(2101, (rows,), x, low=-500).clamp(min=-1)
    if rows or reduction != "mean":
        check(
            lambda x, weight: ops.linear_cross_entropy(x / 4, weight, labels, reduction),
            lambda x, weight: layers.cross_entropy(x / 4 @ weight.T, labels, ignore_index=-1, reduction=reduction),
            [x, weight],
        )
    ignored = ops.linear_cross_entropy(x, weight.detach(), labels.clamp(max=-1), reduction)
    assert not torch.autograd.grad(ignored.sum(), x)[0].any()


def test_linear_cross_entropy_says_that_it_has_no_second_gradient():
    x, weight = leaves(torch.bfloat16, (5, 24), (2101, 24))
    loss = ops.linear_cross_entropy(x, weight, integers(9, (5,), x))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("normalize", [True, False])
def test_route(normalize):
    def theirs(logits):
        weights = logits.softmax(-1).sort(descending=True, stable=True).values[..., :3]
        return weights / weights.sum(-1, keepdim=True) if normalize else weights

    check(lambda logits: ops.route(logits, 3, normalize)[0], theirs, leaves(torch.bfloat16, (2, 21, 20)))


@pytest.mark.parametrize("tokens", [700, 0])
def test_expert_matmul(tokens):
    inputs = leaves(torch.bfloat16, (tokens, 72), (6, 40, 72), (6, 40, 72))
    experts = integers(5, (tokens, 3), inputs[0], low=-2).clamp(min=0)
    check(
        lambda x, first, second: ops.expert_matmul(ops.expert_matmul(x, first.mT, experts), second, experts),
        lambda x, first, second: (x[:, None, None] @ first.mT[experts] @ second[experts]).squeeze(2),
        inputs,
    )


@heavy
def test_a_model_with_experts_compiles_into_one_graph():
    table, cos, weight, router, matrices = inputs = leaves(
        torch.bfloat16, (2101, 40), (50, 20), (40,), (40, 20), (20, 40, 80)
    )

    def model(ids):
        x = ops.embedding(table, ids)
        x, residual = ops.add_rms_norm(ops.rotary(x, cos.detach(), cos.detach(), ids), x, weight)
        shares, experts = ops.route(x @ router, 3)
        x = (ops.swiglu(*ops.expert_matmul(x, matrices, experts).chunk(2, -1)) * shares[..., None].bfloat16()).sum(-2)
        return ops.linear_cross_entropy(x + residual, table, ids), ops.sample(x.detach(), shares[..., 0].detach())

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (20, 28):
        ids = integers(50, (2, length), table)
        ours, theirs = compiled(ids), model(ids)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, inputs, allow_unused=True) for loss, _ in (ours, theirs))
        )


@heavy
def test_repeated_calls_are_replayed_with_their_own_data():
    def calls(seed):
        torch.manual_seed(seed)
        x, weight, row = (
            torch.randn(shape).to("cuda" if on_gpu() else "cpu", torch.bfloat16)
            for shape in ((300, 64), (90, 64), (2, 33000))
        )
        ids, (packed, scales) = integers(6, (300,), x), ops.quantize_int4(weight, 64)
        yield ops.quantize_int4, weight, 64
        yield ops.int4_matmul, x[:3], packed, scales
        yield ops.linear_cross_entropy, x, weight, ids
        yield ops.linear_cross_entropy, x.clone().requires_grad_(), weight, ids
        yield ops.expert_matmul, x, weight[:48].view(6, 8, 64).mT, ids[:, None]
        yield ops.rotary, x, weight[:, :32], weight[:, 32:], ids
        yield ops.softmax, row

    for seed in range(12):
        for function, *arguments in calls(seed):
            torch.testing.assert_close(function(*arguments), function.__wrapped__(*arguments), rtol=0, atol=0)


def test_adamw_inside_a_compiled_function():
    """Its launch on lists breaks the graph. The second step repeats the first one's launch."""
    ours, theirs = (torch.linspace(-1, 1, 7, device="cuda" if on_gpu() else "cpu") for _ in range(2))
    theirs.grad, means, variances = torch.cos(5 * ours), [torch.zeros_like(ours)], [torch.zeros_like(ours)]
    optimizer = torch.optim.AdamW([theirs], lr=0.1)
    step = torch.compile(lambda n: ops.adamw([ours], [theirs.grad], means, variances, n, lr=0.1), backend="eager")
    for n in (1, 2, 3):
        step(n)
        optimizer.step()
    torch.testing.assert_close(ours, theirs)
