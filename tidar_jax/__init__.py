"""TiDAR in JAX: one transformer drafts and verifies, to decode faster with the same output."""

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
