"""Files that version 0.1 wrote must keep working. `released/` holds them, all made from its `kernels.rs`."""

import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rutile
from rutile import ops
from rutile.bundle import archive
from rutile.runtime.tuning import autotuner, trials
from rutile_benchmarks import run
from tests.support import dev

RELEASED = Path(__file__).parent / "released"
MANIFEST = (RELEASED / "manifest.json").read_bytes()


def released_bundle():
    """The manifest as a bundle's file. Each piece of code is only its own name."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("manifest.json", MANIFEST)
        for name in json.loads(MANIFEST)["code"]:
            file.writestr(name, name)
    return buffer.getvalue()


@pytest.fixture
def built(tmp_path):
    (path := tmp_path / "kernels.rutile").write_bytes(released_bundle())
    return rutile.load(path)


def test_a_manifest_of_format_1_is_written_back_unchanged():
    written = archive.to_bytes(archive.from_bytes(released_bundle(), "kernels.rutile"))
    assert zipfile.ZipFile(io.BytesIO(written)).read("manifest.json") == MANIFEST


def test_its_kernels_keep_their_types_and_their_rules(built):
    assert built.adjust.dtype("mode")["Clamp"].names == ("low", "high")
    assert built.add.specialize(N=1).ptx("sm_89").startswith("sm_80/aligned/")
    with pytest.raises(rutile.LaunchError, match="takes an array of dtype float16"):
        built.product(*np.zeros((3, 128, 128), "f4"))
    with pytest.raises(rutile.LaunchError, match="one thread along y"):
        built.axpy[1, (4, 4)](1.0, rutile.zeros(16), rutile.zeros(16))


@pytest.mark.parametrize(
    ("gpu", "chosen"), [("sm_90", "sm_90/aligned"), ("sm_100", "sm_80/aligned"), ("sm_120", "sm_75/aligned")]
)
def test_each_gpu_gets_the_best_of_its_code_that_fits(built, gpu, chosen):
    assert built.product.ptx(gpu).rpartition("/")[0] == chosen


def test_a_tuning_result_of_format_1_is_found_and_followed(tmp_path, monkeypatch):
    kernel, data = rutile.load(RELEASED / "kernels.rs").add, rutile.zeros(100, "u4")
    for n in (1, 2):
        kernel.specialize(N=n)(rutile.zeros(100, "u4"))
    (result,) = shutil.copytree(RELEASED / "tuning", tmp_path / "tuning").iterdir()
    record = json.loads(result.read_text())
    monkeypatch.setenv("RUTILE_CACHE", str(tmp_path))
    monkeypatch.setattr(autotuner, "_model", lambda device: record["device"])
    monkeypatch.setattr(trials.Trials, "race", lambda *arguments: pytest.fail("it was tuned again"))
    rutile.autotune(kernel, N=[1, 2])(data)
    assert (record["format"], record["best"], data.numpy().tolist()) == (1, "N=2", [2] * 100)


@pytest.mark.parametrize("path", ["functions.attention", "functions.rotary", "gradients.attention_backward"])
def test_a_pickled_operation_loads(path):
    module, name = path.split(".")
    assert pickle.loads(f"crutile.ops.{module}\n{name}\n.".encode()) is getattr(ops, name)


def test_pickles_load():
    loaded = pickle.loads((RELEASED / "objects.pickle").read_bytes())
    y, counts = rutile.zeros(3), rutile.zeros(3, "u4")
    for name in ("kernel", "shaped"):
        loaded[name](2.0, dev([0, 1, 2], "f4"), y)
    loaded["module"].adjust({"Clamp": (1, 8)}, y)  # It adds the constant, which was set to 0.5.
    assert y.numpy().tolist() == [1, 4.5, 8]
    loaded["instance"](counts)
    loaded["generic"].specialize(N=2)(counts)
    assert counts.numpy().tolist() == [3, 3, 3]
    assert loaded["tuned"].best(counts) in ({"N": 1}, {"N": 2})
    assert str(loaded["scheduled"]._schedule) == "warps=8"
    assert ".entry fill(" in loaded["built"].ptx()
    assert (loaded["array"].device, loaded["array"].numpy().tolist()) == ("cpu", [0, 1, 2])


def test_the_benchmarks_parts_keep_their_names():
    released = """attention attention-backward backward cargo-launch cargo-rebuild changed-attention checker compile
        copies cpu cpu-product gemm kernels launch proofs raw-product rows scaling start tile-compile tile-launch
        tilings unsafe-twins variants"""
    assert set(released.split()) <= run.PARTS.keys()
