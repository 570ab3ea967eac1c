"""The listings in the docs run. A listing that starts with a file name is saved under that name."""

import importlib.util
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import rutile
from rutile.compiler.targets.nvidia import assembler
from rutile.tools import programs
from tests.support import ROOT, command, finish, on_gpu, on_vulkan, start_python
from tests.vulkan import limits

GUIDES = ["docs/tile-guide.md", "docs/guide.md"]
FRAMEWORKS = "docs/frameworks.md"
VULKAN = pytest.param("docs/vulkan.md", marks=pytest.mark.needs_vulkan)
PAGES = [
    "README.md",
    "docs/checker.md",
    "docs/ops.md",
    "docs/primitives.md",
    "docs/python.md",
    "docs/raw.md",
    "docs/safety.md",
    "docs/from-cuda.md",
    "docs/from-triton.md",
    "docs/from-cuda-oxide.md",
    *GUIDES,
]
ON_GPU = {"profile": "ncu", "debug": "cuda-gdb", "sanitize": "compute-sanitizer"}
ON_CPU = {"profile": "", "debug": "gdb"}
"""The tool that each command needs. An empty one means that it cannot run."""


def listings(page, folder):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    for language, text in blocks:
        if language in ("rust", "python") and (name := re.match(r"(?://|#) (\w+\.(rs|py))", text)):
            (folder / name[1]).write_text(text)
    return blocks


@pytest.mark.parametrize("page", [*PAGES, FRAMEWORKS, VULKAN])
def test_python_listings(page, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    program = "".join(text for language, text in listings(page, tmp_path) if language == "python")
    assert "rutile" in program
    if page == FRAMEWORKS and not (importlib.util.find_spec("torch") and importlib.util.find_spec("jax")):
        rutile.load(tmp_path / "swish.rs")  # It may be prepared here for a machine that has them.
        pytest.skip("PyTorch and JAX are optional, and are not both installed")
    done = finish(start_python("-c", program, cwd=tmp_path))
    if done.returncode and page != VULKAN and on_vulkan() and (reason := limits.REFUSAL.search(done.stderr)):
        pytest.skip(reason[0])
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"^print\(.*  # (.*)", program, re.MULTILINE)


def can_run(line):
    tool = re.match(r"rutile (profile|debug|sanitize)", line)
    needed = (ON_GPU if on_gpu() else ON_CPU).get(tool and tool[1])
    return needed is None or bool(needed and programs.find(needed))


@pytest.mark.needs_rust
@pytest.mark.parametrize(
    "page", [*GUIDES, FRAMEWORKS, "docs/tools.md", "docs/cpp.md", "docs/hopper.md", "docs/architecture.md", VULKAN]
)
def test_the_guides_commands(page, tmp_path):
    if page == "docs/hopper.md":
        listings("docs/tile-guide.md", tmp_path)
    lines = [line for language, text in listings(page, tmp_path) if language == "sh" for line in text.splitlines()]
    assert lines
    for line in filter(can_run, lines):
        done = command(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
        assert done.returncode == 0, (line, done.stderr)
    for language, text in listings(page, tmp_path):
        if language != "c":
            continue
        include = Path(assembler.require_tool("nvcc")).resolve().parent.parent / "include"
        flags = ["-fsyntax-only", "-Werror", "-Wall", "-Ibuild", f"-isystem{include}", "-xc", "-"]
        subprocess.run(["cc", *flags], input=text, text=True, cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")):
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


@pytest.mark.needs_rust
def test_the_cuda_listing_compiles(tmp_path):
    (text,) = (text for language, text in listings("docs/from-cuda.md", tmp_path) if language == "cpp")
    (tmp_path / "sums.cu").write_text(text)
    subprocess.run([assembler.require_tool("nvcc"), "-ptx", "sums.cu"], cwd=tmp_path, check=True)
    assert "block_sums" in (tmp_path / "sums.ptx").read_text()
