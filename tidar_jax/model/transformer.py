"""The forward pass. Training, prefill, AR and TiDAR all call it, each with its own layout."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax import device
from tidar_jax.kernels.matmul import Matrix, cpu_norm, project
from tidar_jax.kernels.paged import PagedAttention
from tidar_jax.model.backbone import Backbone, Carry, tap
from tidar_jax.model.cache import Cache, StoredStates
from tidar_jax.model.cache.readers import OverPages, OverStored, Reader, WithinPass
from tidar_jax.model.cache.spec import STATES
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter, LayerAdapters
from tidar_jax.model.layer import specs_of
from tidar_jax.model.layout import Layout
from tidar_jax.model.parts.part import Hidden, Routing
from tidar_jax.model.positions import LayerPositions
from tidar_jax.model.weights import Weights, look_up, rms_norm

States = Float[Array, "*batch width"]
Logits = Float[Array, "*batch vocab"]


class Output(struct.PyTreeNode):
    hidden: Float[Array, "batch tokens width"]
    """The final hidden states. The caller computes logits only for those that it needs."""
    entry_states: Float[Array, "batch real width"]
    """The real tokens' hidden states at the entry layer, where the masks are added."""
    cache: Cache | None
    """The cache with this pass's tokens written, but not yet committed."""
    routing: Routing | None = None
    """For a mixture of experts that ran in JAX: where each router sent the real tokens."""
    tapped: Any = None
    """`[layers, batch, real tokens, width]`: the outputs of the drafter's `tapped_layers`."""


class Transformer(nn.Module):
    config: BackboneConfig
    drafter: Drafter
    dtype: Any = jnp.float32
    """The type of the activations. Weights are cast to it where they are used."""
    cpu_kernels: bool = False
    remat: bool = False
    """Whether the backward pass recomputes each layer's activations instead of storing them."""
    half_cache: bool = False
    """Whether the KV cache is float16, as for a quantised model on the CPU kernels."""
    keeps_states: bool = False
    """Whether the pool also holds each token's entry and final states, so that a drafter can train
    on them without a second pass."""
    attention_kernel: PagedAttention | None = None
    """An accelerator kernel for paged attention. None selects the plain JAX implementation."""
    gpu_products: bool = False
    """Whether the matrices are packed for the H100's product kernel."""
    recurrence_kernel: Any = None
    """The same as `attention_kernel`, for recurrent layers."""

    @property
    def cache_dtype(self) -> Any:
        return jnp.float16 if self.half_cache else self.dtype

    @property
    def batch_invariant(self) -> bool:
        """Whether passes over the cache fix the order of their sums, so that a token's logits have
        the same bits in any step. The CPU kernels always do. In float32 on a CPU without them, the
        padding would cost much, and another order changes only the last digits."""
        return self.dtype != jnp.float32 or not device.current().is_host

    def setup(self) -> None:
        self.backbone = Backbone(self.config, self.cpu_kernels, self.remat, self.recurrence_kernel)

    @property
    def drafter_weights(self) -> Weights:
        return self.variables["params"].get("drafter", {})

    def __call__(
        self,
        tokens: Int[Array, "batch tokens"],
        layout: Layout,
        cache: Cache | StoredStates | None = None,
        entry_states: Float[Array, "batch real width"] | None = None,
    ) -> Output:
        """Runs one forward pass. If an earlier pass ran the real tokens, give their `entry_states`
        in place of them."""
        real_len, entry_layer = layout.flat_real_len, self.drafter.entry_layer
        embedded, real_layout = self.embed(layout.flatten(tokens)), layout.real_part()
        on_kernel = self.cpu_kernels and not specs_of(self.config)[0].mixer.why_no_kernel(
            self.config
        )
        active_cache = cache or (self._no_pages(len(tokens)) if on_kernel else None)
        x, pool = (
            embedded[:, :real_len],
            active_cache.pool if isinstance(active_cache, Cache) else None,
        )
        tapped_layers = self.drafter.tapped_layers if real_len else ()
        tapped = jnp.zeros((len(tapped_layers), *x.shape), x.dtype) if tapped_layers else None
        carry = Carry(x, pool, tapped)

        routings: list[Routing] = []
        if real_len:
            carry, routings = self._run(range(entry_layer), carry, real_layout, active_cache)
        entry_states = carry.x if entry_states is None else entry_states
        if layout.drafting_len:
            masked, slot, origin = layout.drafting_side()
            origin_state = jnp.take_along_axis(entry_states, origin[..., None], 1, mode="clip")
            masks = self.drafter.mask_states(self.drafter_weights, self.config, origin_state, slot)
            drafting_side = jnp.where(masked[..., None], masks, embedded[:, real_len:])
            carry = carry._replace(x=jnp.hstack([carry.x, drafting_side]))
        last_layers = range(entry_layer, self.config.layers)
        (x, pool, tapped), later_routings = self._run(last_layers, carry, layout, active_cache)
        routings += later_routings

        hidden = self._final_states(x, self.batch_invariant and isinstance(cache, Cache))
        routing = jax.tree.map(lambda *each: jnp.concatenate(each), *routings) if routings else None
        if tapped_layers:
            # As in transformers, the last layer's output is taken after the final norm.
            normed = hidden / self.config.logit_scale
            tapped = tap(tapped, tapped_layers, self.config.layers - 1, normed)
        if not isinstance(cache, Cache):
            return Output(hidden, entry_states, None, routing, tapped)
        written = cache.replace(pool=pool)
        if self.keeps_states and real_len:
            for index, states in enumerate([entry_states, hidden]):
                written = written.write(STATES, index, layout, states)
        return Output(hidden, entry_states, written, routing, tapped)

    def states(self, tokens: Int[Array, "batch tokens"], layout: Layout) -> tuple[Array, ...]:
        config, entry_layer = self.config, self.drafter.entry_layer
        entry, _ = self._run(range(entry_layer), Carry(self.embed(tokens), None), layout, None)
        batch, size = tokens.shape
        shape = (batch, config.layers - entry_layer, 2, size, config.kv_heads, config.head_dim)
        start = entry._replace(pool=StoredStates(jnp.zeros(shape, self.dtype)))
        (x, kept, _), _ = self._run(range(entry_layer, config.layers), start, layout, None)
        return entry.x, self._final_states(x), kept.keys_values

    def _run(
        self, layers: range, carry: Carry, layout: Layout, cache: Any
    ) -> tuple[Carry, list[Routing]]:
        adapters = self.drafter.layer_adapters(self.drafter_weights, layout)
        return self.backbone.run_layers(
            layers,
            carry,
            layer_positions(self.config, layout, cache),
            self._kv_reader(layout, cache),
            adapters if layout.drafting_len else LayerAdapters(0, {}),
            self.drafter.tapped_layers,
            self.batch_invariant and isinstance(cache, Cache),
        )

    def _final_states(self, x: Hidden, batch_invariant: bool = False) -> Hidden:
        """Applies the final norm and the logit scale, giving the input of the output matrix."""
        config, scale = self.config, self.backbone.final_norm
        scale = scale if config.logit_scale == 1 else scale * config.logit_scale
        if self.cpu_kernels:
            return cpu_norm(x, config.norm_eps, scale)
        return rms_norm(x, config.norm_eps, scale, batch_invariant)

    def _kv_reader(self, layout: Layout, cache: Cache | StoredStates | None) -> Reader:
        if isinstance(cache, Cache):
            return OverPages(cache.page_tables, layout, self.cache_dtype, self.attention_kernel)
        if cache:
            return OverStored(cache, layout, self.drafter.entry_layer)
        return WithinPass(layout, self.drafter.entry_layer)

    def _no_pages(self, batch: int) -> Cache:
        """The attention kernel always takes a cache, so a pass without one gets an empty one."""
        config = self.config
        return Cache.without_pages(batch, config.layers, config.kv_heads * config.head_dim)

    def embed(self, tokens: Int[Array, "*batch"]) -> States:
        rows = look_up(self.backbone.embedding, tokens)
        return (rows * self.config.embedding_scale).astype(self.dtype)

    def draft_states(self, hidden: States, previous: Int[Array, "*batch"]) -> States:
        """Returns a mask's final state, conditioned on the token just before its target."""
        embedded = self.embed(previous)
        return self.drafter.draft_states(self.drafter_weights, self.config, hidden, embedded)


def layer_positions(config: BackboneConfig, layout: Layout, cache: Any) -> LayerPositions:
    text_len = None
    if config.longrope_switch_len:
        known = cache and cache.text_len
        each = layout.text_len() if known is None else known[:, None] + 0 * layout.position
        text_len = layout.flatten(each)
    mixers = [spec.mixer for spec in specs_of(config)]
    ropes, windows = [m.rope_in(config) for m in mixers], [m.window for m in mixers]
    return LayerPositions(config, ropes, windows, layout.flatten(layout.position), text_len)


def to_logits(
    states: States,
    readout: Matrix,
    count: Int[Array, ""] | None = None,
    batch_invariant: bool = False,
) -> Logits:
    """Projects states to logits. Logits past the first `count` may be left unwritten."""
    return project(states, [readout], jnp.float32, count, batch_invariant=batch_invariant)[0]
