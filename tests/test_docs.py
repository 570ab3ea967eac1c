"""The listings in the docs run. A Rust listing that starts with a file name is saved under that name."""

import re
import shlex

import pytest

from support import ROOT, command, finish, start_python

GUIDES = ["docs/tile-guide.md", "docs/guide.md"]
PAGES = ["README.md", "docs/checker.md", "docs/raw.md", "docs/safety.md", *GUIDES]


def listings(page, folder):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    for language, text in blocks:
        if language == "rust" and (name := re.match(r"// (\w+\.rs)", text)):
            (folder / name[1]).write_text(text)
    return blocks


@pytest.mark.parametrize("page", PAGES)
def test_python_listings(page, tmp_path):
    program = "".join(text for language, text in listings(page, tmp_path) if language == "python")
    assert "rutile" in program
    done = finish(start_python("-c", program, cwd=tmp_path))
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"^print\(.*  # (.*)", program, re.MULTILINE)


@pytest.mark.needs_rust
@pytest.mark.parametrize("page", GUIDES)
def test_the_guides_commands(page, tmp_path):
    lines = [line for language, text in listings(page, tmp_path) if language == "sh" for line in text.splitlines()]
    assert lines
    for line in lines:
        done = command(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
        assert done.returncode == 0, (line, done.stderr)
