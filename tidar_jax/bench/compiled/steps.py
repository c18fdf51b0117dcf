"""The engine's programs for one request on a GPU, built from a model's shapes with no weights."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from tidar_jax.decoding.penalties import Penalties
from tidar_jax.decoding.settings import AR, Features, Plan
from tidar_jax.decoding.state import DecodeState
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.running.calls import CallBuilder
from tidar_jax.engine.running.compiler import Call
from tidar_jax.engine.running.programs import FlatParams
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.kernels import paged_kernels
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized
from tidar_jax.model import stacking
from tidar_jax.model.cache import pages_for
from tidar_jax.model.config import MAX_DRAFT_LEN, BackboneConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.host_weights import Deferred, format_of, is_weight
from tidar_jax.model.layer import specs_of, weight_specs
from tidar_jax.model.params import Params, weight_shapes
from tidar_jax.model.quantization import quantized
from tidar_jax.model.transformer import Transformer

CONTEXT_LEN, DRAFT_LEN = 1024, 16
DTYPE = jnp.bfloat16


class StepKind(NamedTuple):
    name: str
    drafter: Drafter
    plan: Plan


def step_kinds(config: BackboneConfig) -> list[StepKind]:
    """The tree's drafter has the shape that `tidar teach` gives it on a GPU."""
    taught = Adapters(8, entry_layer=config.layers - max(config.layers // 4, 1))
    return [
        StepKind("AR", PROMPT_LOOKUP_ONLY, AR),
        StepKind(f"tree of {DRAFT_LEN}", taught, Plan(DRAFT_LEN, "tree")),
        StepKind(f"quadratic, K = {DRAFT_LEN}", JointMasks(DRAFT_LEN), Plan(DRAFT_LEN)),
    ]


def abstract_params(config: BackboneConfig, drafter: Drafter, quantize: str | None) -> Params:
    """The model as `load` would place it on a GPU, with shapes in place of its arrays."""
    module = Transformer(config, drafter, DTYPE, attention_kernel=_attention_kernel(config))
    weights = {"drafter": {}} | nn.unbox(weight_shapes(module))
    unread = jax.tree.map(lambda w: Deferred(w.shape, "bfloat16", _no_values), weights)
    unread["backbone"] = quantized(unread["backbone"], config, quantize)
    stacks = stacking.stacks_of(config, unread["backbone"], drafter.entry_layer, decoding=True)

    def stacked(*layers: Any) -> Any:
        return jax.tree.map(stacking.stacked_shape, *layers)

    placed = jax.tree.map(_placed_shape, unread, is_leaf=is_weight)
    return Params(module, stacking.stack(placed, stacks, stacked))


def lowered(params: Params, plan: Plan, where: Any) -> Any:
    """The pass that verifies one row's drafts, with every decode option compiled in."""
    sizes = EngineSizes(params, EngineOptions())
    call: Call = CallBuilder(params, sizes).idle_verify(plan.draft_len, plan, Features.ALL)
    pool = params.pool_shapes(pages_for(CONTEXT_LEN + MAX_DRAFT_LEN) * 64)
    state = DecodeState.idle(params, pool, sizes.rows, sizes.table_len, MAX_DRAFT_LEN)
    state = state.replace(penalties=Penalties.create(sizes.rows))
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
        (FlatParams.of(params), state, *call.inputs),
    )
    return call.program.function.lower(*arguments, *call.program.static_arguments)


def weight_bytes_needed(config: BackboneConfig, quantize: str | None) -> int:
    """The weights that one token reads: its chosen experts, and one row of an untied embedding."""
    shapes = nn.unbox(weight_shapes(Transformer(config, PROMPT_LOOKUP_ONLY)))["backbone"]
    unread = jax.tree.map(lambda w: Deferred(w.shape, "bfloat16", _no_values), shapes)
    total = 0.0
    for (*layer, name), weight in flatten_dict(quantized(unread, config, quantize)).items():
        share = 1.0
        if layer:
            share = weight_specs(config, int(layer[0].removeprefix("layer_")))[name].active_share
        elif name == "embedding" and not config.tied_embeddings:
            share = 1 / config.vocab_size
        total += share * size_in_bytes(_placed_shape(weight))
    return round(total)


def cache_bytes_needed(config: BackboneConfig) -> list[int]:
    """For each layer, the keys and values that a row of CONTEXT_LEN tokens attends to."""
    per_token = 2 * config.kv_heads * config.head_dim * jnp.dtype(DTYPE).itemsize
    return [per_token * min(s.mixer.window or CONTEXT_LEN, CONTEXT_LEN) for s in specs_of(config)]


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _placed_shape(weight: Deferred) -> Any:
    if not (block := BLOCK_FORMATS.get(format_of(weight))):
        return jax.ShapeDtypeStruct(weight.shape, DTYPE if len(weight.shape) > 1 else jnp.float32)
    blocks = (*weight.shape[:-1], weight.shape[-1] // block.weights)
    words = jax.ShapeDtypeStruct((*blocks, block.words), jnp.uint32)
    scales = jax.ShapeDtypeStruct((*blocks, block.scales), jnp.float16)
    return Quantized(words, scales, weight.format)


def _attention_kernel(config: BackboneConfig) -> Any:
    """The kernel that `load` would choose, if it passed its check on the card."""
    if not paged_kernels.supported("gpu", config.kv_heads, config.head_dim, DTYPE):
        return None
    try:
        return paged_kernels.kernel_for("gpu")
    except ImportError:  # this JAX lacks the kernel's backend
        return None


def _no_values() -> Any:
    raise AssertionError("compiling needs only the weights' shapes")
