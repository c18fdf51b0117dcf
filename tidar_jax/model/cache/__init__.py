"""The cache on the device. `engine/scheduling/memory.py` decides which row holds which page.

groups     the kinds of state that a layer keeps, and the division of layers into groups
spec       the stores that a model needs, and their sizes
pages      a store of pages: writing to it, and committing the accepted path
recurrent  a store of recurrent states, and the same for it
state      `Cache`, the pool of stores with each row's tables and length
readers    how attention reaches earlier tokens, with or without a cache
"""

from tidar_jax.model.cache.groups import pages_for
from tidar_jax.model.cache.pages import NO_PAGE
from tidar_jax.model.cache.state import Cache, Pool, StoredStates, TextStates

__all__ = ["NO_PAGE", "Cache", "Pool", "StoredStates", "TextStates", "pages_for"]
