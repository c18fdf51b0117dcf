"""The engine's sizes, and the few static shapes that follow from them."""

import bisect
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax import device
from tidar_jax.decoding.settings import AR, Features, Plan
from tidar_jax.decoding.work import Shape
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.scheduling.filling import MAX_PROMPTS
from tidar_jax.engine.scheduling.step import Step
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import pages_for
from tidar_jax.model.cache.spec import MAX_TEXT_PAGES
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.model.params import Params

BUDGET_KERNELS, SMALL_STEP = 48, 12
"""The two sizes of step on the CPU kernels, in tokens. Padding is free there, so two suffice."""
SEGMENT_WIDTH = 16
"""The most tokens in a segment, unless a plan has more. A longer prompt chunk takes several."""


class PaddedSizes(NamedTuple):
    shape: Shape
    rows: int
    """The most rows that decode."""
    prompt_segments: int
    """The most segments that hold prompt tokens."""


class EngineSizes:
    def __init__(self, params: Params, options: EngineOptions) -> None:
        defaults, self.drafter = device.current(), params.drafter
        self.skips_padding = params.module.cpu_kernels
        self.max_rows = options.max_rows or defaults.max_rows
        self.rows = max(self.max_rows, 2)
        usual = BUDGET_KERNELS if self.skips_padding else defaults.token_budget
        self.budget = options.token_budget or max(usual, self.rows + SEGMENT_WIDTH)
        parts = [self.budget // divisor for divisor in defaults.budget_divisors]
        smaller = [SMALL_STEP] if self.skips_padding else parts
        self.buckets = sorted({size for size in smaller if 0 < size < self.budget} | {self.budget})
        """The sizes that a step's real tokens are padded to."""
        self.draft_rows = sorted({min(size, self.rows) for size in defaults.draft_rows})
        """The numbers of rows that a drafting program takes. More rows need several calls."""
        self._branches_cheaply = defaults.branches_cheaply
        self.least_features = Features.SAMPLING if self._branches_cheaply else Features.GREEDY
        """Every program has at least these."""
        self.most_features = self.least_features
        """The most that any request has needed."""
        self.table_len = pages_for(params.config.context_len + MAX_DRAFT_LEN)

    @property
    def runs_bursts(self) -> bool:
        """A burst's shape holds all of a plan's drafts, so it pays only where padding is free."""
        return self.skips_padding

    def expect(self, features: Features) -> None:
        """A CPU skips the features that no row uses, so one program serves all of its steps.

        Elsewhere, once more than greedy decoding is expected, greedy steps use the programs that
        sample, so that fewer must compile.
        """
        self.most_features = max(self.most_features, features)
        cheap = Features.ALL if self._branches_cheaply else Features.SAMPLING
        self.least_features = min(self.most_features, cheap)

    def features_of(self, step: Step) -> Features:
        if self.least_features == self.most_features:
            return self.least_features
        requests = (*step.decoding, *(chunk.request for chunk in step.chunks))
        return max(self.least_features, *(request.options.features for request in requests))

    def step(
        self, tokens: int, features: Features, widest: int = 1, plan: Plan = AR
    ) -> PaddedSizes:
        """Pads a step of `tokens` real tokens, at most `widest` per row, with `plan`'s masks."""
        needed = max(tokens, plan.draft_len)
        size = next((size for size in self.buckets if size >= needed), bucket(needed))
        wide = max(widest, plan.draft_len) > SEGMENT_WIDTH
        width = min(size, MAX_DRAFT_LEN if wide else SEGMENT_WIDTH)
        masks = plan.masks_in_pass(self.drafter)
        masks = min(size * masks, max(self.budget, 2 * plan.draft_len * masks))
        rows = min(self.rows, size // plan.draft_len if plan.diffusion else size)
        prompt_segments = min(size, size // width + MAX_PROMPTS)
        return PaddedSizes(Shape(size, width, masks, plan, features), rows, prompt_segments)

    def padded(self, tokens: Any) -> Any:
        """The tokens that a step of this many real tokens spends time on."""
        if self.skips_padding:
            return tokens
        index = np.minimum(np.searchsorted(self.buckets, tokens), len(self.buckets) - 1)
        return np.maximum(np.take(self.buckets, index), tokens)

    def draft_calls(self, rows: list[list[int]]) -> list[tuple[list[int], int]]:
        """Groups the rows, and pads each group to a size. A request's rows stay together."""
        groups: list[list[int]] = []
        for request_rows in rows:
            if not groups or len(groups[-1]) + len(request_rows) > self.draft_rows[-1]:
                groups.append([])
            groups[-1] += request_rows
        return [(group, min(n for n in self.draft_rows if n >= len(group))) for group in groups]

    def default_pages(self, params: Params, replicas: int = 1) -> int:
        """The pages that memory allows, but no more than the rows could fill."""
        budget = runtime.cache_budget(params.local_devices)
        if device.current().is_host:
            budget = min(budget, runtime.host_cache_limit(params.weights, replicas))
        return self.pages_within(params, budget)

    def pages_within(self, params: Params, budget: int) -> int:
        """The same, for this many bytes on each device."""
        sizes = range(2, MAX_TEXT_PAGES)
        pages = 1 + bisect.bisect_right(sizes, budget, key=lambda n: _pool_bytes(params, n))
        # Rounding down lets a later start with a little less memory use the compilation cache.
        pages -= pages % max(bucket(pages) // 32, 1)
        tokens = self.rows * self.table_len * PAGE_SIZE
        return min(pages, params.cache_spec.pages_needed(tokens, self.rows, self.budget))


def _pool_bytes(params: Params, pages: int) -> int:
    """On each device."""
    shapes = jax.tree.leaves(params.pool_shapes(pages))
    shards = [s.sharding.shard_shape(s.shape) if s.sharding else s.shape for s in shapes]
    return sum(math.prod(n) * s.dtype.itemsize for n, s in zip(shards, shapes, strict=True))


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()
