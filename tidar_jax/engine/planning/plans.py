"""Chooses a request's plan from its options: the layout, and the most tokens that a step verifies.

The choice uses no measured time, so it is the same in every process. The planner then decides, at
each step, how much of the plan is worth running.
"""

import functools
import logging
import math
import warnings
from typing import cast, get_args

import numpy as np

from tidar_jax import device
from tidar_jax.decoding.settings import LayoutName, Plan
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.planning import acceptance
from tidar_jax.engine.planning.costs import Costs, Load
from tidar_jax.engine.planning.policy import Policy

log = logging.getLogger(__name__)
UNTRAINED = (
    "this model is not trained to draft, so it drafts only by prompt lookup; to train a drafter, "
    "run: tidar teach MODEL"
)
FEW_ROWS = 2
"""While at most this many rows are running, a request always drafts if it has `mode="tidar"`, or if
it drafts by prompt lookup alone, which costs almost nothing."""


class Plans:
    def __init__(self, model: Model) -> None:
        self.drafter, self.has_trained_drafter = model.params.drafter, model.can_draft
        self._estimates, self._speeds = Costs(model.params), dict[Plan, float]()

    def policy_for(self, options: DecodeOptions) -> Policy:
        if options.mode == "diffusion":
            block_len = options.block_len or options.draft_len or self.drafter.draft_len
            return Policy(Plan(block_len, "diffusion"), 1, math.inf, fixed=True)
        is_explicit = bool(options.draft_len or options.layout)
        decides_text = options.drafts_decide_text
        if options.mode == "ar" or options.draft_len == 1:
            return Policy()
        if not self.has_trained_drafter:
            if options.mode or is_explicit:
                warnings.warn(UNTRAINED, stacklevel=1)  # one location, so Python shows it once
            elif decides_text:
                return Policy()
            else:
                _warn_once(UNTRAINED)

        layout = options.layout or self._best_layout(options)
        if layout == "tree" and decides_text and not options.layout:
            layout = "linear"
        if layout == "quadratic" and not self.drafter.masks_share_pass:
            layout = "linear"
        size, fixed = options.draft_len, bool(options.draft_len) or decides_text
        if not size and (fixed or (layout == "quadratic" and self.has_trained_drafter)):
            size = max(self._candidates(layout), key=self._speed).draft_len
        plan = Plan(size or self._candidates(layout)[-1].draft_len, layout)
        masks = plan.masks_in_pass(self.drafter)
        if is_explicit or fixed:
            return Policy(plan, masks, math.inf, fixed)
        if options.mode == "tidar":
            # In a mixture of experts, even the first draft costs a good part of a step.
            return Policy(plan, masks, FEW_ROWS, min_drafts=int(not self._estimates.has_experts))
        # Looking a draft up is nearly free, but verifying it is not.
        return Policy(plan, masks, 0 if self.has_trained_drafter else FEW_ROWS, min_drafts=0)

    def _best_layout(self, options: DecodeOptions) -> LayoutName:
        if not self.has_trained_drafter:
            return "linear"
        if options.ar_mix < 1:
            return "quadratic"
        if self.drafter.preferred_layout:
            return self.drafter.preferred_layout
        if options.draft_len:
            return "quadratic"  # a K given for the paper's model is the paper's K

        plans = (plan for layout in get_args(LayoutName) for plan in self._candidates(layout))
        return cast(LayoutName, max(plans, key=self._speed).layout)

    def _candidates(self, layout: LayoutName) -> list[Plan]:
        """A chain from masks is limited to the trained K. Trees and prompt lookup are not."""
        largest = device.current().max_planned_tokens
        if self.has_trained_drafter and layout != "tree":
            largest = max(self.drafter.draft_len, 2)
        return [Plan(size, layout) for size in range(2, largest + 1)]

    def _speed(self, plan: Plan) -> float:
        """The estimated tokens per millisecond for one row."""
        if plan not in self._speeds:
            costs, size = self._estimates, plan.draft_len
            tokens = size * (1 + costs.mask_layer_share * plan.masks_in_pass(self.drafter))
            ms = costs.verify_ms(Load(tokens, size)) + costs.draft_ms(plan, 1)
            self._speeds[plan] = float(1 + np.sum(acceptance.estimated(self.drafter, plan))) / ms
        return self._speeds[plan]


@functools.cache
def _warn_once(notice: str) -> None:
    log.warning(notice)
