"""The examples of a wheel and of several ranks."""

import os
import re
import socket
import zipfile

import numpy as np
import pytest

import rutile
from tests.support import NO_RUST, ROOT, finish, on_gpu, on_vulkan, python, start_python

EXAMPLES = ROOT / "examples"


def test_nothing_fetches_our_names_from_a_public_registry():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *EXAMPLES.glob("*/*.md"), *EXAMPLES.glob("*/*.toml")]
    text = "\n".join(page.read_text() for page in pages)
    crates = re.findall(r"^rutile-\w+ *=.*|^\[dependencies\.rutile-\w+\]\n(?:.+\n)*", text, re.MULTILINE)
    assert crates and all("registry" in crate for crate in crates)
    assert not re.search(r"(pip install|cargo add|cargo install) (\S+ )*['\"]?rutile", text.replace("`", "\n"))
    assert not re.search(r'^(requires|dependencies) = \[[^]]*"rutile', text, re.MULTILINE)


@pytest.mark.needs_rust
@pytest.mark.skipif(on_vulkan(), reason="the example's bundle has no code for Vulkan")
def test_a_wheel_runs_with_no_rust(tmp_path):
    pytest.importorskip("hatchling")
    done = finish(start_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=EXAMPLES / "wheel"))
    assert done.returncode == 0, done.stderr
    (wheel,) = tmp_path.glob(f"fir_filters-1.0-py3-none-linux_{os.uname().machine}.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    program = """
        import numpy as np, fir_filters, rutile
        for dtype in ("f4", "f8"):
            signal, taps = (rutile.to_device(np.array(each, dtype)) for each in ([1, 2, 3, 4], [1, 10]))
            print(fir_filters.apply(signal, taps, rutile.zeros(4, dtype)).numpy())
    """
    done = python(program, cwd=tmp_path, RUTILE_CACHE=tmp_path / "cache", **NO_RUST)
    assert done.stdout == f"{np.convolve([1.0, 2, 3, 4], [1, 10])[:4]}\n" * 2, done.stderr
    assert not (tmp_path / "cache").exists()


def torchrun(ranks, **variables):
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    script = EXAMPLES / "torchrun" / "kmeans.py"
    done = finish(start_python("-m", "torch.distributed.run", *options, script, **loopback, **variables))
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_kernels_of_the_ranks():
    kernels = rutile.load(EXAMPLES / "torchrun" / "kmeans.rs")
    points, centres = (rutile.to_device(np.float32(each)) for each in ([[0, 1], [2, 1], [9, 9]], [[0, 0], [8, 8]]))
    kernels.assign(points, centres, totals := rutile.zeros((2, 3)))
    kernels.recentre(totals, centres)
    assert (centres.numpy().tolist(), totals.numpy().any()) == ([[1, 1], [9, 9]], False)


def test_two_ranks_on_gloo():
    assert torchrun(2, CUDA_VISIBLE_DEVICES="0").startswith(f"2 ranks on gloo and {'cuda' if on_gpu() else 'cpu'}")


@pytest.mark.needs_gpu
def test_a_rank_for_each_gpu_on_nccl():
    assert "ranks on nccl and cuda found" in torchrun("gpu")


@pytest.mark.needs_rust
def test_ranks_that_start_on_an_empty_cache_compile_once(empty_cache, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def note(server=os.getpid()):\n"
        "    if os.getpid() == server and 'rutile.compiler.driver.server' in sys.orig_argv:\n"
        f"        print('compile', file=open({str(tmp_path / 'log')!r}, 'a'), flush=True)\n"
        "os.register_at_fork(before=note)\n"
    )
    torchrun(2, CUDA_VISIBLE_DEVICES="", PYTHONPATH=f"{tmp_path}:{ROOT / 'src'}")
    # The source, the code of each of its two kernels, and the CPU device's scheduler.
    assert (tmp_path / "log").read_text() == "compile\n" * 4
