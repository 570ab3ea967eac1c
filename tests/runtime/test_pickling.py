"""Kernels and modules go to other processes."""

import copy
import pickle

import numpy as np
import pytest

import rutile
from tests.support import BASIC, NO_RUST, TESTS, command, dev, on_vulkan, python

RECEIVER = """
import pickle, numpy as np, rutile
kernel = pickle.load(open({!r}, "rb"))
y = rutile.zeros(3)
kernel(2.0, rutile.to_device(np.arange(3, dtype="f4")), y)
print(y.numpy())
"""


def sent(value):
    return pickle.loads(pickle.dumps(value))


def received(kernel, folder, **variables):
    (folder / "kernel.pickle").write_bytes(kernel)
    done = python(RECEIVER.format(str(folder / "kernel.pickle")), **variables)
    return done.stdout or done.stderr


def test_each_kind_of_kernel(basic):
    scale = rutile.load(TESTS / "frameworks/kernels/operators.rs").scale
    kernels = [basic.axpy, basic.axpy[1, 32], scale, scale.specialize(T="f32"), rutile.autotune(scale, T=["f32"])]
    for kernel in [*map(sent, kernels), sent(basic).axpy, sent(sent(scale))]:
        y = rutile.zeros(3)
        kernel(2.0, dev([0, 1, 2], "f4"), y)
        assert y.numpy().tolist() == [0, 2, 4]
    assert copy.deepcopy([basic, scale]) == [basic, scale]


def test_a_copy_keeps_its_pin_and_its_constants():
    pinned = sent(rutile.load(BASIC, device="cuda:99"))
    with pytest.raises(rutile.LaunchError, match="pinned to cuda:99"):
        pinned.axpy(1.0, np.ones(1, "f4"), np.ones(1, "f4"))
    kernels, out = rutile.load(TESTS / "simt/raw/kernels/language.rs"), rutile.zeros(3)
    kernels.set_constant("WEIGHTS", [1, 2, 3])
    module, weigh = sent((kernels, kernels.weigh))
    module.set_constant("SHIFT", (10, 0.5))
    for kernel, expected in [(weigh, [11.5, 12.5, 13.5]), (kernels.weigh, [1, 2, 3])]:
        kernel(out)
        assert out.numpy().tolist() == expected


def test_a_lone_file_need_not_exist_where_it_arrives(tmp_path):
    (source := tmp_path / "basic.rs").write_bytes(BASIC.read_bytes())
    kernel = pickle.dumps(rutile.load(source).axpy)
    source.unlink()
    assert received(kernel, tmp_path) == "[0. 2. 4.]\n"


@pytest.mark.needs_rust
def test_a_bundle_travels_whole_and_a_changed_source_is_refused(tmp_path):
    (tmp_path / "part.rs").write_text("pub const MORE: f32 = 0.0;")
    (source := tmp_path / "main.rs").write_text(
        "mod part; #[kernel] fn scale(a: f32, x: &[f32], y: &mut [f32]) "
        "{ let i = thread::index_1d(); y[i] = a * x[i] + part::MORE; }"
    )
    assert command("build", source, "--arch", "vulkan" if on_vulkan() else "sm_75", "-o", tmp_path).returncode == 0
    built, loose = (pickle.dumps(rutile.load(path).scale) for path in (tmp_path / "main.rutile", source))
    (tmp_path / "main.rutile").unlink()
    assert received(built, tmp_path, RUTILE_CACHE=tmp_path, **NO_RUST) == "[0. 2. 4.]\n"
    (tmp_path / "part.rs").write_text("pub const MORE: f32 = 1.0;")
    with pytest.raises(rutile.CompileError, match="changed since it was loaded"):
        pickle.loads(loose)


def test_importing_loading_and_pickling_start_no_cuda_and_no_framework():
    done = python(f"""
        import pickle, sys, rutile
        [getattr(rutile, name) for name in rutile.__all__]
        pickle.loads(pickle.dumps(rutile.load({str(BASIC)!r}, device="cuda").axpy)).ptx()
        print({{"cuda", "torch", "jax", "cupy", "IPython"}} & sys.modules.keys())
        print("libcuda." in open("/proc/self/maps").read())
    """)
    assert done.stdout == "set()\nFalse\n", done.stderr
