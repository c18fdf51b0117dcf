"""`decode_tokens`: all of decoding as one pure function, for use inside a caller's `jax.jit`."""

import functools
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from tidar_jax.decoding import diffusion as diffusing
from tidar_jax.decoding import drafting, step
from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.prefill import chunk_len, prefill
from tidar_jax.decoding.settings import Features, LayoutName, Plan, Settings
from tidar_jax.decoding.state import DRAFTER, NO_TOKEN, DecodeState, Rows
from tidar_jax.decoding.work import Shape, Work
from tidar_jax.errors import UsageError
from tidar_jax.model.params import Params

Padded = tuple[Int[Array, "batch _"], Int[Array, " batch"]]
"""Token ids, padded on the right, and their lengths."""


class Decoded(NamedTuple):
    token_ids: Array
    """`[batch, output_len]`: the replies, with zeros after each one's length."""
    lengths: Array
    steps: Array


class Steps(NamedTuple):
    counts: Array
    """`[steps, batch]`: the number of tokens that each step added."""
    from_masks: Array
    from_lookup: Array
    """`[steps, batch, drafts]`: whether each draft came from masks or from prompt lookup."""
    drafts: Array
    parents: Array
    """`[steps, batch, drafts]`: the drafts themselves, as `Draft` has them."""


@functools.partial(jax.jit, static_argnames=("output_len", "draft_len", "layout", "diffusion"))
def decode_tokens(
    params: Params,
    token_ids: Int[Array, "batch prompt_len"],
    lengths: Int[Array, " batch"],
    settings: Settings,
    *,
    output_len: int = 256,
    draft_len: int | None = None,
    layout: LayoutName = "quadratic",
    diffusion: bool = False,
    guidance_scale: ArrayLike | None = None,
    negative_prompt: Padded | None = None,
) -> Decoded:
    """Decodes a batch of prompts, padded on the right. A row of length 0 gets an empty reply.

    `output_len`, `draft_len`, `layout` and `diffusion` set shapes, so they are static. A reply ends
    at `output_len` or at its row's `max_new_tokens`, whichever is less. `draft_len` is the trained
    K unless given, and 1 is AR; with `diffusion` it is the block length. A `guidance_scale`, one
    value or one per row, doubles the batch. A row with no `negative_prompt` uses its last token.
    """
    draft_len = params.drafter.draft_len if draft_len is None else draft_len
    for name, value in (("output_len", output_len), ("draft_len", draft_len)):
        if value < 1:
            raise UsageError(f"{name} must be at least 1, not {value}")
    if layout not in get_args(LayoutName):
        raise UsageError(f"layout must be one of {', '.join(get_args(LayoutName))}, not {layout!r}")
    if jnp.ndim(token_ids) != 2 or jnp.shape(lengths) != jnp.shape(token_ids)[:1]:
        raise UsageError("token_ids must have the shape [batch, prompt_len], and lengths [batch]")
    if diffusion:
        check_diffusion(params)
    batch, prompts = len(lengths), _clipped((token_ids, lengths))
    guidance = Guidance.off(batch)
    settings = jax.tree.map(lambda x: jnp.broadcast_to(x, batch), settings)
    if guidance_scale is not None:
        prompts = _with_unconditional(prompts, negative_prompt)
        settings = jax.tree.map(lambda x: jnp.tile(x, 2), settings)
        request = jnp.tile(jnp.arange(batch), 2)
        guidance = Guidance(
            request, request + batch, jnp.full(batch, guidance_scale, jnp.float32)[request]
        )
    elif negative_prompt is not None:
        raise UsageError("negative_prompt needs a guidance_scale")

    plan = Plan(draft_len, "diffusion" if diffusion else layout if draft_len > 1 else "quadratic")
    state, _ = run_to_end(params, prompts, settings, guidance, output_len, plan)
    index = jnp.arange(output_len)
    rows = state.rows
    replies = jnp.take_along_axis(state.text, rows.prompt_len[:, None] + index, axis=1)
    replies = jnp.where(index < rows.reply_len[:, None], replies, 0)
    return Decoded(replies[:batch], rows.reply_len[:batch], rows.steps[:batch])


def run_to_end(
    params: Params,
    prompts: Padded,
    settings: Settings,
    guidance: Guidance,
    output_len: int,
    plan: Plan,
) -> tuple[DecodeState, Steps]:
    """Returns the last state, and what each step did."""
    state = started(params, prompts, settings, guidance, output_len, plan)

    def take_step(carry: tuple[Array, DecodeState, Steps]) -> tuple[Array, DecodeState, Steps]:
        taken, state, steps = carry
        state, count = verify_all(params, state, plan)
        offered, from_lookup = state.draft.tokens != NO_TOKEN, state.draft.source != DRAFTER
        record = Steps(
            count,
            offered & ~from_lookup,
            offered & from_lookup,
            state.draft.tokens,
            state.draft.parents,
        )
        steps = jax.tree.map(lambda old, new: old.at[taken].set(new, mode="drop"), steps, record)
        return taken + 1, draft_all(params, _prefill_outgrown(params, state), plan), steps

    none = jnp.zeros((output_len, *state.draft.source.shape), bool)
    zeros = none.astype(jnp.int32)
    steps = Steps(jnp.zeros(none.shape[:2], jnp.int32), none, none, zeros, zeros)
    start = (jnp.int32(0), state, steps)
    return jax.lax.while_loop(lambda carry: carry[1].rows.active.any(), take_step, start)[1:]


def started(
    params: Params,
    prompts: Padded,
    settings: Settings,
    guidance: Guidance,
    output_len: int,
    plan: Plan,
) -> DecodeState:
    """Prefills the prompts. Each row gets all the pages that it can need, and has no drafts yet."""
    (token_ids, lengths), size = prompts, plan.draft_len
    cache = params.empty_cache(
        len(lengths), token_ids.shape[1] + output_len + size, max(chunk_len(params), size)
    )
    state = DecodeState.idle(params, cache.pool, len(lengths), cache.tables.shape[2], size)
    text = jnp.pad(token_ids, ((0, 0), (0, state.text.shape[1] - token_ids.shape[1])))
    longer = jnp.maximum(lengths[guidance.conditional], lengths[guidance.unconditional])
    limit = jnp.minimum(output_len, params.config.context_len - longer)
    settings = settings.replace(
        max_new_tokens=jnp.minimum(settings.max_new_tokens, limit),
        rejection=settings.rejection & (plan.layout != "tree"),
    )
    rows = Rows.start(lengths, settings, guidance)
    pool = prefill(params, cache.replace(text_len=lengths), text, rows.length).pool
    return jax.tree.map(
        jnp.asarray, state.replace(pool=pool, tables=cache.tables, text=text, rows=rows)
    )


def verify_all(
    params: Params, state: DecodeState, plan: Plan, features: Features = Features.ALL
) -> tuple[DecodeState, Array]:
    """The engine's step, with every row in it. Also returns how many tokens each gained."""
    batch, size, masks = len(state.text), plan.draft_len, plan.masks_in_pass(params.drafter)
    work = Work(
        jnp.arange(batch), jnp.full(batch, size), jnp.ones(batch, bool), jnp.zeros((0, 3), int)
    )
    shape = Shape(batch * size, size, batch * size * masks, plan, features)
    state, emitted = (diffusing if plan.diffusion else step).step(params, state, work, shape)
    return state, emitted.count


def draft_all(
    params: Params, state: DecodeState, plan: Plan, features: Features = Features.ALL
) -> DecodeState:
    if plan.diffusion or plan.draft_len == 1:
        return state
    return drafting.draft(params, state, jnp.arange(len(state.text)), plan, features)[0]


def _prefill_outgrown(params: Params, state: DecodeState) -> DecodeState:
    """With LongRoPE, a text that has just become long is prefilled again."""
    if not (short_len := params.config.longrope_switch_len):
        return state
    rows, text_len = state.rows, state.rows.prompt_len + state.rows.reply_len
    outgrown = rows.active & (rows.prefill_len <= short_len) & (text_len > short_len)
    rows = rows.replace(
        prefill_len=jnp.where(outgrown, text_len, rows.prefill_len),
        length=jnp.where(outgrown, text_len - 1, rows.length),
    )
    state = state.replace(rows=rows)
    cache = state.cache_of(jnp.arange(len(text_len)), jnp.where(outgrown, 0, rows.length))
    return state.replace(pool=prefill(params, cache, state.text, rows.length).pool)


def check_diffusion(params: Params) -> None:
    if not params.drafter.supports_diffusion:
        raise UsageError(
            "mode: diffusion needs a model that has seen partly masked blocks; "
            "train it with the joint recipe and stages.NAME.reveal above 0"
        )


def _clipped(prompts: Padded) -> Padded:
    token_ids, lengths = prompts
    return token_ids.astype(jnp.int32), jnp.clip(lengths, 0, token_ids.shape[1]).astype(jnp.int32)


def _with_unconditional(prompts: Padded, negative: Padded | None) -> tuple[Array, Array]:
    """The prompts, and after them the unconditional context of each."""
    token_ids, lengths = prompts
    last = jnp.take_along_axis(token_ids, lengths[:, None] - 1, axis=1)
    other, other_lengths = (last, 0 * lengths) if negative is None else _clipped(negative)
    other = jnp.where(other_lengths[:, None] > 0, other, last)
    other_lengths = jnp.maximum(other_lengths, 1) * (lengths > 0)
    width = max(token_ids.shape[1], other.shape[1])
    both = [jnp.pad(ids, ((0, 0), (0, width - ids.shape[1]))) for ids in (token_ids, other)]
    return jnp.vstack(both), jnp.hstack([lengths, other_lengths])
