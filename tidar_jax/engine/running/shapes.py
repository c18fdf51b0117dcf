"""The engine's sizes, and the few static shapes that follow from them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax import device
from tidar_jax.decoding.settings import AR, Plan
from tidar_jax.decoding.work import Shape
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.scheduling.scheduler import MAX_PROMPTS
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import pages_for
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.model.params import Params

BUDGET_KERNELS = 48
SMALL_STEP, SEGMENT_WIDTH = 12, 16


class StepShape(NamedTuple):
    shape: Shape
    rows: int
    chunks: int


class Sizes:
    def __init__(self, params: Params, options: EngineOptions) -> None:
        defaults, self.drafting = device.current(), params.drafting
        self.skips_padding = params.module.cpu_kernels
        self.max_rows = options.max_rows or defaults.max_rows
        self.rows = max(self.max_rows, 2)
        usual = BUDGET_KERNELS if self.skips_padding else defaults.token_budget
        self.budget = options.token_budget or max(usual, self.rows + SEGMENT_WIDTH)
        smaller = [SMALL_STEP] if self.skips_padding else [self.budget // n for n in (64, 16, 4, 2)]
        self.buckets = sorted({size for size in smaller if 0 < size < self.budget} | {self.budget})
        """Of a step's clean tokens."""
        self.draft_rows = sorted({min(size, self.rows) for size in defaults.draft_rows})
        """One program drafts for this many rows. More take several calls."""
        self.extras = False
        """Set for good by the first request that needs them, or by a warm-up."""
        self.table_len = pages_for(params.config.context_len + MAX_DRAFT_LEN)

    @property
    def runs_bursts(self) -> bool:
        """A burst's shape holds all of a plan's drafts, so it pays only where padding is free."""
        return self.skips_padding

    def step(self, tokens: int, widest: int = 1, plan: Plan = AR) -> StepShape:
        """For this many clean tokens, and `widest` in one row. `plan` is that of the masks."""
        needed = max(tokens, plan.draft_len)
        size = next((size for size in self.buckets if size >= needed), bucket(needed))
        wide = max(widest, plan.draft_len) > SEGMENT_WIDTH
        width = min(size, MAX_DRAFT_LEN if wide else SEGMENT_WIDTH)
        masks = plan.masks_in_pass(self.drafting)
        masks = min(size * masks, max(self.budget, 2 * plan.draft_len * masks))
        rows = min(self.rows, size // plan.draft_len if plan.diffusion else size)
        chunks = min(size, size // width + MAX_PROMPTS)
        return StepShape(Shape(size, width, masks, plan, self.extras), rows, chunks)

    def padded(self, tokens: Any) -> Any:
        """The clean tokens that a step pays for."""
        if self.skips_padding:
            return tokens
        index = np.minimum(np.searchsorted(self.buckets, tokens), len(self.buckets) - 1)
        return np.maximum(np.take(self.buckets, index), tokens)

    def draft_calls(self, rows: list[list[int]]) -> list[tuple[list[int], int]]:
        """Groups the rows, and pads each group to a size. A request's rows stay together."""
        groups: list[list[int]] = []
        for own in rows:
            if not groups or len(groups[-1]) + len(own) > self.draft_rows[-1]:
                groups.append([])
            groups[-1] += own
        return [(group, min(n for n in self.draft_rows if n >= len(group))) for group in groups]

    def default_pages(self, params: Params) -> int:
        """What memory allows, and no more than every row could fill."""
        shapes = jax.tree.leaves(params.pool_shapes(1))
        shards = [s.sharding.shard_shape(s.shape) if s.sharding else s.shape for s in shapes]
        page = sum(int(np.prod(n)) * s.dtype.itemsize for n, s in zip(shards, shapes, strict=True))
        pages = max(runtime.cache_budget() // page, 1)
        # Rounded, so that the compilation cache serves a later start with a little less memory.
        pages -= pages % max(bucket(pages) // 32, 1)
        tokens = self.rows * self.table_len * PAGE_SIZE
        return min(pages, params.cache_spec.pages_needed(tokens, self.rows, self.budget))


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()
