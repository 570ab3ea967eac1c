"""A Cargo registry in a folder: a Git repository with the index, and the packages under `crates`."""

from __future__ import annotations

import hashlib
import json
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rutile.compiler.rustc.packages import PACKAGES
from rutile.errors import SetupError

_ARCHIVES = "crates"


class Registry:
    def __init__(self, folder: Path) -> None:
        """Opens a registry, or makes one in a folder that is new or empty."""
        self.folder = folder.resolve()
        is_ours = all((self.folder / name).exists() for name in ("config.json", ".git", _ARCHIVES))
        if not is_ours and self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise SetupError(f"{folder} is neither an empty folder nor a registry that Rutile made")
        if not shutil.which("git"):
            raise SetupError("the index of a registry is a Git repository, and there is no `git`")
        self.url = self.folder.as_uri()
        if not is_ours:
            (self.folder / _ARCHIVES).mkdir(parents=True)
            (self.folder / ".gitignore").write_text(f"/{_ARCHIVES}\n")
            download = f"{self.url}/{_ARCHIVES}/{{crate}}-{{version}}.crate"
            (self.folder / "config.json").write_text(json.dumps({"dl": download}) + "\n")
            self._git("init")

    def archive(self, package: Mapping[str, Any]) -> Path:
        """Gives the place of a package, which is described as by `cargo metadata`."""
        return self.folder / _ARCHIVES / f"{package['name']}-{package['version']}.crate"

    def require_new(self, package: Mapping[str, Any]) -> None:
        """Refuses a version that is here already. Lock files hold its checksum, so it can never be replaced."""
        if self.archive(package).exists():
            raise SetupError(f"{self.folder} already has {package['name']} {package['version']}; raise the version")

    def add(self, package: Mapping[str, Any], archive: Path) -> None:
        self.require_new(package)
        entry = {
            "name": package["name"],
            "vers": package["version"],
            "deps": list(self._dependencies(package)),
            "cksum": hashlib.sha256(archive.read_bytes()).hexdigest(),
            "features": package["features"],
            "links": package["links"],
            "rust_version": package["rust_version"],
            "v": 2,
        }
        name = package["name"].lower()
        parent = {1: "1", 2: "2", 3: f"3/{name[0]}"}.get(len(name), f"{name[:2]}/{name[2:4]}")
        (self.folder / parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(archive, self.archive(package))
        with (self.folder / parent / name).open("a") as lines:
            lines.write(json.dumps(entry) + "\n")
        self._git("add", "--all")
        identity = ("-c", "user.name=Rutile", "-c", "user.email=", "-c", "commit.gpgsign=false")
        self._git(*identity, "commit", f"--message=Add {package['name']} {package['version']}")

    def _dependencies(self, package: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Lists what a package needs. Rutile's crates, and those that it reaches by a path, are in this registry."""
        for each in (each for each in package["dependencies"] if each["kind"] != "dev"):
            source = (each["source"] or "").removeprefix("registry+")
            if source.startswith("git+"):
                raise SetupError(f"{package['name']} takes {each['name']} from Git, which a registry cannot follow")
            yield {
                "name": each["rename"] or each["name"],
                "package": each["name"] if each["rename"] else None,
                "req": each["req"],
                "features": each["features"],
                "optional": each["optional"],
                "default_features": each["uses_default_features"],
                "target": each["target"],
                "kind": each["kind"] or "normal",
                "registry": None if each["name"] in PACKAGES or source in ("", self.url) else source,
            }

    def _git(self, *words: str) -> None:
        done = subprocess.run(["git", *words], cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SetupError(f"git failed in {self.folder}:\n{done.stderr.strip()}")
