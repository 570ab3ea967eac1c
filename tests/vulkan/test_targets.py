"""What needs no Vulkan device: targets, the choice of code, the stages of a recording, and our own declarations."""

import ast
import ctypes
import dataclasses
import itertools
import os
import random
import re
import subprocess

import pytest

import rutile
from rutile.bundle import archive, choice, targets, vulkan
from rutile.bundle.model import Bundle, Code, Shader, code_name
from rutile.bundle.vulkan import Matrix, VulkanTarget
from rutile.cli import doctor
from rutile.runtime.launch import dependencies
from rutile.runtime.launch.dependencies import Access
from tests.runtime.test_released import released_bundle
from tests.support import ROOT, native, python

WITH_MATRICES = "vulkan-32-48k-256-7-16x16x16_hh_hf"
BUILT = {
    "vulkan": 16,
    "vulkan-32-32k-128-3": 16,
    "vulkan-32-64k-128-7": 60,
    WITH_MATRICES: 40,
    "vulkan-8-32k-256-7": 16,
}
"""The targets of a bundle, with the KiB of shared memory that the code for each needs."""
CHOSEN = {
    WITH_MATRICES: WITH_MATRICES,
    "vulkan-32-64k-256-ff-16x16x16_hh_hf_bf": WITH_MATRICES,
    "vulkan-32-64k-256-ff-16x16x16_hh": "vulkan-32-64k-128-7",
    "vulkan-32-64k-128-ff-16x16x16_hh_hf": "vulkan-32-64k-128-7",
    "vulkan-32-32k-256-ff-16x16x16_hh_hf": "vulkan-32-32k-128-3",
    "vulkan-32-48k-256-1": "vulkan",
    "vulkan-64-64k-256-ff": "vulkan",
    "vulkan-8-32k-256-f": "vulkan-8-32k-256-7",
    "vulkan-8-8k-256-f": None,
}
"""What each of some devices runs."""


def test_a_name_spells_the_whole_record():
    matrices = (Matrix(16, 8, 8, "f16", "f32"), Matrix(16, 8, 32, "e4m3", "f32"), Matrix(16, 8, 32, "i8", "i32"))
    for feature in vulkan.FEATURES:
        record = VulkanTarget(shared_bytes=64 << 10, subgroup_size=64, features=frozenset({feature}), matrices=matrices)
        assert vulkan.parse(targets.parse_target(record.name)) == record
    assert vulkan.parse("vulkan").name == "vulkan" and targets.variants("vulkan") == ("general", "aligned")
    assert not vulkan.parse(f"vulkan-32-48k-256-{(1 << len(vulkan.FEATURES)) - 1:x}").runs(
        vulkan.parse(f"vulkan-32-48k-256-{1 << 60:x}")  # A later release has built it.
    )
    with pytest.raises(rutile.SetupError, match=r"the choices are .*vulkan"):
        targets.parse_target("vulkan-32")


def test_a_device_runs_the_best_code_that_it_can():
    bundle = archive.from_bytes(released_bundle(), "kernels.rutile")
    kernel = bundle.kernels["axpy"]
    for target, kib in BUILT.items():
        name = code_name(kernel, target, "general")
        bundle.code[name], bundle.blobs[name] = Code(kib << 10, shader=Shader(4, {"rutile_link": 8}, words=(0, 2))), b""
    read = archive.from_bytes(archive.to_bytes(bundle), "kernels.rutile")
    assert read.code == bundle.code and read.format == 1
    chosen = {device: choice.choose(read, kernel, [device], "aligned") for device in CHOSEN}
    assert {device: name and name.partition("/")[0] for device, name in chosen.items()} == CHOSEN
    assert choice.choose(read, kernel, targets.gpu_targets(90), "aligned").startswith("sm_")
    assert not choice.choose(dataclasses.replace(Bundle(), code=read.code), kernel, ["cpu-riscv"], "general")


def test_a_rust_host_chooses_alike():
    fields = 'variant: "general", is_specific: false, has_descriptors: false'
    built = ", ".join(
        f'Candidate {{ target: "{name}", shared_bytes: {kib << 10}, {fields} }}' for name, kib in BUILT.items()
    )
    calls = "".join(f'show(&all, "{device}", {vulkan.parse(device).shared_bytes});' for device in CHOSEN)
    program = (ROOT / "src/rutile/crates/core/src/host/program/choice.rs").read_text()
    program += """
        fn show(all: &[Candidate], device: &str, shared: u32) {
            let ranked = all.iter().filter_map(|each| Some((each.rank_on_vulkan("aligned", device, shared)?, each)));
            println!("{}", ranked.max_by_key(|(rank, _)| *rank).map_or("None", |(_, each)| each.target));
        }
    """
    assert native(f"{program} fn main() {{ let all = [{built}]; {calls} }}").split() == list(map(str, CHOSEN.values()))


def test_a_rust_host_has_the_same_tables_of_features():
    from rutile.runtime.vulkan import api, features

    source = (ROOT / "src/rutile/crates/core/src/host/driver/vulkan/features.rs").read_text()
    tables = dict(re.findall(r"pub const (\w+): &.*?=(.*?)\];\n", re.sub(r"\\\n\s*", "", source), re.DOTALL))
    required, bits = (re.findall(r'"(.*?)"', tables[name]) for name in ("REQUIRED", "BITS"))
    assert tuple(required) == features.REQUIRED

    pattern = r'(?:(VERSION_1_\d),\s*\.\.)?(?:core|extension)\(\s*(\d+),\s*(?:c"(\w+)",)?\s*&(\[.*?\])'
    versions = {name: getattr(api, name) for name in dir(api) if name.startswith("VERSION")}
    assert [
        (int(number), extension, versions.get(version if extension else "VERSION_1_2"), ast.literal_eval(flags))
        for version, number, extension, flags in re.findall(pattern, tables["GROUPS"], re.DOTALL)
    ] == [
        (kind.number, extension, version, [((getattr(kind, name).offset - 16) // 4, name) for name in group.names])
        for group in features.GROUPS
        for kind, extension, version in [group]
    ]
    flags = {name for group in features.GROUPS for name in group.names}
    stated = {name: needs for name, needs in features.OPTIONAL.items() if flags.issuperset(needs.split())}
    assert bits == [stated.get(name, name) for name in vulkan.FEATURES]


def test_stages_order_every_conflict_and_are_as_few_as_can_be():
    choices = random.Random(0)
    access = lambda: Access(low := choices.randrange(40), low + choices.randrange(1, 4), choices.random() < 0.4)  # noqa: E731
    launches = [None if choices.random() < 0.03 else [access(), access()] for _ in range(120)]

    def conflict(first, second):
        pairs = itertools.product(first or (), second or ())
        return not (first and second) or any(
            a.low < b.high and b.low < a.high and (a.writes or b.writes) for a, b in pairs
        )

    depths = {number: depth for depth, stage in enumerate(dependencies.stages(launches)) for number in stage}
    for number, launch in enumerate(launches):
        earlier = [depths[other] for other in range(number) if conflict(launches[other], launch)]
        assert depths[number] == max(earlier, default=-1) + 1


def test_without_a_driver_vulkan_is_an_error_and_never_the_default():
    program = """import sys, rutile
        print(rutile.zeros(1).device, "rutile.runtime.vulkan" in sys.modules)
        rutile.zeros(1, device="vulkan")"""
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], "/nowhere.json")
    done = python(program.replace("        ", ""), RUTILE_DEVICE="cpu", **nowhere)
    assert done.stdout == "cpu False\n" and "SetupError: vulkan:0 is needed, but " in done.stderr, done.stderr


@pytest.mark.skipif(not os.environ.get("VULKAN_SDK"), reason="there are no Vulkan headers")
def test_our_structures_are_laid_out_as_the_headers_say(tmp_path):
    from rutile.runtime.vulkan import structures

    checks = ["#include <stddef.h>", "#include <vulkan/vulkan.h>"]
    for name, kind in structures.KNOWN.items():
        checks.append(f'_Static_assert(sizeof(Vk{name}) == {ctypes.sizeof(kind)}, "{name}");')
        for field in (field for field, _ in kind._fields_ if not field.startswith("_")):
            place, size = getattr(kind, field).offset, getattr(kind, field).size
            member = f"features.{field}" if name == "PhysicalDeviceFeatures2" and field.startswith("shader") else field
            test = f"offsetof(Vk{name}, {member}) == {place} && sizeof(((Vk{name} *)0)->{member}) == {size}"
            checks.append(f'_Static_assert({test}, "{name}.{field}");')
    (tmp_path / "layouts.c").write_text("\n".join(checks))
    compiler = ["cc", "-fsyntax-only", f"-I{os.environ['VULKAN_SDK']}/include", "layouts.c"]
    done = subprocess.run(compiler, cwd=tmp_path, capture_output=True, text=True)
    assert len(checks) > 200 and not done.returncode, done.stderr


def test_the_doctor_names_the_cause_when_vulkan_is_asked_for_and_absent(monkeypatch):
    monkeypatch.setenv("RUTILE_DEVICE", "vulkan")
    monkeypatch.setattr(doctor.adapters, "adapters", list)
    monkeypatch.setattr(doctor.adapters, "why_no_device", lambda: "no Vulkan driver is installed")
    with pytest.raises(rutile.SetupError, match=r"^RUTILE_DEVICE asks for Vulkan, but no Vulkan driver is installed$"):
        doctor._vulkan_devices()
