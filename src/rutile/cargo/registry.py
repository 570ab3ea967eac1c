"""A Cargo registry in a folder: a Git repository with the index, and the packages under `crates`."""

from __future__ import annotations

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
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

    def require_dependencies(self, package: Mapping[str, Any]) -> None:
        """Refuses a package whose users could not get what it depends on."""
        for each in package["dependencies"]:
            if each["kind"] == "dev" or each["name"] in PACKAGES:
                continue
            if (each["source"] or "").startswith("git+"):
                raise SetupError(f"{package['name']} takes {each['name']} from Git, which a registry cannot follow")
            if self._source(each) == self.url and not self._entries(each["name"]).exists():
                raise SetupError(
                    f"{package['name']} depends on {each['name']}, which {self.folder} lacks; "
                    "run `cargo rutile publish` in that package first"
                )

    def add(self, package: Mapping[str, Any], archive: Path) -> None:
        self.require_new(package)
        content = self._repacked(package, archive)
        entry = {
            "name": package["name"],
            "vers": package["version"],
            "deps": list(self._dependencies(package)),
            "cksum": hashlib.sha256(content).hexdigest(),
            "features": package["features"],
            "links": package["links"],
            "rust_version": package["rust_version"],
            "v": 2,
        }
        entries = self._entries(package["name"])
        entries.parent.mkdir(parents=True, exist_ok=True)
        self.archive(package).write_bytes(content)
        with entries.open("a") as lines:
            lines.write(json.dumps(entry) + "\n")
        self._git("add", "--all")
        identity = ("-c", "user.name=Rutile", "-c", "user.email=", "-c", "commit.gpgsign=false")
        self._git(*identity, "commit", f"--message=Add {package['name']} {package['version']}")

    def _entries(self, name: str) -> Path:
        """Gives the file of the index that lists a package's versions."""
        name = name.lower()
        return self.folder / {1: "1", 2: "2", 3: f"3/{name[0]}"}.get(len(name), f"{name[:2]}/{name[2:4]}") / name

    def _source(self, dependency: Mapping[str, Any]) -> str:
        """Gives the index of a dependency. Rutile's crates are here, and so is one with a path and no `registry`."""
        named = dependency["registry"] or (dependency["source"] or "").removeprefix("registry+")
        return self.url if dependency["name"] in PACKAGES or not named else str(named)

    def _repacked(self, package: Mapping[str, Any], archive: Path) -> bytes:
        """Gives a package whose manifest agrees with the index on where its dependencies are.

        `cargo vendor` and `cargo install` go by the manifest, which would send them to the public registry or to none.
        """
        here = {each["rename"] or each["name"] for each in package["dependencies"] if self._source(each) == self.url}

        def point_here(table: re.Match[str]) -> str:
            others = re.sub(r"(?m)^registry-index = .*\n", "", table["keys"])
            return f"{table['heading']}registry-index = {json.dumps(self.url)}\n{others}"

        # Cargo has normalised the manifest, so each dependency has a table of its own.
        heading = rf"\[(.+[.-])?dependencies\.({'|'.join(map(re.escape, here))})\]\n"
        tables = rf"(?m)^(?P<heading>{heading})(?P<keys>([^\[\n].*\n)*)"
        packed = io.BytesIO()
        with tarfile.open(archive) as old, tarfile.open(mode="w:gz", fileobj=packed, format=tarfile.GNU_FORMAT) as new:
            for member in old.getmembers():
                file = old.extractfile(member)
                if file and member.name.partition("/")[2] == "Cargo.toml":
                    manifest = re.sub(tables, point_here, file.read().decode()).encode()
                    file, member.size = io.BytesIO(manifest), len(manifest)
                new.addfile(member, file)
        return packed.getvalue()

    def _dependencies(self, package: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        for each in (each for each in package["dependencies"] if each["kind"] != "dev"):
            yield {
                "name": each["rename"] or each["name"],
                "package": each["name"] if each["rename"] else None,
                "req": each["req"],
                "features": each["features"],
                "optional": each["optional"],
                "default_features": each["uses_default_features"],
                "target": each["target"],
                "kind": each["kind"] or "normal",
                "registry": None if self._source(each) == self.url else self._source(each),
            }

    def _git(self, *words: str) -> None:
        done = subprocess.run(["git", *words], cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SetupError(f"git failed in {self.folder}:\n{done.stderr.strip()}")
