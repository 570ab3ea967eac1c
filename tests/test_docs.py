"""The listings in the docs run. A Rust listing that starts with a file name is saved under that name."""

import importlib.util
import re
import shlex

import pytest

import rutile
from support import ROOT, command, finish, start_python

GUIDES = ["docs/tile-guide.md", "docs/guide.md"]
FRAMEWORKS = "docs/frameworks.md"
PAGES = [
    "README.md",
    "docs/checker.md",
    "docs/raw.md",
    "docs/safety.md",
    "docs/from-cuda.md",
    "docs/from-triton.md",
    *GUIDES,
]


def listings(page, folder):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    for language, text in blocks:
        if language == "rust" and (name := re.match(r"// (\w+\.rs)", text)):
            (folder / name[1]).write_text(text)
    return blocks


@pytest.mark.parametrize("page", [*PAGES, FRAMEWORKS])
def test_python_listings(page, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    program = "".join(text for language, text in listings(page, tmp_path) if language == "python")
    assert "rutile" in program
    if page == FRAMEWORKS and not (importlib.util.find_spec("torch") and importlib.util.find_spec("jax")):
        rutile.load(tmp_path / "swish.rs")  # It may be prepared here for a machine that has them.
        pytest.skip("PyTorch and JAX are optional, and are not both installed")
    done = finish(start_python("-c", program, cwd=tmp_path))
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"^print\(.*  # (.*)", program, re.MULTILINE)


@pytest.mark.needs_rust
@pytest.mark.parametrize("page", [*GUIDES, FRAMEWORKS])
def test_the_guides_commands(page, tmp_path):
    lines = [line for language, text in listings(page, tmp_path) if language == "sh" for line in text.splitlines()]
    assert lines
    for line in lines:
        done = command(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
        assert done.returncode == 0, (line, done.stderr)
