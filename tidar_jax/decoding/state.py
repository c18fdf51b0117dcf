"""The decode state, which stays on the device: the pool of pages, and each row's state.

A fresh state is made of NumPy arrays, so that creating it compiles nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.logprobs import Logprobs
from tidar_jax.decoding.penalties import Penalties
from tidar_jax.decoding.settings import NO_LIMIT, Features, Settings
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.arrays import AnyArray
from tidar_jax.model.cache import NO_PAGE, Cache, Pool
from tidar_jax.model.params import Params

NO_TOKEN, NO_ROW = -1, 2**20
Indices = Int[Array, " chosen"]
"""Indices of rows. NO_ROW is padding: it reads as an idle row, and writes to it are dropped."""

SOURCES = 6
DRAFTER, LOOKUP, SUFFIX_INDEX, PREDICTION, FORCED, GUESSED = range(SOURCES)
"""Where a draft comes from: the drafter, prompt lookup in the row's text or in earlier texts, the
caller's prediction, a grammar that forces it, or a guess at the next piece of JSON. Only the
drafter's are sampled from a distribution."""


class Rows(struct.PyTreeNode):
    """The cache holds a row's first `length` tokens, and the next token is its anchor.

    The anchor needs no verification: it is the prompt's last token, or the backbone sampled it.
    """

    length: Int[AnyArray, " batch"]
    prompt_len: Int[AnyArray, " batch"]
    prefill_len: Int[AnyArray, " batch"]
    """The text's length at its last prefill, which selects LongRoPE's short or long factors."""
    reply_len: Int[AnyArray, " batch"]
    steps: Int[AnyArray, " batch"]
    active: Bool[AnyArray, " batch"]
    settings: Settings
    """Its `max_new_tokens` is already capped by the context length."""
    guidance: Guidance

    @classmethod
    def start(cls, prompt_len: Any, settings: Settings, guidance: Guidance) -> "Rows":
        """A row with no prompt is idle."""
        nothing, active = 0 * prompt_len, prompt_len > 0
        lengths = (prompt_len - active, prompt_len, prompt_len + 0, nothing)
        return cls(*lengths, nothing, active, settings, guidance)

    def take(self, chosen: Indices, features: Features = Features.ALL) -> "Rows":
        """Returns the chosen rows as a new batch. Both rows of a guided request must be chosen."""
        rows, local = take(self, chosen), jnp.arange(len(chosen))
        among = jnp.zeros(len(self.length), jnp.int32).at[chosen].set(local, mode="drop")
        real, pair = chosen != NO_ROW, rows.guidance
        settings = jax.tree.map(lambda x, idle: jnp.where(real, x, idle), rows.settings, IDLE)
        settings = settings.replace(features=features)
        pair = pair.replace(
            conditional=jnp.where(real, among[pair.conditional], local),
            unconditional=jnp.where(real, among[pair.unconditional], local),
        )
        return rows.replace(active=rows.active & real, settings=settings, guidance=pair)

    def put(self, chosen: Indices, rows: "Rows") -> "Rows":
        """Writes back the fields of the chosen rows that a step changes."""
        names = ("length", "reply_len", "steps", "active")
        return self.replace(**{n: put(getattr(self, n), chosen, getattr(rows, n)) for n in names})

    def room_before_switch(self, short_len: int) -> Int[Array, " batch"]:
        """With LongRoPE, the tokens that a reply may gain before it must be prefilled again."""
        room = short_len + 1 - self.prompt_len - self.reply_len
        room = jnp.where(self.prefill_len > short_len, NO_LIMIT, room)
        return jnp.minimum(room[self.guidance.conditional], room[self.guidance.unconditional])

    def next_indices(self, count: int) -> Int[Array, "batch count"]:
        """The output indices of the reply's next tokens."""
        return self.reply_len[:, None] + jnp.arange(count)


IDLE = Settings.create(1)


class Draft(struct.PyTreeNode):
    """Guesses at the tokens after the anchor, the likeliest first."""

    tokens: Int[AnyArray, "batch drafts"]
    """NO_TOKEN where there are no more."""
    parents: Int[AnyArray, "batch drafts"]
    """The index in the step of each draft's parent. The anchor is 0, and a chain has 0, 1, 2 ..."""
    probability: Float[AnyArray, "batch drafts"]
    """The drafter's estimate of the probability that each draft is accepted."""
    source: Int[AnyArray, "batch drafts"]
    """Where each draft came from, such as DRAFTER."""


class Block(struct.PyTreeNode):
    """In diffusion mode, the block that is being filled."""

    tokens: Int[AnyArray, "batch masks"]
    """NO_TOKEN where it is still masked."""
    logprobs: Logprobs
    passes: Int[AnyArray, " batch"]


class DecodeState(struct.PyTreeNode):
    pool: Pool
    tables: Int[AnyArray, "batch groups table_len"]
    text: Int[AnyArray, "batch positions"]
    """The prompt, then the reply."""
    rows: Rows
    draft: Draft
    draft_states: Float[AnyArray, "batch widest width"]
    """The input of the next drafting. A pass stores the final states of the block after its last
    accepted token or, if it had no masks, that token's entry state. Drafting a chain replaces them
    with the states that its drafts were sampled from."""
    block: Block
    penalties: Penalties | None = None
    """Only the engine sets these. `decode_tokens` has no penalties."""
    reference: Int[AnyArray, "batch reference_len"] | None = None
    """Passages that prompt lookup searches beside the row's text, and then a window of its
    prediction. NO_TOKEN follows each passage, and fills the rest. Only the engine sets them."""

    @classmethod
    def idle(
        cls, params: Params, pool: Pool, batch: int, table_len: int, widest: int
    ) -> "DecodeState":
        """`widest` is the largest K, or the longest block, that a row may have."""
        zeros: Any = np.zeros
        drafts, block = (batch, widest - 1), (batch, widest)
        return cls(
            pool,
            zeros((batch, len(params.cache_spec.groups), table_len), "i4") + NO_PAGE,
            zeros((batch, table_len * PAGE_SIZE), "i4"),
            Rows.start(zeros(batch, "i4"), Settings.create(batch), Guidance.off(batch)),
            Draft(zeros(drafts, "i4") + NO_TOKEN, *(zeros(drafts, t) for t in ("i4", "f4", "i1"))),
            zeros((*block, params.config.width + params.drafter.bias_rank), params.module.dtype),
            Block(
                zeros(block, "i4") + NO_TOKEN,
                Logprobs.zeros(block, params.config.vocab_size),
                zeros(batch, "i4"),
            ),
        )

    def cache_of(self, chosen: Indices, length: Indices) -> Cache:
        tables = self.tables.at[chosen].get(mode="fill", fill_value=NO_PAGE)
        length = jnp.where(chosen == NO_ROW, 0, length)
        return Cache(self.pool, tables, length, take(self.rows.prefill_len, chosen))


def take(tree: Any, chosen: Indices, width: int | None = None) -> Any:
    """These rows of each array and, with a `width`, only that many of their first columns."""

    def rows_of(array: Array) -> Array:
        columns = array[:, :width] if array.ndim > 1 else array
        return columns.at[chosen].get(mode="clip")

    return jax.tree.map(rows_of, tree)


def put(tree: Any, chosen: Indices, new: Any) -> Any:
    """The inverse of `take`: writes `new` into these rows of each array."""

    def with_rows(array: Array, values: Array) -> Array:
        at = (chosen, *(slice(size) for size in values.shape[1:]))
        return array.at[at].set(values.astype(array.dtype), mode="drop")

    return jax.tree.map(with_rows, tree, new)
