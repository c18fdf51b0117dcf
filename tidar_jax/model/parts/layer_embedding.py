"""Per-layer embeddings, as in the small Gemma models. A token has an embedding for each layer.

After its feed-forward block, a layer adds `norm(out(activation(gate(x)) * embedding))` to `x`.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.matmul import cpu_norm, project
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.kernel_call import KERNEL_ACTIVATIONS, call_kernel, linear_weights
from tidar_jax.model.parts.part import (
    ACTIVATIONS,
    FeedForward,
    Hidden,
    LayerInputs,
    WeightSpec,
    norm_spec,
)
from tidar_jax.model.weights import Weights, look_up, rms_norm

IN = ("layer_embedding_in", ("layer_embedding_gate",))
OUT = ("layer_embedding_back", ("layer_embedding_out",))


@dataclass(frozen=True)
class LayerEmbedding(FeedForward):
    """It reads the hidden states without a norm. A config's `layer_embedding_width` adds it to
    every layer, so it is not among the kinds of part that a `LayerSpec` stores."""

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        shape, axes = (config.layer_embedding_width, config.width), (None, "embed")
        return {
            "layer_embedding_gate": WeightSpec(shape, axes, "per_layer_input_gate", "inp_gate"),
            "layer_embedding_out": WeightSpec(
                shape[::-1], axes[::-1], "per_layer_projection", "proj"
            ),
            "layer_embedding_output_norm": norm_spec(
                config.width, "post_per_layer_input_norm", "post_norm"
            ),
        }

    def run(self, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, None]:
        [gate] = inputs.linear(x, *IN)
        embedding = inputs.layer_embeddings[:, :, inputs.index]
        [output] = inputs.linear(ACTIVATIONS[inputs.config.activation](gate) * embedding, *OUT)
        return output, None

    def run_kernel(self, x: Hidden, inputs: LayerInputs) -> Hidden:
        """It is the MLP's kernel, with the embeddings in place of the up projection."""
        config = inputs.config
        if inputs.layer_embeddings.shape[:2] != x.shape[:2]:
            raise ValueError(f"the layers' embeddings do not fit states of shape {x.shape}")
        [x] = call_kernel(
            "tidar_mlp",
            x,
            inputs,
            [inputs.layer_embeddings, *linear_weights(inputs, *IN), *linear_weights(inputs, *OUT)],
            norm_prefix="layer_embedding",
            mlp_width=config.layer_embedding_width,
            activation=KERNEL_ACTIVATIONS.index(config.activation),
            layers=config.layers,
            layer=inputs.index,
        )
        return x


def layer_embedding_specs(config: BackboneConfig) -> dict[str, WeightSpec]:
    """The weights that `embed_for_layers` reads. They belong to the backbone, and to no layer."""
    if not (width := config.layer_embedding_width):
        return {}
    table, projection = (
        (config.vocab_size, config.layers * width),
        (config.layers * width, config.width),
    )
    return {
        "layer_embedding": WeightSpec(
            table, ("vocab", None), "model.embed_tokens_per_layer", "per_layer_token_embd"
        ),
        "layer_projection": WeightSpec(
            projection, (None, "embed"), "model.per_layer_model_projection", "per_layer_model_proj"
        ),
        "layer_projection_norm": norm_spec(
            width, "model.per_layer_projection_norm", "per_layer_proj_norm"
        ),
    }


def embed_for_layers(
    config: BackboneConfig,
    weights: Weights,
    tokens: Int[Array, "batch tokens"],
    embedded: Hidden,
    cpu_kernels: bool,
    batch_invariant: bool,
) -> Float[Array, "batch tokens layers layer_width"]:
    """Mixes a row of the table with a projection of the token's ordinary embedding."""
    width, scale = config.layer_embedding_width, weights["layer_projection_norm"]
    shape = (*tokens.shape, config.layers, width)
    [projected] = project(embedded, [weights["layer_projection"]], batch_invariant=batch_invariant)
    # The model divides the projection by sqrt(width) before the norm, which only changes its eps.
    projected, eps = projected.reshape(shape), config.norm_eps * config.width
    if cpu_kernels:
        normed = cpu_norm(projected, eps, scale)
    else:
        normed = rms_norm(projected, eps, scale, batch_invariant)
    rows = look_up(weights["layer_embedding"], tokens).reshape(shape).astype(jnp.float32)
    return ((normed + rows * math.sqrt(width)) * math.sqrt(0.5)).astype(embedded.dtype)
