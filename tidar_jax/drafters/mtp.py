"""The multi-token prediction (MTP) head that Qwen3.5 and Qwen3-Next checkpoints come with.

It is one decoder layer, which borrows the backbone's embedding and output matrix. Its input for a
token joins that token's embedding with the backbone's state for the token before, taken after the
final norm. Its output predicts the next token, and stands in for the backbone's state at the next
depth:

    position    0    1     2     3     4     5
    token       t    t     t     a     d1    d2       a is the anchor
    state            h0    h1    h2    g3    g4       h from the backbone, g from the head
    predicts                     d1    d2    d3

A pair's keys and values are stored at its token's position, so a page depends on no later token and
can be shared. Position 0 has no pair, and nothing attends to it. Each pass of the backbone writes
the pairs of its tokens, with its own states. Drafting writes nothing to the cache.

`checkpoints/drafters/mtp.py` reads the head from a checkpoint.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding.sources.block import best_children, sample_drafts
from tidar_jax.decoding.sources.source import DraftRequest, Drawn, Recent, Source
from tidar_jax.decoding.state import NO_ROW, DecodeState
from tidar_jax.decoding.tree import BEAM
from tidar_jax.drafters.last_states import LastStatesSpec
from tidar_jax.kernels.matmul import cpu_norm, project
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.model import layer as layers
from tidar_jax.model import layout as layouts
from tidar_jax.model import rope, sharding
from tidar_jax.model.cache import Cache
from tidar_jax.model.cache.groups import FullAttention
from tidar_jax.model.cache.readers import OverPages
from tidar_jax.model.cache.spec import ATTENTION
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import DraftCost, Drafter, WeightSpecs
from tidar_jax.model.host_weights import format_of
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import LayerInputs, WeightSpec, norm_spec
from tidar_jax.model.quantization import block_formats, quantize_weight
from tidar_jax.model.transformer import layer_positions
from tidar_jax.model.weights import Weights, look_up, rms_norm

STORE, STATES_STORE = "drafter", "drafter_states"
"""The cache stores for its keys and values, and for the backbone's latest states."""
LAYER = "head_layer"


@dataclass(frozen=True, kw_only=True)
class PredictionHead(Drafter):
    kind: ClassVar[str] = "mtp"
    block_formats: ClassVar[tuple[str, ...]] = ("Q8_0",)

    network: BackboneConfig
    """Its layer, as the architecture of a model with only that one."""
    last_layer: int
    """The number of the backbone's last layer."""

    def weight_specs(self, backbone: BackboneConfig) -> WeightSpecs:
        width, norm = backbone.width, norm_spec(backbone.width, "", "")
        specs: WeightSpecs = dict.fromkeys(("embedding_norm", "state_norm", "final_norm"), norm)
        specs["join"] = WeightSpec((width, 2 * width), ("embed", None))
        return specs | {LAYER: layers.weight_specs(self.network, 0)}

    def decoding_weights(
        self, weights: Weights, backbone: BackboneConfig, cpu_kernels: bool
    ) -> Weights:
        """Beside a quantised backbone, its matrices are quantised too, unless they already are."""
        if not (formats := block_formats(weights["backbone"])):
            return weights

        def quantized(spec: WeightSpec, weight: Any) -> Any:
            if spec.precision == "full" or format_of(weight) in BLOCK_FORMATS:
                return weight
            is_small = spec.precision == "usual" and "Q4_K" in formats
            return quantize_weight(weight, "Q4_K" if is_small else "Q8_0")

        head, specs = weights["drafter"], self.weight_specs(backbone)
        layer = {name: quantized(spec, head[LAYER][name]) for name, spec in specs[LAYER].items()}
        join = quantized(specs["join"]._replace(precision="higher"), head["join"])
        return weights | {"drafter": head | {LAYER: layer, "join": join}}

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """The last layer's output is tapped after the final norm."""
        return (self.last_layer,)

    def cache_stores(self, dtype: Any) -> dict[str, Any]:
        return {
            STORE: layers.attention_pages(self.network, dtype),
            STATES_STORE: LastStatesSpec((FullAttention(),), self.network.width, dtype),
        }

    def write_cache(
        self, params: Params, tapped: Array, layout: Layout, cache: Cache, tokens: Array
    ) -> Cache:
        """With one layer, a pair's keys and values depend on that pair alone."""
        network, weights, dtype = self.network, params.weights["drafter"], params.module.cache_dtype
        layout, tables, states = layout.real_part(), cache.page_tables, tapped[0]
        last_states: Any = cache.pool[STATES_STORE]
        count = (layout.token_list.segment >= 0).sum() if layout.token_list else None
        previous = last_states.previous(tables, layout, states)
        x = _join(params, previous, layout.flatten(tokens[:, : layout.real_len]), count)

        layer, invariant = weights[LAYER], params.module.batch_invariant
        x = _norm(params, x, layer["attention_norm"])
        keys, values = project(x, [layer["key"], layer["value"]], None, count, invariant)
        keys, values = keys + layer.get("key_bias", 0), values + layer.get("value_bias", 0)
        heads = keys.reshape(*keys.shape[:2], -1, network.head_dim)
        heads = rms_norm(heads, network.norm_eps, layer["key_norm"], invariant)
        heads = rope.rotate(heads, layer_positions(network, layout, cache)[0].rotation)
        keys = heads.reshape(keys.shape)
        cache = cache.write(STORE, 0, layout, keys.astype(dtype), values.astype(dtype))
        # The write must depend on the read. Otherwise XLA would copy the whole store.
        states += 0 * jnp.nan_to_num(x[:1, :1, :1])
        last_states = last_states.after_pass(tables, layout, states)
        return cache.replace(pool=cache.pool | {STATES_STORE: last_states})

    def commit_cache(
        self, tapped: Any, layout: Layout, cache: Cache, path: Array, count: Array
    ) -> Cache:
        if path.shape[1] == 1:  # no draft can have been rejected
            return cache
        last_states: Any = cache.pool[STATES_STORE]
        last_states = last_states.after_path(cache.page_tables, layout, tapped[0], path, count)
        return cache.replace(pool=cache.pool | {STATES_STORE: last_states})

    def propose(
        self, params: Params, state: DecodeState, request: DraftRequest
    ) -> tuple[DecodeState, Source]:
        cache = state.cache_of(request.chosen, request.rows.length)
        return state, HeadSource(self, params, cache, request)

    def cost(self, backbone: BackboneConfig, weights: Weights) -> DraftCost:
        """Each depth runs the layer, and then reads the whole output matrix."""
        layer = round(layers.active_weights(self.network, 0, BEAM))
        return DraftCost(head_weights=layer + 2 * backbone.width**2, sequential=True)

    def fits_depth(self, backbone: BackboneConfig) -> bool:
        return self.last_layer == backbone.layers - 1

    def to_json(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        settings["network"]["layer_specs"] = [spec.to_json() for spec in self.network.layer_specs]
        return settings

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Drafter:
        specs = [layers.LayerSpec.from_json(spec) for spec in stored["network"]["layer_specs"]]
        return super().from_json(stored | {"network": stored["network"] | {"layer_specs": specs}})


class Tips(NamedTuple):
    """The head's state during drafting. It has a pair for each tip at each depth, in that order."""

    states: Any
    """`[batch, beam, width]`: each tip's state, or its parent's until `advance` has run."""
    ancestors: Any
    """`[batch, beam, pairs]`: the pairs on the way to each tip."""
    inputs: Any
    """`[batch, pairs, width]`."""
    attention_mask: Any
    store: Any
    """The kernels take over the memory of the keys and values, so keeping the old would copy it."""


@dataclass
class HeadSource(Source):
    """Runs the head once for each depth. A pass runs the tips' ancestors again, so that branches
    need no memory in the cache. That is a few tokens through one layer."""

    head: PredictionHead
    params: Params
    cache: Cache
    request: DraftRequest
    is_deterministic: bool = False

    def __post_init__(self) -> None:
        config, self.depths = self.params.config, self.request.plan.masks(self.head)
        readout = config.vocab_size * config.width
        backbone = sum(layers.active_weights(config, index) for index in range(config.layers))
        drafted = len(self.params.draft_vocabulary) * config.width
        self.depth_cost = (self.head.cost(config, {}).head_weights + drafted) / (backbone + readout)

    def tips(self, beam: int) -> Tips:
        cache, module, pairs = self.cache, self.params.module, self.depths * beam
        last_states: Any = cache.pool[STATES_STORE]
        state = last_states.last(cache.page_tables).astype(module.dtype)
        batch, width = state.shape
        return Tips(
            jnp.repeat(state[:, None], beam, axis=1),
            jnp.zeros((batch, beam, pairs), bool),
            jnp.zeros((batch, pairs, width), module.dtype),
            jnp.zeros((batch, pairs, pairs), bool),
            cache.pool[STORE],
        )

    def advance(self, tips: Tips, previous: Array, depth: Array) -> Tips:
        if (mesh := self.params.mesh) is None:
            return self._advance(tips, previous, depth)
        rules = sharding.rules(mesh, self.params.module, 1)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), nn.logical_axis_rules(rules):
            return self._advance(tips, previous, depth)

    def _advance(self, tips: Tips, previous: Array, depth: Array) -> Tips:
        params, (batch, beam, pairs) = self.params, tips.ancestors.shape
        new = depth * beam + jnp.arange(beam)
        ancestors = tips.ancestors | (new[:, None] == jnp.arange(pairs))
        inputs = tips.inputs.at[:, new].set(_join(params, tips.states, previous))
        attention_mask = tips.attention_mask.at[:, new].set(ancestors)

        layout = layouts.blocks_alone(self.cache.length[:, None] - 1, pairs)
        layout = layout.replace(
            position=layout.cached_len + layout.slot // beam, attention_mask=attention_mask
        )
        needed = ancestors.any(1) & (self.request.chosen != NO_ROW)[:, None]
        layout = layouts.without_padding(layout, needed, 0, batch * pairs)
        x, store = self._run_layer(layout.flatten(inputs), layout, tips.store)
        states = _norm(
            params, layout.by_segment(x)[:, new], params.weights["drafter"]["final_norm"]
        )
        return Tips(states, ancestors, inputs, attention_mask, store)

    def _run_layer(self, x: Array, layout: Layout, store: Any) -> tuple[Array, Any]:
        network, module = self.head.network, self.params.module
        # Once the rotations are known, a position only says where a token's window starts. So with
        # every token at position 1 and a window of 1, attention skips position 0 and nothing else.
        positions = layer_positions(network, layout, self.cache)[0]._replace(window=1)
        layout = layout.replace(position=jnp.ones_like(layout.position))
        tables, kernel = self.cache.page_tables, module.attention_kernel
        inputs = LayerInputs(
            config=network,
            weights=self.params.weights["drafter"][LAYER],
            adapters={},
            adapter_rank=0,
            layout=layout,
            positions=positions,
            kv_reader=OverPages(tables, layout, module.cache_dtype, kernel),
            index=0,
            batch_invariant=module.batch_invariant,
        )
        [spec] = layers.specs_of(network)
        x, pool, _ = layers.run_layer(spec, x, {ATTENTION: store}, inputs, module.cpu_kernels)
        return x, pool[ATTENTION]

    def finish(self, state: DecodeState, tips: Tips) -> DecodeState:
        return state.replace(pool=state.pool | {STORE: tips.store})

    def chain(self, size: int) -> None:
        return None

    def draw(self, tips: Tips, recent: Recent, depth: Array) -> Drawn:
        rows = self.request.rows
        return sample_drafts(self.params, tips.states, rows, rows.next_indices(1) + depth)

    def children(self, tips: Tips, previous: Array, depth: Array) -> tuple[Array, Array]:
        return best_children(self.params, tips.states, self.request.rows, depth)

    def follow(self, tips: Tips, kept: Array, tokens: Array) -> Tips:
        row = jnp.arange(len(kept))[:, None]
        return tips._replace(states=tips.states[row, kept], ancestors=tips.ancestors[row, kept])

    def run_on(self, tips: Tips, size: int) -> None:
        return None


def _join(params: Params, states: Array, tokens: Array, count: Array | None = None) -> Array:
    """The layer's input for each token and the state before it, or for the first `count`."""
    weights, module = params.weights["drafter"], params.module
    embedded = look_up(params.weights["backbone"]["embedding"], tokens)
    halves = [
        _norm(params, embedded.astype(module.dtype), weights["embedding_norm"]),
        _norm(params, states.astype(module.dtype), weights["state_norm"]),
    ]
    both = jnp.concatenate(halves, axis=-1)
    return project(both, [weights["join"]], None, count, module.batch_invariant)[0]


def _norm(params: Params, x: Array, scale: Array) -> Array:
    if params.module.cpu_kernels:
        return cpu_norm(x, params.config.norm_eps, scale)
    return rms_norm(x, params.config.norm_eps, scale, params.module.batch_invariant)
