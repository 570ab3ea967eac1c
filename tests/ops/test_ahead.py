"""`ops.precompile`, the bundles that it writes, and how few kernels a model needs."""

import threading

import numpy as np
import pytest

import rutile
from rutile import ops
from rutile.bundle import archive
from rutile.loading import cached
from rutile.ops import tilings
from tests.support import NO_RUST, dev, floats, python


@pytest.mark.needs_rust
def test_it_compiles_in_other_threads_and_launches_nothing(monkeypatch):
    source = "#[kernel] fn add<const N: u32>(y: &mut [u32]) { y[thread::index_1d()] += N; } // "
    add, y, threads = rutile.compile(source + str(np.random.random())).add, rutile.zeros(4, "u4"), []
    cached.scheduler()  # On an empty cache, it would be one more compile.
    compile_request = cached.run_compiler
    monkeypatch.setattr(
        cached, "run_compiler", lambda r: (threads.append(threading.get_ident()), compile_request(r))[1]
    )

    def step():
        for number in (1, 2, 1):
            add.specialize(N=number)[1, 4](y)

    with ops.precompile():
        step()
    assert len(threads) == 4 and threading.get_ident() not in threads and not y.numpy().any()
    step()
    assert len(threads) == 4 and (y.numpy() == 4).all()


def test_a_bad_launch_is_raised_at_the_end(basic):
    y = rutile.zeros(4)
    with pytest.raises(rutile.LaunchError, match="overlap in memory"), ops.precompile():
        basic.axpy(1.0, y, y)
    basic.axpy(1.0, dev([1, 2, 3, 4], "f4"), y)
    assert y.numpy().tolist() == [1, 2, 3, 4]


@pytest.mark.needs_rust
def test_a_bundle_serves_without_rust_or_a_cache(tmp_path):
    x, path = dev(floats(3, 40)), tmp_path / "model.rutile"
    with ops.precompile(path):
        assert not ops.softmax(ops.add(x, x)).numpy().any()
    program = f"""
        import numpy as np, rutile
        from rutile import ops
        ops.load_bundle({str(path)!r})
        x = np.log(np.arange(1, 121, dtype="f4").reshape(3, 40))
        result = ops.softmax(ops.add(rutile.to_device(x), rutile.to_device(0 * x))).numpy()
        np.testing.assert_allclose(result, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
        print("right")
        print(ops.transpose(rutile.to_device(x)).shape, ops.softmax(rutile.to_device(x)[:, :39]).shape)
    """
    alone = python(program, **NO_RUST, RUTILE_CACHE=tmp_path / "empty")
    assert alone.stdout == "right\n" and "no Rust to compile it; add the calls" in alone.stderr, alone.stderr
    assert python(program).stdout == "right\n(40, 3) (3, 39)\n"

    bundle = archive.from_bytes(path.read_bytes(), "")
    assert {"flash.rs", "layers.rs"} <= bundle.inputs.files.keys()
    bundle.inputs.files["rows.rs"] = "older"
    path.write_bytes(archive.to_bytes(bundle))
    with pytest.raises(rutile.SetupError, match="not a bundle of this version's operations"):
        ops.load_bundle(path)


def test_it_replaces_no_other_file(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(rutile.SetupError, match="Rutile did not write it"), ops.precompile(path):
        pytest.fail("the body ran")


def test_one_softmax_serves_all_short_lengths_of_a_few_rows():
    assert len({tuple(tilings.softmax((32, length)).items()) for length in range(1, 1025)}) == 1


@pytest.mark.needs_rust
def test_a_source_can_leave_modules_out_of_an_instance(tmp_path):
    kernel = "#[kernel] fn {}<const N: u32>(y: &mut [u32]) {{ y[thread::index_1d()] = N + crate::READ; }}"
    for name in ("one", "two"):
        (tmp_path / f"{name}.rs").write_text("use cuda_device::*; " + kernel.format(name))
    (source := tmp_path / "all.rs").write_text("""
        mod one;
        #[cfg(any(not(rutile_instances), rutile_instances_of = "two"))]
        mod two;
        const READ: u32 = if cfg!(rutile_instances_of = "two") { 20 } else { 10 };
    """)
    kernels, y = rutile.load(source), rutile.zeros(2, "u4")
    kernels.one.specialize(N=1)[1, 1](y[:1])
    kernels.two.specialize(N=2)[1, 1](y[1:])
    assert y.numpy().tolist() == [11, 22]
