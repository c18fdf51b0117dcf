"""What a step costs on this device. It starts from an estimate, and learns from the steps that run.

The estimate has four parts: the products with the weights, attention, sampling, and drafting. A
Kalman filter keeps the logarithm of a factor on each, and of one on the whole. The whole may drift
quickly, as when another program takes a core. The parts drift slowly, and back to the estimate.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tidar_jax import device
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.tree import BEAM
from tidar_jax.kernels import native
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import active_weights
from tidar_jax.model.params import Params
from tidar_jax.model.quantization import MASK_LAYERS


class Rates(NamedTuple):
    """Rough rates, for a millisecond."""

    weight_bytes: float
    cache_bytes: float
    attention_flops: float
    sampled_scores: float
    free_tokens: float
    """Those whose arithmetic takes about as long as reading the weights."""


CPU, ACCELERATOR = Rates(2e7, 1e7, 6e7, 1e5, 2), Rates(1e9, 1e9, 1e11, 1e8, 128)
FREE_TOKENS = {"dotprod": 4, "avx2": 4.4, "avxvnni": 6, "avx512": 7, "avx512vnni": 7}
CALL_MS, DEPTH_MS = 0.4, 0.1
"""Beside their arithmetic: calling a program, and each depth of drafts."""
SHARED_ROUTING = 0.75
"""Neighbouring tokens often choose the same experts: n of them read as many experts as
`n ** SHARED_ROUTING` tokens would that chose at random."""
QUANTIZED_SHARE = 0.6
"""The time that weights in 8 bits take, as a share of what they would take unrounded."""

KNOTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024])
"""The products have a factor at each of these token counts, and drafting at each count of rows."""
WHOLE, ATTENTION, SAMPLING = 0, 1, 2
PRODUCTS, DRAFTING = slice(3, 3 + len(KNOTS)), slice(3 + len(KNOTS), 3 + 2 * len(KNOTS))
NOISE, DRIFT, DOUBT, MEMORY = 0.06, 0.02, 0.3, 2000
"""Standard deviations: of one timing, of the whole's drift in a step, and of a part's estimate.
And the timings after which a part that was not seen again is mostly forgotten."""


class Load(NamedTuple):
    """What a pass has to do. Each may be an array, for several passes to choose from."""

    tokens: Any
    """A mask counts by its share of the layers."""
    scored: Any = 0
    sampled: Any = 0
    cached: Any = 0
    """Earlier tokens whose keys and values it reads."""
    attended: Any = 0
    """Pairs of a token and an earlier one."""


class Costs:
    def __init__(self, params: Params) -> None:
        config, drafting = params.config, params.drafting
        rates = CPU if device.current().is_host else ACCELERATOR
        kernels = str(params.module.cpu_kernels and native.instruction_set())
        self._free, weights = FREE_TOKENS.get(kernels, rates.free_tokens), weights_read(config)
        self._read_ms = (
            params.backbone_bytes / rates.weight_bytes * weights / stored_weights(config)
        )
        by_tokens = np.array([_layer_weights(config, n**SHARED_ROUTING) for n in KNOTS])
        self._read_growth = by_tokens / by_tokens[0]
        """By token count: the weights that a pass reads, over those that one token reads. In a
        mixture of experts it grows, since more tokens choose more experts."""
        self._head = config.vocab_size * config.width / weights
        self.late = 1 - drafting.entry_layer / config.layers
        """The share of the layers that masks go through, or the size of their own against those."""
        if drafting.dflash:
            self.late = _layer_weights(drafting.dflash.network) / _layer_weights(config)
        numbers = 2 * config.layers * config.head_dim
        cached = numbers * config.kv_heads * np.dtype(params.module.cache_dtype).itemsize
        self._cached_ms = cached / rates.cache_bytes
        self._attended_ms = 2 * numbers * config.heads / rates.attention_flops
        self._sampled_ms = config.vocab_size / rates.sampled_scores
        head = (drafting.shortlist_size or config.vocab_size) + 3 * drafting.head_width
        self._drafting, self._draft_head = drafting, head * config.width / weights
        self._cheaper = QUANTIZED_SHARE if MASK_LAYERS in params.weights else 1

        apart = abs(np.log2(KNOTS) - np.log2(KNOTS)[:, None])
        self._prior = np.eye(DRAFTING.stop) * DOUBT**2
        self._prior[PRODUCTS, PRODUCTS] = self._prior[DRAFTING, DRAFTING] = DOUBT**2 * np.exp(
            -apart / 3
        )
        self._prior[WHOLE, WHOLE] = 1
        self._mean, self._covariance = np.zeros(DRAFTING.stop), self._prior.copy()

    def verify_ms(self, load: Load) -> Any:
        return sum(self._verify_parts(load)) * math.exp(self._mean[WHOLE])

    def draft_ms(self, plan: Plan, rows: int) -> float:
        return self._draft_part(plan, rows) * math.exp(self._mean[WHOLE])

    def learn(self, ms: Any, loads: Sequence[Load], drafts: Sequence[tuple[Plan, int]]) -> None:
        """From the time that some passes and calls of drafting took together."""
        shares = np.zeros(len(self._mean))
        for load in loads:
            products, *others = self._verify_parts(load)
            shares[ATTENTION : SAMPLING + 1] += others
            _share_between_knots(shares[PRODUCTS], load.tokens, products)
        for plan, rows in drafts:
            _share_between_knots(shares[DRAFTING], rows, self._draft_part(plan, rows))
        error = math.log(ms / shares.sum()) - self._mean[WHOLE]
        shares /= shares.sum()
        shares[WHOLE] = 1

        self._mean[1:] *= 1 - 1 / MEMORY
        self._covariance += 2 / MEMORY * (self._prior - self._covariance) * _PARTS
        self._covariance[WHOLE, WHOLE] += DRIFT**2
        spread = self._covariance @ shares
        variance = shares @ spread + NOISE**2
        variance *= max(abs(error) / (2 * math.sqrt(variance)), 1)  # a hiccup counts for little
        self._mean += spread * (error / variance)
        self._covariance -= spread[:, None] * (spread / variance)

    def _pass_ms(self, tokens: Any, reading: Any = 1) -> Any:
        """The longer of the reading and the arithmetic, with the corner between them rounded."""
        return self._read_ms * (reading**4 + (tokens / self._free) ** 4) ** 0.25

    def _verify_parts(self, load: Load) -> tuple[Any, Any, Any]:
        layers = self._pass_ms(load.tokens, np.interp(load.tokens, KNOTS, self._read_growth))
        head = self._pass_ms(load.scored) * (load.scored > 0)
        products = CALL_MS + layers + self._head * (head - layers)
        attention = load.cached * self._cached_ms + load.attended * self._attended_ms
        return (
            products * np.exp(np.interp(load.tokens, KNOTS, self._mean[PRODUCTS])),
            attention * math.exp(self._mean[ATTENTION]),
            load.sampled * self._sampled_ms * math.exp(self._mean[SAMPLING]),
        )

    def _draft_part(self, plan: Plan, rows: int) -> float:
        drafting, ms = self._drafting, CALL_MS
        if masks := plan.masks(drafting):
            if plan.layout != "quadratic":
                ms += self.late * (1 - self._head) * self._cheaper * self._pass_ms(rows * masks)
            depths = masks - 1 + drafting.shift
            width = min(BEAM, plan.draft_len - 1) if plan.layout == "tree" else 1
            if plan.layout != "tree" and not (drafting.head_width or drafting.copy_match):
                depths, width = 1, depths  # all drafts are drawn at once
            ms += depths * (
                self._cheaper * self._draft_head * self._pass_ms(rows * width) + DEPTH_MS
            )
        return ms * math.exp(np.interp(rows, KNOTS, self._mean[DRAFTING]))


_PARTS = np.ones((DRAFTING.stop, DRAFTING.stop))
_PARTS[WHOLE], _PARTS[:, WHOLE], _PARTS[WHOLE, WHOLE] = 0.5, 0.5, 0


def _share_between_knots(shares: np.ndarray, at: Any, amount: Any) -> None:
    above = min(max(int(KNOTS.searchsorted(at)), 1), len(KNOTS) - 1)
    part = min(max((at - KNOTS[above - 1]) / (KNOTS[above] - KNOTS[above - 1]), 0), 1)
    shares[above - 1] += amount * (1 - part)
    shares[above] += amount * part


def weights_read(config: BackboneConfig) -> int:
    """The weights that a pass of one token reads."""
    return _layer_weights(config) + config.vocab_size * config.width


def stored_weights(config: BackboneConfig) -> int:
    """All the weights that a pass could read, with every expert."""
    return _layer_weights(config, math.inf) + config.vocab_size * config.width


def _layer_weights(config: BackboneConfig, tokens: float = 1) -> int:
    return round(sum(active_weights(config, index, tokens) for index in range(config.layers)))
