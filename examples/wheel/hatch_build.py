"""Compiles the kernels into the wheel, with a module that loads them and gives editors their signatures."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildKernels(BuildHookInterface):
    def initialize(self, version, build_data):
        self.folder = tempfile.TemporaryDirectory()
        bundle = Path(self.folder.name, "kernels.rutile")
        rutile = [sys.executable, "-m", "rutile"]
        source = Path(self.root, "kernels.rs")
        subprocess.run([*rutile, "build", source, "--instance", "convolve<f32|f64>", "-o", bundle], check=True)
        subprocess.run([*rutile, "stubs", bundle], check=True)
        for made in (bundle, bundle.with_suffix(".py")):
            build_data["force_include"][str(made)] = f"fir_filters/{made.name}"
        # The bundle has native code for the CPU device, and none for any one Python.
        build_data.update(pure_python=False, tag=f"py3-none-linux_{platform.machine()}")

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()
