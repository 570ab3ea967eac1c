"""Runs plain functions of a thread as optimised kernels and as native Rust, and compares their results and panics."""

import numpy as np

import rutile
from rutile.bundle import targets
from tests.simt.opt.loop_generator import Generator
from tests.support import dev, native, on_gpu, on_vulkan, panics

THREADS = 11
MAIN = """fn main() {
    std::panic::set_hook(Box::new(|p| print!("{} {}", p.location().unwrap().line(), p.payload_as_str().unwrap())));
    for f in [%s] {
        for (n, m, length) in %s {
            let words: Vec<u32> = (0..length).map(|k| k * k * 7 %% 29).collect();
            let bytes: Vec<u8> = words.iter().map(|&w| w as u8 / 2).collect();
            let doubles: Vec<f64> = words.iter().map(|&w| w as f64 / 3.0).collect();
            let record = |&w: &u32| Record { tag: w as u8, low: w as u16 + 300, word: !w, wide: (w as u64) << 40 };
            let records: Vec<Record> = words.iter().map(record).collect();
            for i in 0..%d {
                let (a, mut out) = (Arrays { bytes: &bytes, words: &words, doubles: &doubles, records: &records }, 1);
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| f(i, n, m, &a, &mut out)));
                println!("|{out}");
            }
        }
    }
}"""


def arrays(length, record):
    words = np.arange(length, dtype="u4") ** 2 * 7 % 29
    records = np.zeros(length, record)
    records["tag"], records["low"], records["word"], records["wide"] = (
        words,
        words + 300,
        ~words,
        words.astype("u8") << 40,
    )
    return [dev(each) for each in (words.astype("u1") // 2, words, words / 3, records)]


def compile_for_a_gpu(source, monkeypatch):
    """Without one, the CPU device runs code that has had the same optimisations."""
    kernels = rutile.compile(source)
    if not (on_gpu() or on_vulkan()):
        monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
        target = targets.emulating(targets.cpu_targets()[0], "sm_90")
        kernels.__getstate__().provider.export((), ((target, "aligned"), (target, "general")))  # All in one process.
    return kernels


def compare(functions, forms, cases, monkeypatch, in_groups=()):
    """`functions` has `f0`, `f1` and so on. Each case is `n`, `m` and the length of each array. Gives the kernels."""
    main = MAIN % (", ".join(f"f{form}" for form in forms), cases, THREADS)
    outcomes = np.reshape(
        [line.split("|") for line in native(functions + main).splitlines()], (len(forms), -1, THREADS, 2)
    )
    kernels = compile_for_a_gpu(functions + "".join(map(Generator.kernel, forms)), monkeypatch)
    for form, of_form in zip(forms, outcomes, strict=True):
        kernel = kernels[f"k{form}"]
        for (n, m, length), outcome in zip(cases, of_form, strict=True):
            messages, values = outcome.T.tolist()
            out, where = dev(np.ones(THREADS, "u8")), (kernel.name, n, m, length)
            given = (n, m, *arrays(length, kernel.dtype("records")), out)
            if not any(messages):
                kernel(*given)
                assert out.numpy().tolist() == list(map(int, values)), where
                continue
            with panics() as caught:
                kernel(*given)
            message = f"{caught.value.line} {caught.value.message}"
            thread = messages.index(message) if form in in_groups else caught.value.thread[0]
            assert message == messages[thread], where
            # On a GPU, LLVM may drop a store that the next would have overwritten, but for the panic.
            if not (on_gpu() or on_vulkan()):
                assert out.numpy()[thread] == int(values[thread]), where
    return kernels
