"""A panic reaches Python with Rust's message and the user's line, and the device lives on."""

import functools
import pickle

import numpy as np
import pytest

import rutile
from tests.simt import KERNELS
from tests.support import BASIC, dev, floats, line_of, panics

SOURCE = KERNELS / "panics.rs"


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(SOURCE)


def test_an_index_out_of_bounds_says_everything_and_the_next_launch_works(basic):
    indices = np.zeros(1000, "u4")
    indices[700] = 12345
    source, out = dev(floats(10)), rutile.zeros(1000)
    with panics() as caught:
        basic.gather[4, 250](source, dev(indices), out)
    panic, line = caught.value, line_of(BASIC, "source[indices[i]")
    assert panic.message == "index out of bounds: the len is 10 but the index is 12345"
    assert (panic.kernel, panic.file, panic.line, panic.block, panic.thread) == (
        "gather",
        "basic.rs",
        line,
        (2, 0, 0),
        (200, 0, 0),
    )
    assert f"basic.rs:{line}:" in str(panic)
    assert str(pickle.loads(pickle.dumps(panic))) == str(panic)
    assert out.numpy()[700] == 0

    basic.gather(source, dev(np.arange(1000) % 10, "u4"), out)
    np.testing.assert_array_equal(out.numpy(), np.tile(floats(10), 100))


MESSAGES = {
    "helper": "index out of bounds: the len is 3 but the index is 9",
    "divide": "attempt to divide by zero",
    "range": "range end index 9 out of range for slice of length 3",
    "expect": "no such element",
    "unwrap": "called `Result::unwrap()` on an `Err` value: 9",
    "inside core": "assertion failed: step != 0",
    "values": "9 of 9.0 and [4, 5]",
    "string": "odd",
    "opaque": "{..}!",
    "assert_eq": "assertion `left == right` failed: case 9\n  left: 4\n right: 9",
    "gpu_assert": "too {large}",
    "unreachable": "internal error: entered unreachable code",
}


@pytest.mark.parametrize(("case", "name"), list(enumerate(MESSAGES)))
def test_messages_and_lines(kernels, case, name):
    with panics() as caught:
        kernels.fail[1, 1](case, 9, dev([4, 5, 6], "u4"))
    assert (caught.value.message, caught.value.line) == (MESSAGES[name], line_of(SOURCE, f"// {name}"))


def test_a_string_is_cut_only_between_characters(kernels):
    kernels.cut_text(3, lengths := rutile.zeros(1, "u8"))
    assert lengths.numpy() == 3
    with panics("4 is not a char boundary; it is inside 'é'") as caught:
        kernels.cut_text(4, lengths)
    assert caught.value.line == line_of(SOURCE, "// inside a character")


def test_block_and_thread_in_three_dimensions(kernels):
    with panics() as caught:
        kernels.one_thread_fails[(3, 2, 4), (8, 4, 2)](7, 2, 1)
    assert (caught.value.block, caught.value.thread) == ((2, 1, 3), (7, 2, 1))


def test_a_million_panics_give_one_error(basic):
    with panics("the len is 1 "):
        basic.add(rutile.zeros(1), rutile.zeros(2**20), rutile.zeros(2**20))
    rutile.synchronize()


def test_nothing_waits_forever_for_a_thread_that_panicked(kernels):
    for length in (6, 5):
        data = rutile.zeros(length, "u4")
        launches = [
            functools.partial(kernels.wait_at_barriers[4, 64], data),
            functools.partial(kernels.wait_for_a_flag[4, 64], data, rutile.zeros(1, "u4")),
        ]
        for launch in launches:
            if length == 6:
                launch()
            else:
                with panics("the len is 5 but the index is 5"):
                    launch()
    with panics("the len is 20"):
        kernels.shuffle_after_a_panic[1, 64](rutile.zeros(20), rutile.zeros(64))


def test_runaway_recursion_is_a_panic(kernels):
    out = rutile.zeros(40, "u8")
    with panics("stack overflow") as caught:
        kernels.recurse(10**9, out)
    assert caught.value.line == line_of(SOURCE, "// recursion")
    kernels.recurse(3, out)
    assert out.numpy().tolist() == [3] * 40


def test_hundreds_of_checks():
    lines = "".join(f"sum += x[at[i + {n}] as usize];\n" for n in range(300))
    kernel = rutile.compile(
        "#[kernel] fn k(x: &[u32], at: &[u32], out: &mut [u32]) { let i = thread::index_1d(); let mut sum = 0;\n"
        f"{lines} out[i] = sum }}"
    ).k
    x, out = rutile.to_device(np.arange(400, dtype="u4")), rutile.zeros(101, "u4")
    kernel(x, x, out)
    assert out.numpy().tolist() == [sum(range(i, i + 300)) for i in range(101)]
    with panics("the len is 400 but the index is 400") as caught:
        kernel(x, x, rutile.zeros(102, "u4"))
    assert caught.value.line == 301
