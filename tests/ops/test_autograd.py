"""`rutile.ops` on PyTorch tensors, against PyTorch's own operations and autograd in double precision."""

import functools

import pytest

import rutile
from rutile import ops
from tests.support import on_gpu, on_vulkan, python

torch = pytest.importorskip("torch", reason="PyTorch is optional, and is not installed")
layers = torch.nn.functional
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def leaves(dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).to("cuda" if on_gpu() else "cpu", dtype).requires_grad_() for shape in shapes]


def check(ours, theirs, inputs):
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    out, expected = ours(*inputs), theirs(*doubles)
    grad = torch.randn_like(out)
    results = [out, *torch.autograd.grad(out, inputs, grad)]
    for result, wanted in zip(results, [expected, *torch.autograd.grad(expected, doubles, grad.double())], strict=True):
        assert result.shape == wanted.shape
        assert (result - wanted).norm() <= TOLERANCES[inputs[0].dtype] * wanted.norm()


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float32, (2, 5, 100)), (torch.bfloat16, (700, 4096)), (torch.bfloat16, (3, 40001))]
)
def test_rows(dtype, shape):
    x, weight, bias = leaves(dtype, shape, shape[-1:], shape[-1:])
    check(ops.softmax, lambda x: x.softmax(-1), [x])
    check(ops.rms_norm, lambda x, weight: layers.rms_norm(x, shape[-1:], weight, 1e-6), [x, weight])
    check(ops.layer_norm, lambda x, *rest: layers.layer_norm(x, shape[-1:], *rest), [x, weight, bias])
    labels = torch.randint(-1, shape[-1], shape[:-1], device=x.device)
    check(
        lambda x: ops.cross_entropy(x, labels),
        lambda x: layers.cross_entropy(x.movedim(-1, 1), labels, ignore_index=-1, reduction="none"),
        [x],
    )


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        (torch.bfloat16, (2, 264, 520), (520, 776)),
        (torch.float16, (2, 72, 40), (2, 40, 136)),
        (torch.float16, (40, 4200), (4200, 24)),
        (torch.float32, (33, 52), (52, 7)),
    ],
)
def test_matmul(dtype, a, b):
    check(ops.matmul, torch.matmul, leaves(dtype, a, b))


def attention(q, k, v, causal=False, scale=None):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
    return layers.scaled_dot_product_attention(q, k, v, seen if causal else None, scale=scale, enable_gqa=True)


@pytest.mark.parametrize(
    ("dtype", "q", "kv", "options"),
    [
        (torch.bfloat16, (2, 4, 333, 128), (2, 2, 520, 128), {"causal": True}),
        (torch.bfloat16, (2, 2, 512, 128), (2, 2, 500, 128), {"scale": -0.1}),
        (torch.bfloat16, (1, 4, 520, 64), (1, 4, 520, 64), {"causal": True}),
        (torch.bfloat16, (1, 4, 260, 40), (1, 1, 512, 40), {}),
        (torch.float16, (1, 2, 130, 256), (1, 1, 130, 256), {"causal": True}),
        (torch.float16, (1, 2, 70, 20), (1, 2, 90, 20), {}),
        (torch.float16, (2, 6, 1, 20), (2, 2, 4100, 20), {"causal": True}),
        (torch.float32, (1, 2, 50, 128), (1, 1, 77, 128), {"causal": True}),
    ],
)
def test_attention(dtype, q, kv, options):
    check(*(functools.partial(f, **options) for f in (ops.attention, attention)), leaves(dtype, q, kv, kv))


def test_add_transpose_and_rotary():
    x, y, cos, sin = leaves(torch.float32, (6, 20), (20, 6), (6, 10), (6, 10))
    check(lambda x, y: ops.add(x, ops.transpose(y)), lambda x, y: x + y.T, [x, y])
    with pytest.raises(rutile.LaunchError, match="gradient of `cos` is needed"):
        ops.rotary(x, cos, sin).sum().backward()
    cos, sin = cos.detach(), sin.detach()
    check(
        lambda x: ops.rotary(x, cos, sin),
        lambda x: torch.cat([x[:, :10] * cos - x[:, 10:] * sin, x[:, 10:] * cos + x[:, :10] * sin], 1),
        [x],
    )


def test_a_product_has_second_gradients_and_a_softmax_says_that_it_has_none():
    def slope(multiply):
        return lambda a, b: torch.autograd.grad(multiply(a, b).square().sum(), a, create_graph=True)[0]

    a, b = leaves(torch.float32, (33, 52), (52, 7))
    check(slope(ops.matmul), slope(torch.matmul), [a, b])
    with pytest.raises(RuntimeError, match="no autograd formula"):
        slope(lambda a, _: ops.softmax(a))(*leaves(torch.float32, (10, 100), ())).sum().backward()


def test_parameters_need_no_operator_without_gradients():
    x, weight = (torch.nn.Parameter(x) for x in leaves(torch.float32, (10, 100), (100,)))
    assert ops.rms_norm(x, weight).requires_grad
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(ops.rms_norm(x, weight), layers.rms_norm(x, (100,), weight, 1e-6))


@pytest.mark.skipif(on_vulkan(), reason="PyTorch's tensors cannot be on a Vulkan device")
def test_a_layer_compiles_into_one_graph_in_a_new_process():
    """The operators are then registered while it is being traced."""
    done = python(f"""
        import torch
        from rutile import ops

        def layer(x, weight, matrix):
            qkv = ops.matmul(ops.layer_norm(x, weight, weight), matrix).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            return ops.softmax(ops.add(x, ops.attention(*qkv, causal=True).transpose(1, 2).flatten(2))).square().sum()

        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        for length in (20, 28):
            shapes = (2, length, 32), (32,), (32, 96)
            inputs = [torch.randn(s, device="{"cuda" if on_gpu() else "cpu"}", requires_grad=True) for s in shapes]
            torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, layer)))
    """)
    assert done.returncode == 0, done.stderr
