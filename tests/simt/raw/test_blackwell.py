"""Blackwell's instructions. No test runs one: they are assembled, and `test_sweep.py` checks each form with ptxas."""

import re

import numpy as np
import pytest

import rutile
from rutile.compiler.targets.nvidia import assembler
from tests.simt.raw import KERNELS
from tests.support import dev, line_of

SOURCE = KERNELS / "blackwell.rs"


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(SOURCE)


@pytest.mark.needs_rust
@pytest.mark.parametrize(
    ("name", "arch", "instructions"),
    [
        ("product", "sm_100", "UTCHMMA UTCBAR LDTM.x64"),
        ("pair", "sm_103", "UTMALDG.2D.MULTICAST.2CTA UTCCP UTCOMMA.2CTA STTM"),
        ("steals", "sm_120", "UGETNEXTWORKID"),
        ("scaled", "sm_120", "QMMA.16832.F32.E2M1.E3M2 QMMA.SF.16832.F32.E4M3.E2M1.E8 OMMA.SF.16864 OMMA.SF.SP.168128"),
        ("snippet", "sm_100", "EXIT"),
    ],
)
@pytest.mark.slow
def test_kernels_assemble_to_the_instructions_that_they_name(kernels, name, arch, instructions):
    assembled = assembler.assemble(kernels[name].ptx(arch), arch)
    listing = assembler.disassemble(assembled.cubin)
    assert [each for each in instructions.split() if each not in listing] == []
    assert assembled.local_bytes == 0


@pytest.mark.needs_rust
def test_a_device_without_an_instruction_refuses_it_at_its_line(kernels):
    with pytest.raises(rutile.CompileError, match=r"needs sm_100 or sm_103 or sm_110 for .* the target is sm_120"):
        kernels.pair.ptx("sm_120")
    with pytest.raises(rutile.CompileError, match=r"uses `clc_\w+`, which the CPU device cannot run") as refusal:
        rutile.load(SOURCE, device="cpu").steals[1, 1](np.zeros(1, "u4"))
    name, line = re.search(r"`(clc_\w+)`.*\s+--> blackwell.rs:(\d+)", str(refusal.value)).groups()
    assert int(line) == line_of(SOURCE, f"{name}(")


@pytest.mark.needs_rust
@pytest.mark.slow
def test_a_constant_that_names_no_form_is_refused():
    call = "cuda_device::tcgen05::tcgen05_mma_tensor_ashift::<0, 1, 2>(0, 0, 0, 0, true)"
    with pytest.raises(rutile.CompileError, match="`COLLECTOR_A` is from 0 to 1, not 2"):
        rutile.compile(f"#[kernel] unsafe fn k() {{ {call} }}").k.ptx("sm_100")


def test_descriptors_have_the_fields_of_the_manual(kernels):
    kernels.descriptors[1, 1](out := dev(np.zeros(4, "u8")))
    assert out.numpy().tolist() == [
        1 << 2 | 1 << 7 | 1 << 14 | 1 << 15 | 17 << 17 | 4 << 24 | 2 << 30,
        1 << 4 | 2 << 7 | 2 << 10 | 32 << 17 | 8 << 24,
        0x40 | 2 << 16 | 64 << 32 | 1 << 46 | 4 << 61,
        1 << 46 | 5 << 49 | 1 << 52,
    ]
