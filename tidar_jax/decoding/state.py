"""The one decode state, with its settings held per row.

A fresh state is made of NumPy arrays, so the host can edit rows without compiling anything.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.logprobs import Logprobs
from tidar_jax.model.arrays import AnyArray
from tidar_jax.model.cache import Cache
from tidar_jax.model.config import DrafterConfig
from tidar_jax.model.params import Params

NO_LIMIT, DEFAULT_ENTROPY_BOUND = 2**30, 0.1
NO_TOKEN = -1
PerRow = ArrayLike | list
LayoutName = Literal["quadratic", "linear", "tree"]


class Plan(NamedTuple):
    """What sets the shape of a step. AR is `Plan(1)`."""

    draft_len: int
    """K, the tokens that a step verifies or, in diffusion mode, the length of a block."""
    layout: LayoutName | Literal["diffusion"] = "quadratic"

    def __str__(self) -> str:
        return "AR" if self == Plan(1) else f"{self.layout} {self.draft_len}"

    @property
    def diffusion(self) -> bool:
        return self.layout == "diffusion"

    def masks(self, drafting: DrafterConfig) -> int:
        """In a block of a TiDAR step. A tree is only as deep in masks as they were trained."""
        trained = max(drafting.draft_len, 2) if self.layout == "tree" else self.draft_len
        return drafting.block_len(min(self.draft_len, trained)) if self.draft_len > 1 else 0


class Settings(struct.PyTreeNode):
    """One value a row. They are all traced, so changing them never recompiles."""

    max_new_tokens: Int[AnyArray, " batch"]
    temperature: Float[AnyArray, " batch"]
    """0 is greedy."""
    top_k: Int[AnyArray, " batch"]
    """0 is off."""
    top_p: Float[AnyArray, " batch"]
    """1 is off."""
    seed: UInt32[AnyArray, " batch"]
    rejection: Bool[AnyArray, " batch"]
    """Verifies by rejection, and not by coupling."""
    ar_mix: Float[AnyArray, " batch"]
    """Below 1, a joint model's masks have a say in each token of a quadratic step."""
    logprobs: Bool[AnyArray, " batch"]
    """For the engine. `decode_tokens` returns none."""
    entropy_bound: Float[AnyArray, " batch"]
    max_passes: Int[AnyArray, " batch"]

    @classmethod
    def create(
        cls,
        batch: int,
        *,
        max_new_tokens: PerRow = NO_LIMIT,
        temperature: PerRow = 0.0,
        top_k: PerRow = 0,
        top_p: PerRow = 1.0,
        seed: PerRow = 0,
        rejection: PerRow = False,
        ar_mix: PerRow = 1.0,
        logprobs: PerRow = False,
        entropy_bound: PerRow = DEFAULT_ENTROPY_BOUND,
        max_passes: PerRow = NO_LIMIT,
    ) -> "Settings":
        """Each argument is one value, or one a row. A single seed s gives row i the seed s + i."""

        def per_row(value: Any, dtype: Any) -> Any:
            on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
            return (jnp if on_device else np).asarray(value, dtype) + np.zeros(batch, dtype)

        seed = jax.tree.map(lambda s: s % 2**32 if isinstance(s, int) else s, seed)
        shared = not isinstance(seed, list | tuple) and not np.ndim(seed)
        return cls(
            max_new_tokens=per_row(max_new_tokens, np.int32),
            temperature=per_row(temperature, np.float32),
            top_k=per_row(top_k, np.int32),
            top_p=per_row(top_p, np.float32),
            seed=per_row(seed, np.uint32) + np.arange(batch, dtype=np.uint32) * shared,
            rejection=per_row(rejection, bool),
            ar_mix=per_row(ar_mix, np.float32),
            logprobs=per_row(logprobs, bool),
            entropy_bound=per_row(entropy_bound, np.float32),
            max_passes=per_row(max_passes, np.int32),
        )


class Draft(struct.PyTreeNode):
    """K - 1 guesses at the tokens after the anchor. AR is the case with none."""

    tokens: Int[AnyArray, "*batch drafts"]
    """NO_TOKEN until a row's first step."""
    parents: Int[AnyArray, "*batch drafts"]
    """The slot that each follows, where the anchor is slot 0. In a chain that is 0, 1, 2 ..."""
    states: Float[AnyArray, "*batch drafts width"]
    """What each was drawn from. Rejection needs that distribution, and this is it in brief."""
    copied: Bool[AnyArray, "*batch drafts"]
    layout: LayoutName = struct.field(pytree_node=False)


class Block(struct.PyTreeNode):
    """In diffusion mode, the block that is being filled."""

    tokens: Int[AnyArray, "batch slots"]
    """NO_TOKEN where it is still masked."""
    logprobs: Logprobs
    passes: Int[AnyArray, " batch"]


def empty_draft(params: Params, batch: int, plan: Plan) -> Draft | Block:
    shape = (batch, plan.draft_len if plan.diffusion else plan.draft_len - 1)
    tokens: Any = np.full(shape, NO_TOKEN, np.int32)
    zeros: Any = np.zeros
    if plan.layout == "diffusion":
        return Block(tokens, Logprobs.zeros(shape, params.config.vocab_size), zeros(batch, "i4"))
    states = zeros((*shape, params.config.width), params.module.dtype)
    chain = zeros(shape, "i4") + np.arange(shape[1], dtype=np.int32)
    return Draft(tokens, chain, states, zeros(shape, bool), plan.layout)


class DecodeState(struct.PyTreeNode):
    """With n = `cache.length`: the cache holds positions 0 to n - 1, and `tokens[n]` is the anchor.

    The anchor needs no check: it is the prompt's last token, or the AR side sampled it.
    """

    tokens: Int[AnyArray, "batch slots"]
    """The prompt, then the reply."""
    cache: Cache
    draft: Draft | Block
    prompt_len: Int[AnyArray, " batch"]
    reply_len: Int[AnyArray, " batch"]
    steps: Int[AnyArray, " batch"]
    active: Bool[AnyArray, " batch"]
    settings: Settings
    guidance: Guidance

    @classmethod
    def start(
        cls,
        params: Params,
        plan: Plan,
        tokens: Any,
        lengths: Any,
        cache: Cache,
        settings: Settings,
        guidance: Guidance,
    ) -> "DecodeState":
        """Prompts that `prefill` has read. A row of length 0 is idle."""
        return cls(
            tokens=tokens,
            cache=cache,
            draft=empty_draft(params, len(tokens), plan),
            prompt_len=lengths,
            reply_len=0 * lengths,
            steps=0 * lengths,
            active=lengths > 0,
            settings=settings,
            guidance=guidance,
        )

    @property
    def plan(self) -> Plan:
        size = self.draft.tokens.shape[1]
        if isinstance(self.draft, Block):
            return Plan(size, "diffusion")
        return Plan(size + 1, self.draft.layout)

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]

    def next_indices(self, count: int) -> Int[Array, "batch count"]:
        """The output indices of the reply's next tokens."""
        return self.reply_len[:, None] + jnp.arange(count)
