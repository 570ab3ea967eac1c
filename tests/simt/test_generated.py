"""Generated kernels against the same Rust run natively, panics included. RUTILE_TEST_SEEDS asks for more seeds."""

import os

import numpy as np
import pytest

import rutile
from tests.simt.generator import Generator
from tests.support import dev, flushes_subnormals, native, panics

FUNCTIONS = 10
LINTS = "#![allow(unconditional_panic, arithmetic_overflow)]\n"
KERNEL = "#[kernel] fn k{n}(xs: &[u64], out: &mut [u64]) {{ let i = thread::index_1d(); out[i] = f{n}(xs[i]); }}\n"
MAIN = """fn main() {
    std::panic::set_hook(Box::new(|p| println!("{} {}", p.location().unwrap().line(), p.payload_as_str().unwrap())));
    for f in [%s] {
        for x in %s {
            let _ = std::panic::catch_unwind(|| println!("{}", f(std::hint::black_box(x))));
        }
    }
}"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "6"))))
def test_generated_kernels_match_native_rust(seed):
    generator = Generator(seed, flushes_subnormals())
    functions = LINTS + "".join(generator.function(f"f{n}") for n in range(FUNCTIONS))
    inputs = [
        0,
        1,
        2**63,
        2**64 - 1,
        *(generator.random.getrandbits(generator.random.choice([7, 31, 64])) for _ in range(60)),
    ]
    lines = iter(native(functions + MAIN % (", ".join(f"f{n}" for n in range(FUNCTIONS)), inputs)).splitlines())
    kernels = rutile.compile(functions + "".join(KERNEL.format(n=n) for n in range(FUNCTIONS)), fuse=False)

    for n in range(FUNCTIONS):
        outcomes = [(x, next(lines)) for x in inputs]
        values = {x: int(line) for x, line in outcomes if line.isdigit()}
        outputs = rutile.zeros(len(values), np.uint64)
        kernels[f"k{n}"](dev(list(values), np.uint64), outputs)
        assert outputs.numpy().tolist() == list(values.values()), f"f{n}"
        for line, x in {line: x for x, line in outcomes if not line.isdigit()}.items():
            with panics() as caught:
                kernels[f"k{n}"](dev([x], np.uint64), rutile.zeros(1, np.uint64))
            assert f"{caught.value.line} {caught.value.message}" == line, f"f{n}({x})"
