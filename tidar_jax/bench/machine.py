"""What a measurement ran on."""

import os
import platform

import jax

from tidar_jax.engine.model import Model


def describe(model: Model) -> dict[str, str]:
    host = f"{os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}"
    return {"compute_path": model.compute_path, "host": host}
