"""The interface of a layer's parts: token mixers and feed-forward blocks.

A part is a frozen dataclass of settings. It declares its weights, with their sharding axes and
their names in checkpoint files, and it computes its output from them. `model/layer.py` adds the
norms and the residual connection. To add a kind of part, subclass `Mixer` or `FeedForward`.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.kernels.matmul import project
from tidar_jax.model.cache.groups import GroupKind
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layout import Layout
from tidar_jax.model.positions import Positions
from tidar_jax.model.rope import Rope
from tidar_jax.model.weights import Axes, Weights, rms_norm, small_normal

Hidden = Float[Array, "batch tokens width"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
}
KINDS: dict[str, type["Part"]] = {}
"""Every kind of part, by the name under which a run stores it."""


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    """A vector, an `[outputs, inputs]` matrix, or a stack of such matrices."""
    axes: Axes
    """Logical axes, which `model/sharding.py` maps onto the mesh."""
    hf_name: str = ""
    """The module that holds it in a Hugging Face layer. `{}` stands for an expert's number."""
    gguf_name: str = ""
    init: Callable[..., Array] = small_normal
    precision: Literal["usual", "higher", "full"] = "usual"
    """How it is quantised. `higher` gets more bits in some layers, and `full` is left alone."""
    active_share: float = 1.0
    """The share of it that one token uses."""


def norm_spec(size: int, hf_name: str, gguf_name: str) -> WeightSpec:
    return WeightSpec((size,), (None,), hf_name, gguf_name, nn.initializers.ones)


def with_biases(config: BackboneConfig, **matrices: WeightSpec) -> dict[str, WeightSpec]:
    """These matrices, followed by a `NAME_bias` for each one that has a bias in this model."""
    return matrices | {
        f"{name}_bias": spec._replace(
            shape=spec.shape[:1], axes=spec.axes[:1], init=nn.initializers.zeros
        )
        for name, spec in matrices.items()
        if name in config.biases
    }


class LayerInputs(NamedTuple):
    """What a part may read in one layer of one forward pass, beside the hidden states."""

    config: BackboneConfig
    weights: Weights
    """The layer's weights, by the names that its parts declared."""
    adapters: Weights
    """The drafter's low-rank factors for this layer. Empty if this pass uses none."""
    adapter_rank: int
    layout: Layout
    positions: Positions
    kv_reader: Any
    """Attends to the earlier tokens, wherever this pass finds them: see `cache/readers.py`."""
    index: Any
    """The layer's number. It is traced when the layers run as a scan."""
    masks_skip_experts: bool = False
    """Whether the masks of this pass are sent to no routed expert."""
    batch_invariant: bool = False
    """Whether a token's bits must not depend on the size of the pass: see `Transformer`."""
    recurrence_kernel: Any = None
    """An accelerator's `recurrence.Kernels`."""
    shared_kv: Any = None
    """A dictionary of this pass's keys and values, for each layer whose keys later layers read.
    Such a layer puts its own there."""
    layer_embeddings: Any = None
    """`[batch, tokens, layers, width]`, for a model with per-layer embeddings."""
    residual: Any = None
    """For a feed-forward block: the hidden states before its norm."""
    final_scale: Any = None
    """`[1]`, for a layer's last kernel: multiplies the states after the residual connection."""

    def norm(self, name: str, x: Array) -> Array:
        return rms_norm(x, self.config.norm_eps, self.weights[name], self.batch_invariant)

    def project(self, x: Array, matrices: list[Any], dtype: Any = None) -> list[Array]:
        return project(x, matrices, dtype, batch_invariant=self.batch_invariant)

    def linear(self, x: Array, group: str, names: tuple[str, ...]) -> list[Array]:
        """Projects `x` with each named matrix in one product, and adds its adapter and its bias."""
        matrices = [self.weights[name] for name in names]
        if group in self.adapters:
            # One call for all: XLA would run a second call at the same time, on the same cores.
            *outputs, low_rank = self.project(x, [*matrices, self.adapters[group]])
            corrections = self.corrections(low_rank, names)
            outputs = [y + correction for y, correction in zip(outputs, corrections, strict=True)]
        else:
            outputs = self.project(x, matrices)
        biases = [self.weights.get(f"{name}_bias") for name in names]
        return [
            y if bias is None else y + bias.astype(x.dtype)
            for y, bias in zip(outputs, biases, strict=True)
        ]

    def corrections(self, low_rank: Array, names: tuple[str, ...]) -> list[Array]:
        """The adapters' outputs. They are zero for real tokens, so drafting never changes those."""
        real_len = self.layout.flat_real_len
        outputs = project(low_rank[:, real_len:], [self.adapters[name] for name in names])
        return [jnp.pad(output, ((0, 0), (real_len, 0), (0, 0))) for output in outputs]


class Routing(NamedTuple):
    """Where a router sent the tokens. A whole model's routing has a leading axis of layers."""

    probabilities: Any
    """`[batch, tokens, experts]`: the softmax over all experts, in float32."""
    chosen: Any
    """`[batch, tokens, per_token]`: the experts' numbers."""


@dataclass(frozen=True)
class Part:
    kind: ClassVar[str]
    """Its key in `KINDS`."""
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Projections that read the same input. Their adapters share one LoRA A matrix."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        raise NotImplementedError

    def adapted(self, config: BackboneConfig) -> dict[str, dict[str, WeightSpec]]:
        """By group, the linear maps that a drafter may correct with low-rank adapters."""
        specs = self.weights(config)
        return {group: {n: specs[n] for n in names} for group, names in self.groups.items()}

    def why_no_kernel(self, config: BackboneConfig) -> str | None:
        """Why the CPU kernels cannot run this part, or None if they can."""
        # A subclass that changes the arithmetic must not inherit its parent's kernel.
        has_kernel = "run_kernel" in vars(type(self))
        return None if has_kernel else f"there is no kernel for {type(self).__name__}"


@dataclass(frozen=True)
class Mixer(Part):
    """A part through which a token reads earlier tokens. It reads and writes the cache."""

    window: int | None = None
    """A token reads this many positions, its own included. None is all of them."""

    def rope_in(self, config: BackboneConfig) -> Rope | None:
        """The rotary embedding that it uses in this model, if any."""
        return None

    def cache_group(self, config: BackboneConfig) -> GroupKind:
        """The kind of state that it keeps for a row between passes."""
        raise NotImplementedError

    def without_positions(self) -> "Mixer":
        """This part without its rope and window. Layers with equal results can share one scan,
        which gets those settings as data."""
        return self

    def run(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        """From the normalised states, returns the part's output and the updated cache pool."""
        raise NotImplementedError

    def run_kernel(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        """Optional: the same as one CPU kernel call, which includes the norms and the residual."""
        raise NotImplementedError


@dataclass(frozen=True)
class FeedForward(Part):
    """A part that transforms each token by itself."""

    def run(self, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, Routing | None]:
        """From the normalised states, returns the part's output and, with a router, its routing."""
        raise NotImplementedError

    def run_kernel(self, x: Hidden, inputs: LayerInputs) -> Hidden:
        """Optional: the same as one CPU kernel call, which includes the norms and the residual."""
        raise NotImplementedError
