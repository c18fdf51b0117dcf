"""The build hook that compiles the CPU kernels at install, once for each instruction set."""

import importlib.util
import os
import platform
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fvisibility=hidden", "-DNDEBUG"]
FLAGS += ["-w", "-Wno-psabi"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw"]
    INSTRUCTION_SETS |= {"avx2": AVX2, "avxvnni": [*AVX2, "-mavxvnni"]}
    INSTRUCTION_SETS |= {"avx512": AVX512, "avx512vnni": [*AVX512, "-mavx512vnni"]}
elif platform.machine() == "aarch64":
    INSTRUCTION_SETS["dotprod"] = ["-march=armv8.2-a+dotprod"]


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            libraries = list(filter(None, threads.map(self._compile, INSTRUCTION_SETS)))
        if not libraries:
            self.app.display_warning("No CPU kernels; decoding will run on XLA.")
            return
        build_data["artifacts"] += libraries
        # The libraries depend on the platform but not on the Python version.
        build_data.update(pure_python=False, tag=f"py3-none-{next(platform_tags())}")

    def _compile(self, name: str) -> str | None:
        """An older compiler may lack one instruction set, and still build the others."""
        jaxlib = importlib.util.find_spec("jaxlib")
        assert jaxlib and jaxlib.origin, "jaxlib is a build requirement"
        headers = Path(jaxlib.origin).parent / "include"
        library = f"tidar_jax/kernels/libtidar_{name}.so"
        Path(self.root, library).unlink(missing_ok=True)  # built from an earlier source
        command = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *INSTRUCTION_SETS[name]]
        command += ["-shared", "-fPIC", "-pthread", f"-I{headers}"]
        command += ["tidar_jax/kernels/cpu/handlers.cc", "-o", library]
        try:
            subprocess.run(command, cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The {name} kernels were not built: {error}")
            return None
        return library
