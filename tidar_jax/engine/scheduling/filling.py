"""Fills a step with the running requests' tokens, within its budget."""

import math

from tidar_jax.engine.request import Request, Row
from tidar_jax.engine.scheduling.step import PromptChunk, Step

MAX_PROMPTS = 8
"""The most prompts that one step prefills parts of."""


def length_needed(request: Request, row: Row) -> int:
    """The greatest length to which the row's next step can write."""
    in_flight = min(request.in_flight, request.max_reply_len - request.reply_len)
    return len(row.tokens) + in_flight + request.policy.plan.draft_len


def add_decoding(step: Step, requests: list[Request], for_prompts: int, rows_in_use: int) -> None:
    """Schedules each request's anchor and mandatory drafts. The first request is scheduled
    even if it exceeds the budget."""
    left = step.spare - for_prompts
    masks_by_plan = {request.policy.plan: request.policy.masks for request in step.decoding}
    for request in requests:
        plan, masks, must_draft_up_to, fixed, min_drafts = request.policy
        # A pass has masks of one plan only, and diffusion shares a pass with no other plan.
        clashes = plan not in masks_by_plan and any(
            plan.diffusion or other.diffusion or (masks and other_masks)
            for other, other_masks in masks_by_plan.items()
        )
        if clashes or request.awaits_mask or not _has_reserved_step(request):
            continue
        drafts, count = rows_in_use <= must_draft_up_to, 1
        if plan.diffusion or (drafts and request.has_draft_states):
            count = plan.draft_len if fixed else 1 + min_drafts
        tokens = len(request.rows) * count * (1 + masks * drafts)
        if tokens <= left or not step.has_work:
            step.decoding[request] = count
            if drafts:
                step.drafting.add(request)
            left, masks_by_plan[plan] = left - tokens, masks


def _has_reserved_step(request: Request) -> bool:
    """A sliding window reserves only about one step past the tokens that are committed."""
    return all(row.memory.reserved >= length_needed(request, row) for row in request.rows)


def add_prompt_chunks(step: Step, requests: list[Request], budget: int) -> None:
    """The oldest prompt gets half of the budget. The rest goes to the shortest prompts first,
    so that they need not wait for a long one."""
    tokens_to_prefill = {
        row: min(row.tokens_to_prefill, row.memory.reserved - row.cached)
        for request in requests
        for row in request.rows
        if row.tokens_to_prefill
    }
    oldest = next(iter(tokens_to_prefill))
    sizes = {oldest: min(tokens_to_prefill[oldest], math.ceil(budget / 2))}
    for row in sorted(tokens_to_prefill, key=lambda row: row.tokens_to_prefill):
        left = budget - sum(sizes.values())
        if left and (row in sizes or len(sizes) < MAX_PROMPTS):
            sizes[row] = min(tokens_to_prefill[row], sizes.get(row, 0) + left)
    for request in requests:
        for row in request.rows:
            if size := sizes.get(row):
                step.chunks.append(PromptChunk(request, row, row.cached, size))
                row.cached += size
        request.prefilled = not any(row.tokens_to_prefill for row in request.rows)
