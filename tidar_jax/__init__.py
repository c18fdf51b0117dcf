"""TiDAR in JAX: one transformer drafts and verifies, to decode faster with the same output."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tidar_jax.decoding.settings import Settings
    from tidar_jax.decoding.tokens import Decoded, decode_tokens
    from tidar_jax.engine.decode import decode, stream
    from tidar_jax.engine.engine import Engine
    from tidar_jax.engine.forward import ForwardOutput, forward
    from tidar_jax.engine.loading.model import Model, load
    from tidar_jax.engine.reply import Chunk, Completion, TokenLogprob
    from tidar_jax.library import Run, evaluate, export, teach, train

__version__ = "0.2.0"
__all__ = [
    "Chunk",
    "Completion",
    "Decoded",
    "Engine",
    "ForwardOutput",
    "Model",
    "Run",
    "Settings",
    "TokenLogprob",
    "decode",
    "decode_tokens",
    "evaluate",
    "export",
    "forward",
    "load",
    "stream",
    "teach",
    "train",
]
_NAMES_BY_MODULE = {
    "decoding.settings": ("Settings",),
    "decoding.tokens": ("Decoded", "decode_tokens"),
    "engine.decode": ("decode", "stream"),
    "engine.engine": ("Engine",),
    "engine.forward": ("ForwardOutput", "forward"),
    "engine.loading.model": ("Model", "load"),
    "engine.reply": ("Chunk", "Completion", "TokenLogprob"),
    "library": ("Run", "evaluate", "export", "teach", "train"),
}


def __getattr__(name: str) -> Any:
    """Imports a name at its first use, so that a command that needs no JAX starts at once."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
