"""What a request asks of decoding: a plan, which sets shapes, and settings, which do not."""

import enum
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, UInt32

from tidar_jax.model.arrays import AnyArray
from tidar_jax.model.drafter import Drafter

NO_LIMIT, DEFAULT_ENTROPY_BOUND = 2**30, 0.1
PerRow = ArrayLike | list
LayoutName = Literal["quadratic", "linear", "tree"]


class Plan(NamedTuple):
    """How a row drafts. AR is `Plan(1)`."""

    draft_len: int
    """K, the most tokens that a step verifies or, in diffusion mode, the length of a block."""
    layout: LayoutName | Literal["diffusion"] = "quadratic"

    def __str__(self) -> str:
        return "AR" if self == Plan(1) else f"{self.layout} {self.draft_len}"

    @property
    def diffusion(self) -> bool:
        return self.layout == "diffusion"

    def masks(self, drafter: Drafter) -> int:
        """The masks in one block of a TiDAR step. A tree uses no more than the trained number."""
        trained = max(drafter.draft_len, 2) if self.layout == "tree" else self.draft_len
        return drafter.block_len(min(self.draft_len, trained)) if self.draft_len > 1 else 0

    def masks_in_pass(self, drafter: Drafter) -> int:
        """The masks per real token in the verifying pass. Layouts other than the quadratic one, and
        drafters with separate layers, run their masks in another pass."""
        in_pass = self.layout == "quadratic" and drafter.masks_share_pass
        return 1 if self.diffusion else self.masks(drafter) * in_pass


AR = Plan(1)


class Features(enum.IntEnum):
    """The decode options that a program supports. Each level includes those before it."""

    GREEDY = 0
    SAMPLING = 1
    """A temperature, top-k, top-p and min-p."""
    ALL = 2
    """Log-probabilities, penalties, grammars, guidance, predictions, rejection sampling and logit
    mixing."""


class Settings(struct.PyTreeNode):
    """Settings with one value per row. All are traced, so changing them never recompiles."""

    max_new_tokens: Int[AnyArray, " batch"]
    temperature: Float[AnyArray, " batch"]
    """0 is greedy."""
    top_k: Int[AnyArray, " batch"]
    """0 is off."""
    top_p: Float[AnyArray, " batch"]
    """1 is off."""
    seed: UInt32[AnyArray, " batch"]
    rejection: Bool[AnyArray, " batch"]
    """Whether drafts are verified by rejection sampling instead of coupled sampling."""
    ar_mix: Float[AnyArray, " batch"]
    """Below 1, a quadratic step mixes a joint model's mask logits into each token's logits."""
    logprobs: Bool[AnyArray, " batch"]
    """Only the engine uses this. `decode_tokens` returns no log-probabilities."""
    entropy_bound: Float[AnyArray, " batch"]
    max_passes: Int[AnyArray, " batch"]
    min_p: Any = 0.0
    """0 is off."""
    ignore_eos: Any = False
    prompt_logprobs: Any = False
    """Only the engine uses this."""
    features: Features = struct.field(pytree_node=False, default=Features.ALL)
    """The one static field. No row uses an option beyond these, so its code is left out."""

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
        min_p: PerRow = 0.0,
        ignore_eos: PerRow = False,
        prompt_logprobs: PerRow = False,
    ) -> "Settings":
        """Each argument is one value, or one per row. A single seed s gives row i seed s + i."""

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
            min_p=per_row(min_p, np.float32),
            ignore_eos=per_row(ignore_eos, bool),
            prompt_logprobs=per_row(prompt_logprobs, bool),
        )
