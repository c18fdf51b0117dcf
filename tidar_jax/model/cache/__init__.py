"""The cache on the device. `engine/scheduling/memory.py` decides which row holds which page."""

from tidar_jax.model.cache.groups import pages_for
from tidar_jax.model.cache.state import (
    NO_PAGE,
    Address,
    Cache,
    Pool,
    StoredStates,
    storage_dtype,
    write,
)

__all__ = [
    "NO_PAGE",
    "Address",
    "Cache",
    "Pool",
    "StoredStates",
    "pages_for",
    "storage_dtype",
    "write",
]
