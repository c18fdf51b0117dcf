"""What a measurement ran on."""

import contextlib
import os
import platform
import re
from pathlib import Path

import jax


def describe() -> str:
    processor = platform.machine()
    with contextlib.suppress(OSError):
        processor = [
            *re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()),
            processor,
        ][0]
    return f"{os.cpu_count()} cores of {processor}, jax {jax.__version__}"
