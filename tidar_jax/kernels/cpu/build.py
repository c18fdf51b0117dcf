"""The build hook that compiles the CPU kernels at install, once for each instruction set."""

import importlib.util
import os
import platform
import shlex
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fvisibility=hidden", "-DNDEBUG"]
FLAGS += ["-w", "-Wno-psabi"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512vl", "-mfma"]


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        assert jaxlib and jaxlib.origin, "jaxlib is a build requirement"
        headers = Path(jaxlib.origin).parent / "include"
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        for name, flags in INSTRUCTION_SETS.items():
            library = f"tidar_jax/kernels/libtidar_{name}.so"
            command = [*compiler, *FLAGS, *flags, "-shared", "-fPIC", "-pthread", f"-I{headers}"]
            command += ["tidar_jax/kernels/cpu/handlers.cc", "-o", library]
            try:
                subprocess.run(command, cwd=self.root, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"No CPU kernels ({error}); decoding will run on XLA.")
                return
            build_data["artifacts"].append(library)
            # The libraries depend on the platform but not on the Python version.
            build_data.update(pure_python=False, tag=f"py3-none-{next(platform_tags())}")
