"""A model of the time that a step takes, estimated up front and then learned from timings.

The estimate has four components: matrix products, attention, sampling and drafting. A Kalman filter
tracks the logarithm of a correction factor for each, and of one overall factor. The overall factor
may drift quickly, as when another program takes a core. The components' factors drift slowly, and
decay back to the estimate.
"""

import math
import statistics
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax import device
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.tree import BEAM
from tidar_jax.kernels import native
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import format_of, is_weight
from tidar_jax.model.layer import active_weights, attention_layers
from tidar_jax.model.params import Params
from tidar_jax.model.weights import Weights


class Rates(NamedTuple):
    """Rough device throughputs, per millisecond."""

    weight_bytes: float
    cache_bytes: float
    attention_flops: float
    sampled_scores: float
    free_tokens: float
    """The number of tokens whose arithmetic takes about as long as reading the weights."""


CPU, ACCELERATOR = Rates(2e7, 2e7, 1e8, 1e5, 2), Rates(1e9, 1e9, 1e11, 1e8, 128)
FREE_TOKENS = {"dotprod": 4, "avx2": 4.4, "avxvnni": 6, "avx512": 7, "avx512vnni": 7}
FREE_TOKEN_SHARES = {"Q2_K": 0.55, "Q3_K": 0.7, "IQ4_NL": 0.9, "IQ4_XS": 0.9}
"""Those are for Q4_K. These formats have fewer bytes to read, and no less arithmetic."""
CALL_MS, DEPTH_MS = 0.4, 0.1
"""Fixed overheads: for calling a program, and for each depth of drafts."""
HOST_BASE_ROWS, HOST_TIMINGS = 5, 9
"""The host's work on a step is a fixed part, worth this many rows, and a part for each row. Its
speed is the median of this many timings."""
SHARED_ROUTING = 0.7
"""Neighbouring tokens often choose the same experts: n of them read as many experts as
`n ** SHARED_ROUTING` tokens would that chose at random. This fits Granite 3.1's replies."""
QUANTIZED_SHARE = 0.6
"""The time to read weights in 8 bits, relative to full precision."""

KNOTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024])
"""Correction factors are kept at these token counts for products, and row counts for drafting."""
OVERALL, ATTENTION, SAMPLING = 0, 1, 2
PRODUCTS, DRAFTING = slice(3, 3 + len(KNOTS)), slice(3 + len(KNOTS), 3 + 2 * len(KNOTS))
NOISE = 0.06
"""The standard deviation of one timing's logarithm."""
DRIFT = 0.02
"""The standard deviation of the overall factor's change per step."""
PRIOR = 0.3
"""The standard deviation of a component's factor before any timing."""
MEMORY = 2000
"""The number of timings after which a factor that is no longer observed is mostly forgotten."""


class Load(NamedTuple):
    """The work in one pass. Each field may be an array, to compare several candidate passes."""

    tokens: Any
    """The tokens in the pass. A mask counts as the fraction of the layers that it goes through."""
    scored: Any = 0
    """The tokens whose logits are computed."""
    sampled: Any = 0
    """The tokens that are sampled at a temperature above 0."""
    cached: Any = 0
    """The cached tokens whose keys and values the pass reads."""
    attended: Any = 0
    """The number of query-key pairs in attention."""


class Costs:
    def __init__(self, params: Params) -> None:
        config, drafter = params.config, params.drafter
        rates = CPU if device.current().is_host else ACCELERATOR
        self._free_tokens, weights = _free_tokens(params, rates), weights_read(config)
        size = sum(array.nbytes for array in jax.tree.leaves(_multiplied(params)))
        self._read_ms = size / rates.weight_bytes * weights / stored_weights(config)
        by_tokens = np.array([_layer_weights(config, n**SHARED_ROUTING) for n in KNOTS])
        self._read_growth = by_tokens / by_tokens[0]
        """By token count: the weights that a pass reads, over those that one token reads. In a
        mixture of experts it grows, since more tokens choose more experts."""
        self.has_experts = bool(self._read_growth[-1] > 1)
        self._head_fraction = config.vocab_size * config.width / weights
        self._draft_cost = drafter.cost(config, params.weights)
        self.mask_layer_share = self._draft_cost.layer_share
        """The fraction of layers that masks go through, or a separate drafter's relative size."""
        layers, dtype = attention_layers(config).values(), params.module.backbone_cache_dtype
        numbers = 2 * sum(layer.kv_shape(config)[1] for layer in layers)
        cached = 2 * sum(x.cached_width(config, dtype) for x in layers) * np.dtype(dtype).itemsize
        self._cached_ms = cached / rates.cache_bytes
        self._attended_ms = 2 * numbers * config.heads / rates.attention_flops
        self._sampled_ms = config.vocab_size / rates.sampled_scores
        head = (drafter.shortlist_size or config.vocab_size) * config.width
        head += self._draft_cost.head_weights
        self._drafter, self._draft_head_fraction = drafter, head / weights
        self._draft_read_factor = QUANTIZED_SHARE if self._draft_cost.quantized else 1

        apart = abs(np.log2(KNOTS) - np.log2(KNOTS)[:, None])
        self._prior = np.eye(DRAFTING.stop) * PRIOR**2
        # Factors within about this many doublings of each other move together. Reading more experts
        # makes a smooth curve, where a dense model's time has a knee at an unknown token count.
        doublings = 12 if self.has_experts else 3
        covariance = PRIOR**2 * np.exp(-apart / doublings)
        self._prior[PRODUCTS, PRODUCTS] = self._prior[DRAFTING, DRAFTING] = covariance
        self._prior[OVERALL, OVERALL] = 1
        self._mean, self._covariance = np.zeros(DRAFTING.stop), self._prior.copy()
        self._host_ms_per_row = deque([0.0], HOST_TIMINGS)

    def verify_ms(self, load: Load) -> Any:
        return sum(self._verify_parts(load)) * math.exp(self._mean[OVERALL])

    def draft_ms(self, plan: Plan, rows: int) -> float:
        return self._draft_part(plan, rows) * math.exp(self._mean[OVERALL])

    def host_ms(self, rows: int) -> float:
        """The host's time to record one step and prepare the next."""
        return statistics.median(self._host_ms_per_row) * (HOST_BASE_ROWS + rows)

    def learn_host(self, ms: float, rows: int) -> None:
        self._host_ms_per_row.append(ms / (HOST_BASE_ROWS + rows))

    def learn(self, ms: Any, loads: Sequence[Load], drafts: Sequence[tuple[Plan, int]]) -> None:
        """Updates the factors from the total time of some passes and drafting calls."""
        shares = np.zeros(len(self._mean))
        for load in loads:
            products, *others = self._verify_parts(load)
            shares[ATTENTION : SAMPLING + 1] += others
            _share_between_knots(shares[PRODUCTS], load.tokens, products)
        for plan, rows in drafts:
            _share_between_knots(shares[DRAFTING], rows, self._draft_part(plan, rows))
        error = math.log(ms / shares.sum()) - self._mean[OVERALL]
        shares /= shares.sum()
        shares[OVERALL] = 1

        self._mean[1:] *= 1 - 1 / MEMORY
        self._covariance += 2 / MEMORY * (self._prior - self._covariance) * _DECAY_WEIGHTS
        # The machine's speed drifts throughout a burst. Blaming that on the token counts would make
        # the drafts' prices erratic.
        self._covariance[OVERALL, OVERALL] += DRIFT**2 * max(len(loads), 1)
        spread = self._covariance @ shares
        variance = shares @ spread + NOISE**2
        variance *= max(abs(error) / (2 * math.sqrt(variance)), 1)  # discount outliers
        self._mean += spread * (error / variance)
        self._covariance -= spread[:, None] * (spread / variance)

    def _pass_ms(self, tokens: Any, reading: Any = 1) -> Any:
        """A smooth maximum of the time to read the weights and the time of the arithmetic."""
        return self._read_ms * (reading**4 + (tokens / self._free_tokens) ** 4) ** 0.25

    def _verify_parts(self, load: Load) -> tuple[Any, Any, Any]:
        layers = self._pass_ms(load.tokens, np.interp(load.tokens, KNOTS, self._read_growth))
        head = self._pass_ms(load.scored) * (load.scored > 0)
        products = CALL_MS + layers + self._head_fraction * (head - layers)
        attention = load.cached * self._cached_ms + load.attended * self._attended_ms
        return (
            products * np.exp(np.interp(load.tokens, KNOTS, self._mean[PRODUCTS])),
            attention * math.exp(self._mean[ATTENTION]),
            load.sampled * self._sampled_ms * math.exp(self._mean[SAMPLING]),
        )

    def _draft_part(self, plan: Plan, rows: int) -> float:
        drafter, ms = self._drafter, CALL_MS
        if masks := plan.masks(drafter):
            if plan.layout != "quadratic":
                ms += (
                    self.mask_layer_share
                    * (1 - self._head_fraction)
                    * self._draft_read_factor
                    * self._pass_ms(rows * masks)
                )
            depths = masks - 1 + drafter.shift
            width = min(BEAM, plan.draft_len - 1) if plan.layout == "tree" else 1
            if plan.layout != "tree" and not (self._draft_cost.sequential or drafter.lookup_match):
                depths, width = 1, depths  # all drafts are drawn at once
            ms += depths * (
                self._draft_read_factor * self._draft_head_fraction * self._pass_ms(rows * width)
                + DEPTH_MS
            )
        return ms * math.exp(np.interp(rows, KNOTS, self._mean[DRAFTING]))


_DECAY_WEIGHTS = np.ones((DRAFTING.stop, DRAFTING.stop))
_DECAY_WEIGHTS[OVERALL], _DECAY_WEIGHTS[:, OVERALL], _DECAY_WEIGHTS[OVERALL, OVERALL] = 0.5, 0.5, 0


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


def _multiplied(params: Params) -> Weights:
    """The backbone without its per-layer embeddings: a pass reads only its own tokens' rows."""
    return {n: weight for n, weight in params.weights["backbone"].items() if n != "layer_embedding"}


def _free_tokens(params: Params, rates: Rates) -> float:
    if not params.module.cpu_kernels:
        return float(rates.free_tokens)
    kernels, sizes = str(native.instruction_set()), Counter[str]()
    for weight in jax.tree.leaves(_multiplied(params), is_weight):
        sizes[format_of(weight)] += math.prod(weight.shape)
    [(format, _)] = sizes.most_common(1)
    # IQ4's values have 8 bits, which take two products without VNNI.
    products = 2 if format.startswith("IQ4") and "vnni" not in kernels else 1
    share = FREE_TOKEN_SHARES.get(format, 1) / products
    return share * FREE_TOKENS.get(kernels, rates.free_tokens)


def _layer_weights(config: BackboneConfig, tokens: float = 1) -> int:
    return round(sum(active_weights(config, index, tokens) for index in range(config.layers)))
