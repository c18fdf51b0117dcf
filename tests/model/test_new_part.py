"""A new kind of feed-forward block is one class. This file adds one, and edits nothing else."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.support import TINY, causal_logits, random_params
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.engine.loading.model import place
from tidar_jax.model.layer import LayerSpec
from tidar_jax.model.parts.part import FeedForward, WeightSpec


@dataclass(frozen=True)
class SquaredRelu(FeedForward):
    kind: ClassVar = "squared_relu"
    groups: ClassVar = {"relu_in": ("expand",), "relu_out": ("contract",)}

    width: int

    def weights(self, config):
        shape, axes = (self.width, config.width), ("mlp", "embed")
        return {
            "expand": WeightSpec(shape, axes, "mlp.up_proj", "ffn_up"),
            "contract": WeightSpec(shape[::-1], axes[::-1], "mlp.down_proj", "ffn_down"),
        }

    def run(self, x, inputs):
        [hidden] = inputs.linear(x, "relu_in", ("expand",))
        [output] = inputs.linear(jax.nn.relu(hidden) ** 2, "relu_out", ("contract",))
        return output, None


SPEC = LayerSpec(feed_forward=SquaredRelu(64))
CONFIG = dataclasses.replace(TINY, layer_specs=(LayerSpec(), SPEC))
DRAFTING = Adapters(draft_len=3, entry_layer=1, adapter_rank=4)


@pytest.fixture(scope="module")
def params():
    return random_params(DRAFTING, CONFIG)


def test_it_computes_its_own_formula(params):
    """With attention's output and the first MLP's at zero, the new block is all that is left."""
    weights = jax.tree.map(np.array, params.weights)
    backbone, layer = weights["backbone"], weights["backbone"]["layer_1"]
    for zeroed in (backbone["layer_0"]["output"], backbone["layer_0"]["down"], layer["output"]):
        zeroed[:] = 0

    def norm(x, scale):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG.norm_eps) * scale

    x = backbone["embedding"][:6]
    hidden = np.maximum(norm(x, layer["mlp_norm"]) @ layer["expand"].T, 0) ** 2
    expected = norm(x + hidden @ layer["contract"].T, backbone["final_norm"])
    logits = causal_logits(params.replace(weights=weights), jnp.arange(6))
    np.testing.assert_allclose(logits, expected @ backbone["embedding"].T, atol=1e-4)


def test_it_gets_adapters_and_drafts_exactly_through_the_engine(params):
    weights = jax.device_get(params.weights)
    assert weights["drafter"]["adapters_1"]["expand"].shape == (64, DRAFTING.adapter_rank)
    drafter = StoredDrafter(DRAFTING, weights["drafter"])
    model = place(StoredModel(CONFIG, weights["backbone"], None, drafter), jnp.float32)
    [reply] = tidar_jax.decode(model, [[1, 2, 3]], draft_len=3, max_new_tokens=12)
    logits = causal_logits(params, jnp.array([1, 2, 3, *reply.token_ids]))
    assert reply.token_ids == logits.argmax(-1)[2:-1].tolist()


def test_a_run_can_store_it():
    assert LayerSpec.from_json(SPEC.to_json()) == SPEC
