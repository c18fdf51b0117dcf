"""Makes a server's engines, and chooses their pool and context by the memory that they may use."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from tidar_jax import device
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.prompt_cache.cache import PromptCache
from tidar_jax.engine.prompt_cache.folder import PromptFolder
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.errors import UsageError
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import pages_for
from tidar_jax.model.config import MAX_DRAFT_LEN

log = logging.getLogger(__name__)
MIN_CONTEXT, HEADROOM = 512, MAX_DRAFT_LEN + PAGE_SIZE


class Capacity(NamedTuple):
    context: int
    cache_tokens: int
    idle_tokens: int | None
    """How much of the pool finished texts may fill, if not all."""


def make_engines(
    models: Sequence[Model],
    max_context: int | None,
    sizes: EngineOptions,
    folder: PromptFolder | None = None,
) -> list[Engine]:
    """Creates engines of one size. Their KV caches are fixed, since growing one would recompile."""
    sizes = sizes.model_copy(update={"max_rows": sizes.max_rows or device.current().served_rows})
    context, cache_tokens, idle_tokens = capacity(models, max_context, sizes)
    settings = sizes.model_dump() | {"cache_tokens": cache_tokens, "idle_tokens": idle_tokens}
    models = [model.with_config(context_len=context) for model in models]
    cache = PromptCache(folder, models[0]) if folder else None
    return [Engine(model, **settings, prompt_cache=cache) for model in models]


def capacity(models: Sequence[Model], max_context: int | None, sizes: EngineOptions) -> Capacity:
    """The context is the model's own, unless the pool cannot hold one text of that length."""
    context = models[0].params.config.context_len
    if max_context and max_context > context:
        raise UsageError(f"--max-context {max_context} exceeds the model's context of {context}")
    params = models[0].with_config(context_len=(context := max_context or context)).params
    step, spec = EngineSizes(params, sizes), params.cache_spec

    if sizes.cache_tokens:
        longest = spec.longest_text(pages_for(sizes.cache_tokens), 1, step.budget) - 1
        if longest < context:
            log.warning("--cache-tokens limits the context to %d tokens", longest)
        return Capacity(min(longest, context), sizes.cache_tokens, None)

    def pages_for_guidance(length: int) -> int:
        return spec.pages_needed(2 * (length + HEADROOM), 2, step.budget)  # it takes two rows

    most = usual = min(step.default_pages(model.params, len(models)) for model in models)
    if params.module.cpu_kernels:  # a page takes memory only once it is written
        most = step.pages_within(params, runtime.host_cache_limit(params.weights, len(models)))
    least = pages_for_guidance(max_context or min(context, MIN_CONTEXT))
    pages = max(least, usual, min(most, pages_for_guidance(context)))
    if (longest := spec.longest_text(pages, 1, step.budget) - HEADROOM) < context:
        log.warning("Memory limits the context to %d tokens; --max-context overrides that", longest)
    return Capacity(min(longest, context), pages * PAGE_SIZE, usual * PAGE_SIZE)
