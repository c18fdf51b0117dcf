"""Chooses a layout and K: the most tokens expected for the time that a step is expected to take."""

import functools
import heapq
import logging
import math
import warnings
from dataclasses import replace
from typing import NamedTuple, get_args

from tidar_jax.decoding.state import LayoutName, Plan
from tidar_jax.decoding.tree import BEAM
from tidar_jax.engine import costs
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import projection_specs
from tidar_jax.model.params import Params
from tidar_jax.model.rounding import MASK_LAYERS

log = logging.getLogger(__name__)
UNTRAINED = (
    "this model is not trained to draft, so it only copies from its context; to teach it: "
    "tidar train --config drafter --model.pretrained MODEL"
)
AR = Plan(1)
TREE_SIZES = (3, 4, 6, 8, 12, 16, 24, 32)
UNSEEN = 0.7
"""How often drafts stand on users' prompts, as a share of how often they did in training."""
COPIES = 0.25
"""The share of the masks' misses that copying mends."""
COPY_STARTS, COPY_GOES_ON = 0.24, 0.65
"""With copying alone: how often the first draft stands, and how often each later one then does."""
RIVALS = (0.28, 0.12)
"""Where a first guess is wrong, how often the second is right, and the third."""
ADAPTING = 1.15
"""What a tree gains by taking the shape that each step's drafts call for."""
LONG_COPIES, LONG_COPY_SLOTS = 0.05, 5
"""What a tree gains from copies that run deeper than the masks, by each slot past its third."""
ROUNDED = 0.6
"""The time that weights in 8 bits take, as a share of what they would take unrounded."""
SMALL_OPERATIONS_MS = 0.1
"""What a draft costs beside its matrix products."""
MARGIN = 1.1
"""Drafting must promise this much over AR, since these are estimates."""


class Choice(NamedTuple):
    """The plans that a request may run under. Its text is the same under them all."""

    plans: tuple[Plan, ...]
    drafts_alone: bool = False
    """Only a batch of several rows may fall back to AR."""
    estimate: bool = False
    """Measured costs play no part, so that every process chooses alike."""

    def best(self, model: Model, rows: int) -> Plan:
        def speed(plan: Plan) -> float:
            return tokens_a_step(model.params, plan) / step_ms(
                model.params, plan, rows, self.estimate
            )

        if (self, rows) not in model.best_plans:
            plans = [p for p in self.plans if p != AR or not (self.drafts_alone and rows <= 2)]
            model.best_plans[self, rows] = max(plans, key=speed) if len(plans) > 1 else plans[0]
        return model.best_plans[self, rows]


def prepare_plans(model: Model, options: DecodeOptions) -> None:
    """Measures the cost of a step, if these options leave a plan to choose."""
    fixed = options.mode in ("ar", "diffusion") or options.draft_len == 1
    if not (fixed or (options.draft_len and options.layout)):
        costs.measure_once(model.params)


def choice_for(model: Model, options: DecodeOptions) -> Choice:
    drafting = model.params.drafting
    if options.mode == "diffusion":
        size = options.block_len or options.draft_len or drafting.draft_len
        return Choice((Plan(size, "diffusion"),))
    if options.mode == "ar" or options.draft_len == 1:
        return Choice((AR,))
    if not model.can_draft:
        if options.mode or options.draft_len or options.layout:
            warnings.warn(UNTRAINED, stacklevel=1)  # one place, so that Python shows it once
        elif options.verify == "rejection":  # drafts would give a seed another text
            return Choice((AR,))
        else:
            _say_once(UNTRAINED)

    layouts: tuple[LayoutName, ...] = get_args(LayoutName)
    if options.layout:
        layouts = (options.layout,)
    elif not model.can_draft:
        layouts = ("linear",)
    elif options.ar_mix < 1 or (options.draft_len and not drafting.entry_layer):
        layouts = ("quadratic",)  # a K given for the paper's model is the paper's K
    elif options.verify == "rejection":
        layouts = ("quadratic", "linear")
    chains = range(2, max(drafting.draft_len, 2) + 1) if model.can_draft else TREE_SIZES
    plans = tuple(
        Plan(size, layout)
        for layout in layouts
        for size in (
            [options.draft_len] if options.draft_len else TREE_SIZES if layout == "tree" else chains
        )
    )
    if options.verify == "rejection" or options.ar_mix < 1:
        # Its text depends on the plan, so that must not depend on neighbours or timings.
        return Choice((Choice(plans, estimate=True).best(model, rows=1),))
    if options.draft_len or options.layout:
        return Choice(plans)
    return Choice((AR, *plans), drafts_alone=options.mode == "tidar" or not model.can_draft)


@functools.cache
def _say_once(notice: str) -> None:
    log.warning(notice)


def tokens_a_step(params: Params, plan: Plan) -> float:
    """As if each draft stood as often as the first, once those before it have."""
    drafting = params.drafting
    if not drafting.mask_embeddings:
        return 1 + COPY_STARTS * sum(COPY_GOES_ON**depth for depth in range(plan.draft_len - 1))
    miss = (1 - UNSEEN * drafting.acceptance) * (1 - COPIES * bool(drafting.copy_match))
    doubt = min(miss, 1 - miss)  # a drafter whose first guess is poor has no good second
    chances = [1 - miss, *(doubt * share for share in RIVALS if plan.layout == "tree")]
    deepest = min(plan.draft_len, drafting.draft_len) - 1
    total, tips = 0.0, [(-1.0, 0)]
    for _ in range(plan.draft_len):
        chance, depth = heapq.heappop(tips) if tips else (0.0, deepest)
        total -= chance
        for child in chances if depth < deepest else ():
            heapq.heappush(tips, (chance * child, depth + 1))
    if plan.layout != "tree":
        return total
    spare = min(max(plan.draft_len - 3, 0), LONG_COPY_SLOTS) * bool(drafting.copy_match)
    return 1 + (total - 1) * ADAPTING + spare * LONG_COPIES


def step_ms(params: Params, plan: Plan, rows: int, estimate: bool = False) -> float:
    """Each part costs a whole pass's time for its tokens, times its share of the weights."""
    pass_ms = functools.partial(costs.pass_ms, params, estimate=estimate)
    if plan == AR:
        return pass_ms(rows) / MARGIN
    config, drafting, size = params.config, params.drafting, plan.draft_len
    weights = weights_read(config)
    late = (weights - weights_read(replace(config, layers=drafting.entry_layer))) / weights
    head = ((drafting.shortlist_size or config.vocab_size) + 3 * drafting.head_width) * config.width

    masks, cheaper = plan.masks(drafting), ROUNDED if MASK_LAYERS in params.weights else 1
    ms = pass_ms(rows * size)
    if not masks:
        return ms
    if plan.layout == "quadratic":
        ms += late * (pass_ms(rows * size * (1 + masks)) - ms)
    else:
        ms += late * cheaper * pass_ms(rows * masks)
    depths, width = masks - 1 + drafting.shift, min(BEAM, size - 1) if plan.layout == "tree" else 1
    if plan.layout != "tree" and not (drafting.head_width or drafting.copy_match):
        depths, width = 1, depths  # all drafts are drawn at once
    head_ms = cheaper * head / weights * pass_ms(rows * width)
    return ms + depths * (head_ms + SMALL_OPERATIONS_MS)


def weights_read(config: BackboneConfig) -> int:
    """By a whole pass."""
    layer = sum(math.prod(spec.shape) for spec in projection_specs(config).values())
    return config.layers * layer + config.vocab_size * config.width
