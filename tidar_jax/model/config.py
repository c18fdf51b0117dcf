"""What a model is: the backbone's architecture and, if it can draft, the drafter's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's context extension: slow rotations are slowed further by `factor`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_len: int


@dataclass(frozen=True)
class BackboneConfig:
    """A Llama-style decoder. Qwen2 adds biases, and Qwen3 a norm on queries and keys."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    context_len: int
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    tied_embeddings: bool = True
    biases: tuple[str, ...] = ()
    """The projections that have a bias, by their names in `layer.projection_specs`."""
    query_key_norm: bool = False
    end_tokens: tuple[int, ...] = ()
    rope_divisors: tuple[float, ...] = ()
    """In place of `rope_scaling`, as a GGUF file has it: what each frequency is divided by."""


@dataclass(frozen=True)
class DrafterConfig:
    """How masks enter the backbone, and how their final states become drafts."""

    draft_len: int
    """The K that it was trained for, the anchor included; 1 if it is untrained."""
    shift: int
    """The mask at position p predicts token p + shift: 0 in the joint recipe, else 1."""
    mask_embeddings: int = 1
    """One for each slot of a block; later slots reuse the last. With none, it only copies."""
    entry_layer: int = 0
    adapter_rank: int = 0
    head_width: int = 0
    shortlist_size: int = 0
    """Drafts come from this many frequent tokens, or from all if 0."""
    copy_match: int = 0
    """A draft is copied where this many of the last tokens occur earlier; 0 is never."""
    revealed_blocks: bool = False
    """Whether it has trained on partly revealed blocks."""
    acceptance: float = field(default=0.5, compare=False)
    """How often its first draft stands. It only helps to choose a plan."""

    def block_len(self, draft_len: int) -> int:
        """Masks in a block. Without a shift, the first predicts the anchor and drafts nothing."""
        return draft_len - self.shift if self.mask_embeddings else 0


COPYING_ALONE = DrafterConfig(draft_len=1, shift=1, mask_embeddings=0, copy_match=1)
"""What a model with no trained drafter has: prompt lookup."""
