"""TiDAR in JAX: one transformer drafts and verifies, to decode faster with the same output."""

from tidar_jax.decoding.state import Settings
from tidar_jax.decoding.tokens import decode_tokens
from tidar_jax.engine.decode import decode, stream
from tidar_jax.engine.model import Model, load
from tidar_jax.engine.reply import Chunk, Completion

__all__ = ["Chunk", "Completion", "Model", "Settings", "decode", "decode_tokens", "load", "stream"]
