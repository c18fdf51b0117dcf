"""TiDAR in JAX: one transformer drafts and verifies, to decode faster with the same output."""

from tidar_jax.decoding.state import Settings
from tidar_jax.decoding.tokens import decode_tokens
from tidar_jax.engine.decode import decode
from tidar_jax.engine.model import Model, load
from tidar_jax.engine.requests import Completion

__all__ = ["Completion", "Model", "Settings", "decode", "decode_tokens", "load"]
