"""The weights that only masks use: their embeddings, adapters and previous-token head."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.matmul import project
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.layer import adapted_weights
from tidar_jax.model.parts.part import Hidden
from tidar_jax.model.weights import Weights, declare, fan_in_normal, look_up, rms_norm

# Hidden states grow with depth, so a late mask's embedding is measured in units of their size.
LATE_MASK_GAIN = 3.0
zeros = nn.initializers.zeros


class Adapters(nn.Module):
    """One layer's low-rank factors: one into the rank for each group, one out for each member."""

    backbone: BackboneConfig
    config: DrafterConfig
    index: int

    @nn.compact
    def __call__(self) -> Weights:
        rank, factors = self.config.adapter_rank, {}
        for group, specs in adapted_weights(self.backbone, self.index).items():
            if group in self.config.unadapted:
                continue
            first = next(iter(specs.values()))
            shape, axes = (rank, first.shape[1]), (None, first.axes[1])
            factors[group] = declare(self, group, fan_in_normal, shape, axes)
            for name, spec in specs.items():
                shape, axes = (spec.shape[0], rank), (spec.axes[0], None)
                factors[name] = declare(self, name, zeros, shape, axes)
        return factors


class Drafter(nn.Module):
    backbone: BackboneConfig
    config: DrafterConfig

    def setup(self) -> None:
        config, width = self.config, self.backbone.width
        if count := config.mask_embeddings:
            self.masks = declare(self, "masks", zeros, (count, width), (None, "embed"))
        adapted = range(config.entry_layer, self.backbone.layers) if config.adapter_rank else ()
        self.adapters = {str(i): Adapters(self.backbone, config, i) for i in adapted}
        if size := config.head_width:
            axes = ("draft_head", None)
            self.head_in = declare(self, "head_in", fan_in_normal, (size, 2 * width), axes)
            self.head_out = declare(self, "head_out", zeros, (width, size), axes[::-1])

    def enter(self, origin_state: Hidden, slot: Int[Array, "batch tokens"]) -> Hidden:
        """The masks' states at the entry layer. Late masks start from their origin's state."""
        embedding = look_up(self.masks, jnp.minimum(slot, self.config.mask_embeddings - 1))
        if self.config.entry_layer:
            embedding = origin_state + LATE_MASK_GAIN * _rms(origin_state) * embedding
        else:
            embedding *= self.backbone.embedding_scale
        return embedding.astype(origin_state.dtype)

    def layer_adapters(self, layer: int) -> Weights | None:
        return self.adapters[str(layer)]() if str(layer) in self.adapters else None

    def correct(
        self, state: Float[Array, "*batch width"], previous: Float[Array, "*batch width"]
    ) -> Float[Array, "*batch width"]:
        """Tells a mask's final state the embedding of the token just before its target."""
        if not self.config.head_width:
            return state
        eps = self.backbone.norm_eps
        both = jnp.concatenate([rms_norm(state, eps), rms_norm(previous, eps)], axis=-1)
        [inner] = project(both, [self.head_in])
        [correction] = project(jax.nn.silu(inner), [self.head_out])
        return state + correction


def _rms(x: Hidden) -> Float[Array, "batch tokens 1"]:
    return jnp.sqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True))
