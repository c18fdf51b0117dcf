"""The build hook that compiles the CPU kernels at install, once for each instruction set.

Compiling takes minutes, so a library is kept if nothing that it was built from has changed.
"""

import hashlib
import importlib.metadata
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

SOURCES = "tidar_jax/kernels/cpu"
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
        built, stamp = Path(self.root, library), Path(self.root, f"{library}.inputs")
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        command = [*compiler, *FLAGS, *INSTRUCTION_SETS[name], "-shared", "-fPIC", "-pthread"]
        command += [f"{SOURCES}/handlers.cc", "-o", library]
        try:
            digest = self._digest_of_inputs(compiler, command)
            if not (built.exists() and stamp.exists() and stamp.read_text() == digest):
                for file in (stamp, built):  # an interrupted build must leave neither
                    file.unlink(missing_ok=True)
                subprocess.run([*command, f"-I{headers}"], cwd=self.root, check=True)
                stamp.write_text(digest)
        except (OSError, subprocess.CalledProcessError) as error:
            built.unlink(missing_ok=True)  # it may be from an earlier source
            self.app.display_warning(f"The {name} kernels were not built: {error}")
            return None
        return library

    def _digest_of_inputs(self, compiler: list[str], command: list[str]) -> str:
        """jaxlib's version stands for its headers, whose folder is new in each build."""
        compiler_version = subprocess.run([*compiler, "--version"], capture_output=True).stdout
        tools = (compiler_version, importlib.metadata.version("jaxlib"), next(platform_tags()))
        files = sorted(Path(self.root, SOURCES).rglob("*"))
        sources = [file.read_bytes() for file in files if file.suffix in (".cc", ".h")]
        return hashlib.sha256(repr((command, tools, sources)).encode()).hexdigest()
