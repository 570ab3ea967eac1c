"""Calls that are replayed, because they have come before with the same layouts. They must be like any other."""

import pickle
import threading
import weakref

import pytest

import rutile
from rutile import ops
from rutile.ops import replays
from rutile.runtime.launch.launcher import Launchable
from tests.support import on_gpu

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.slow
DEVICE = "cuda" if on_gpu() else "cpu"


def tensor(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def warm(call):
    for _ in range(replays.CALLS_BEFORE_A_TRACE + 1):
        call()


@pytest.fixture
def launches(monkeypatch):
    """Lists the launches that go through a kernel's own checks, as those of a replay do not."""
    seen, call = [], Launchable.__call__
    monkeypatch.setattr(Launchable, "__call__", lambda self, *values: seen.append(self.name) or call(self, *values))
    return seen


CASES = {
    "softmax": (lambda x: ops.softmax(x), lambda x: x.softmax(-1), [(2, 3, 40)]),
    "a slice": (lambda x: ops.softmax(x[:, 8:24]), lambda x: x[:, 8:24].softmax(-1), [(5, 40)]),
    "twice one tensor": (lambda x: ops.add(x, x), lambda x: x + x, [(4, 8)]),
    "a keyword": (
        lambda x, w: ops.rms_norm(x, w, eps=0.5),
        lambda x, w: torch.rms_norm(x, (40,), w, 0.5),
        [(2, 3, 40), (40,)],
    ),
    "matmul": (lambda a, b: ops.matmul(a, b), torch.matmul, [(2, 8, 16), (16, 24)]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_replay_gives_the_values_and_the_gradients_of_new_tensors(launches, name):
    ours, theirs, shapes = CASES[name]
    for needs_gradient in (False, True):
        warm(lambda needed=needs_gradient: ours(*(tensor(*shape, requires_grad=needed) for shape in shapes)))
    inputs = [tensor(*shape, requires_grad=True) for shape in shapes]
    launches.clear()
    plain, result = ours(*(each.detach() for each in inputs)), ours(*inputs)
    assert not launches and not plain.requires_grad and torch.equal(plain, result)
    expected, weights = theirs(*(each.double() for each in inputs)).float(), tensor(*result.shape)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each, inputs, weights) for each in (result, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_whatever_a_replay_did_not_see_takes_the_usual_way(launches):
    x, weight = tensor(7, 40), tensor(40)
    warm(lambda: ops.rms_norm(x, weight, 0.0))
    shifted = tensor(7 * 40 + 1)[1:].view(7, 40)
    for given, eps in [(shifted, 0.0), (x, 0.5), (x, 0), (x, -0.0), (tensor(7, 48)[:, :40], 0.0)]:
        launches.clear()
        torch.testing.assert_close(ops.rms_norm(given, weight, eps), torch.rms_norm(given, (40,), weight, eps))
        assert launches or type(eps) is int  # That one is converted, and then replayed.
    assert ops.rms_norm(x, weight.clone().requires_grad_(), 0.0).requires_grad
    with pytest.raises(rutile.LaunchError, match="takes a number"):
        ops.rms_norm(x, weight, False)
    with pytest.raises(rutile.LaunchError, match="forward mode"), torch.autograd.forward_ad.dual_level():
        ops.rms_norm(torch.autograd.forward_ad.make_dual(x, x), weight, 0.0)
    recording = rutile.record(ops.rms_norm, x, weight, 0.0)
    x.fill_(2)
    torch.testing.assert_close(recording(), weight.expand(7, 40))
    assert "ops.rutile." in make_fx(lambda x, weight: ops.rms_norm(x, weight, 0.0))(x, weight).code


def test_it_follows_the_modes_of_autograd_and_autocast():
    a, b = tensor(2, 8, 16, requires_grad=True), tensor(16, 24)
    with torch.no_grad():
        warm(lambda: ops.matmul(a, b))
    warm(lambda: ops.matmul(a, b))
    with torch.inference_mode():
        assert ops.matmul(a, b).is_inference()
    with torch.no_grad():
        assert not ops.matmul(a, b).requires_grad
    with torch.autocast(DEVICE, torch.bfloat16):
        assert ops.matmul(a, b).dtype == torch.bfloat16
    (gradient,) = torch.autograd.grad(ops.matmul(a, b).square().sum(), a, create_graph=True)
    (second,) = torch.autograd.grad(gradient.sum(), a)
    torch.testing.assert_close(second, (2 * b @ b.T).sum(0).expand_as(a), atol=1e-3, rtol=1e-4)
    result = ops.matmul(a, b)
    b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_checkpoint_may_be_computed_again_by_a_replay():
    x, weights = tensor(2, 11, 40, requires_grad=True), tensor(2, 11, 40)
    (expected,) = torch.autograd.grad(x.softmax(-1), x, weights)
    first = checkpoint(ops.softmax, x, use_reentrant=False)
    warm(lambda: ops.softmax(x))
    later = [checkpoint(ops.softmax, x, use_reentrant=False) for _ in range(20)]
    for result in (first, *later):
        torch.testing.assert_close(torch.autograd.grad(result, x, weights)[0], expected)


def test_a_function_that_does_more_than_launch_is_never_replayed():
    state = {}
    for function, expected in [
        (lambda x: ops.add(x, x) + 1, lambda x: 2 * x + 1),
        (lambda x: ops.add(x, state["y"]), lambda x: x + state["y"]),
        (lambda x: ops.add(x, x.t().contiguous().view(4, 8)), lambda x: x + x.t().reshape(4, 8)),
        (lambda x: ops.add(x, x) if x[0, 0].item() > 0 else x, lambda x: 2 * x if x[0, 0] > 0 else x),
    ]:
        replayed = replays.with_replays(function)
        for _ in range(2 * replays.CALLS_BEFORE_A_TRACE):
            state["y"], x = tensor(4, 8), tensor(4, 8)
            torch.testing.assert_close(replayed(x), expected(x))


def test_a_replay_that_writes_an_argument_checks_it_and_tells_autograd(basic, launches, host_arrays):
    axpy, memory = replays.with_replays(lambda x, y: basic.axpy(2.0, x, y)), torch.ones(128, device=DEVICE)
    warm(lambda: axpy(tensor(64), tensor(64)))
    launches.clear()
    assert axpy(memory[:64], memory[64:]) is None and not launches
    assert memory.tolist() == [1] * 64 + [3] * 64 and memory._version == 1
    with pytest.raises(rutile.LaunchError, match="overlap in memory"):
        axpy(memory[:64], memory[60:124])


def test_a_replay_holds_no_tensor_and_serves_any_thread_and_stream():
    x = tensor(9, 40, requires_grad=True)
    warm(lambda: ops.softmax(x))  # noqa: F821
    held, results = weakref.ref(x), []
    del x
    assert held() is None

    def work():
        with torch.cuda.stream(torch.cuda.Stream() if on_gpu() else None):
            inputs = [tensor(9, 40, requires_grad=True) for _ in range(50)]
            results.append(all(torch.allclose(ops.softmax(x), x.softmax(-1), atol=1e-6) for x in inputs))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == [True] * 3
    assert pickle.loads(pickle.dumps(ops.softmax)) is ops.softmax
