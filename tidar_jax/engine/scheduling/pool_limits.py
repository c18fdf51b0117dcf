"""How large an engine's pool is, how much of it finished texts may fill, and what a reply may."""

from tidar_jax import device
from tidar_jax.engine.prepare import PromptTooLongError
from tidar_jax.engine.request import Request
from tidar_jax.engine.scheduling.memory import CacheMemory
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import pages_for
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.model.params import Params

IDLE_DIVISOR_ON_HOST = 4
"""On a CPU a page takes memory once it is written, so finished texts keep only 1/4 of the pool."""
DRAFT_PAGES = 2 * pages_for(MAX_DRAFT_LEN)
"""Pages beyond `cache_tokens`, for drafts. With them, a reply that fills the pool ends at the same
token under every plan."""
LONG_TEXTS_KEPT = 2
"""Whatever `idle_tokens` is, finished texts may fill this many times the longest prompt so far, so
that an agent and its subagent do not evict each other."""


class PoolLimits:
    def __init__(
        self, params: Params, step_len: int, cache_tokens: int | None, idle_tokens: int | None
    ) -> None:
        self._spec, self._context, self._step_len = (
            params.cache_spec,
            params.config.context_len,
            step_len,
        )
        self._cache_tokens, self.idle_tokens = cache_tokens, idle_tokens

    @property
    def fixed_pages(self) -> int | None:
        """None for a pool of the default size, which may grow."""
        return pages_for(self._cache_tokens) + DRAFT_PAGES if self._cache_tokens else None

    def new_memory(self, pages: int) -> CacheMemory:
        idle_pages = pages_for(self.idle_tokens) if self.idle_tokens else None
        if device.current().is_host and not self._cache_tokens:
            idle_pages = idle_pages or pages // IDLE_DIVISOR_ON_HOST
        return CacheMemory(self._spec, pages, self._step_len, idle_pages)

    def expect(self, request: Request, memory: CacheMemory) -> None:
        if (
            self.idle_tokens
            and (wanted := LONG_TEXTS_KEPT * len(request.prompt)) > self.idle_tokens
        ):
            self.idle_tokens = wanted
            memory.limit_idle(pages_for(wanted))

    def max_reply_len(self, request: Request) -> int:
        lengths = [len(prompt) for prompt in request.prompts]
        limit = min(request.options.longest_reply, self._context - max(lengths))
        if not self._cache_tokens:
            return limit
        rows = len(lengths)
        size = self._spec.longest_text(pages_for(self._cache_tokens), rows, self._step_len)
        if (in_pool := (size - sum(lengths)) // rows - 1 - PAGE_SIZE * (rows - 1)) < 1:
            raise PromptTooLongError(
                f"the prompt has {sum(lengths)} tokens, and leaves no room for a reply in a "
                f"pool of {size}; raise cache_tokens",
                sum(lengths),
            )
        return min(limit, in_pool)
