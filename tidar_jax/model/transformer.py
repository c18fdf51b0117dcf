"""The forward pass. Training, prefill, AR and TiDAR all call it, each with its own layout."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax import device
from tidar_jax.errors import UsageError
from tidar_jax.kernels.matmul import Matrix, cpu_norm, project
from tidar_jax.kernels.paged import PagedAttention
from tidar_jax.model.backbone import Backbone, Carry, tap
from tidar_jax.model.cache import Cache, StoredStates
from tidar_jax.model.cache.readers import OverPages, OverStored, Reader, WithinPass
from tidar_jax.model.cache.spec import ATTENTION, STATES
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter, LayerAdapters
from tidar_jax.model.layer import attention_layers, attention_stores, shared_kv_layers, specs_of
from tidar_jax.model.layout import Layout
from tidar_jax.model.parts.layer_embedding import embed_for_layers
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
    int8_cache: bool = False
    """Whether the backbone's keys and values are cached in 8 bits. A drafter's are not."""
    keeps_states: bool = False
    """Whether the pool also holds each token's entry, final and tapped states, so that a drafter
    can train on them without a second pass."""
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
    def backbone_cache_dtype(self) -> Any:
        """Teaching reads the keys and values back, and needs them as floats."""
        return jnp.int8 if self.int8_cache and not self.keeps_states else self.cache_dtype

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

        by_layer = self._layer_embeddings(layout.flatten(tokens), embedded, layout, cache)

        routings: list[Routing] = []
        if real_len:
            carry, routings = self._run(
                range(entry_layer), carry, real_layout, active_cache, by_layer
            )
        entry_states = carry.x if entry_states is None else entry_states
        if layout.drafting_len:
            masked, slot, origin = layout.drafting_side()
            origin_state = jnp.take_along_axis(entry_states, origin[..., None], 1, mode="clip")
            masks = self.drafter.mask_states(self.drafter_weights, self.config, origin_state, slot)
            drafting_side = jnp.where(masked[..., None], masks, embedded[:, real_len:])
            carry = carry._replace(x=jnp.hstack([carry.x, drafting_side]))
        last_layers = range(entry_layer, self.config.layers)
        carry, later_routings = self._run(last_layers, carry, layout, active_cache, by_layer)
        x, pool, tapped = carry.x, carry.pool, carry.tapped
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
            for index, states in enumerate(
                [entry_states, hidden, *(tapped if tapped_layers else ())]
            ):
                written = written.write(STATES, index, layout, states)
        return Output(hidden, entry_states, written, routing, tapped)

    def states(self, tokens: Int[Array, "batch tokens"], layout: Layout) -> tuple[Array, ...]:
        config, entry_layer = self.config, self.drafter.entry_layer
        check_states_can_be_stored(config, entry_layer)
        embedded = self.embed(tokens)
        by_layer = self._layer_embeddings(tokens, embedded, layout, None)
        entry, _ = self._run(range(entry_layer), Carry(embedded, None), layout, None, by_layer)
        batch, size = tokens.shape
        shape = (batch, config.layers - entry_layer, 2, size, config.kv_heads, config.head_dim)
        start = entry._replace(pool=StoredStates(jnp.zeros(shape, self.dtype)))
        last, _ = self._run(range(entry_layer, config.layers), start, layout, None, by_layer)
        return entry.x, self._final_states(last.x), last.pool.keys_values

    def _run(
        self,
        layers: range,
        carry: Carry,
        layout: Layout,
        cache: Any,
        layer_embeddings: Array | None,
    ) -> tuple[Carry, list[Routing]]:
        adapters = self.drafter.layer_adapters(self.drafter_weights, layout)
        return self.backbone.run_layers(
            layers,
            carry._replace(shared_kv=_shared_kv(self.config, carry)),
            layer_positions(self.config, layout, cache),
            self._kv_reader(layout, cache),
            adapters if layout.drafting_len else LayerAdapters(0, {}),
            self.drafter.tapped_layers,
            self.batch_invariant and isinstance(cache, Cache),
            None if layer_embeddings is None else layer_embeddings[:, : carry.x.shape[1]],
        )

    def _layer_embeddings(
        self, tokens: Array, embedded: Hidden, layout: Layout, cache: Any
    ) -> Array | None:
        """Each token's embedding for each layer. A mask stands for no token, and gets zeros."""
        if not self.config.layer_embedding_width:
            return None
        invariant = self.batch_invariant and isinstance(cache, Cache)
        weights = self.backbone.layer_embedding_weights
        by_layer = embed_for_layers(
            self.config, dict(weights), tokens, embedded, self.cpu_kernels, invariant
        )
        if not layout.drafting_len:
            return by_layer
        masked = jnp.pad(layout.drafting_side()[0], ((0, 0), (layout.flat_real_len, 0)))
        return jnp.where(masked[..., None, None], 0, by_layer)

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
        stores = attention_stores(self.config, jnp.float32)
        caches = {
            n: Cache.without_pages(batch, self.config.layers, stores[n].width) for n in stores
        }
        pool = {name: cache.pool[ATTENTION] for name, cache in caches.items()}
        return next(iter(caches.values())).replace(pool=pool)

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
    head_dims = {i: layer.kv_shape(config)[1] for i, layer in attention_layers(config).items()}
    widths = [head_dims.get(i, config.head_dim) - config.unrotated for i in range(config.layers)]
    return LayerPositions(config, ropes, widths, windows, layout.flatten(layout.position), text_len)


def _shared_kv(config: BackboneConfig, carry: Carry) -> dict[int, tuple[Array, ...]] | None:
    """`carry.shared_kv` with room for every token of `carry.x`. Masks that enter after a shared
    layer have no keys and values in it, and keep these zeros."""
    (batch, tokens, _), shared = carry.x.shape, {}
    for index, layer in shared_kv_layers(config).items():
        empty = jnp.zeros((batch, 0, *layer.kv_shape(config)), carry.x.dtype)
        halves = carry.shared_kv[index] if carry.shared_kv else (empty, empty)
        padding = ((0, 0), (0, tokens - halves[0].shape[1]), (0, 0), (0, 0))
        shared[index] = tuple(jnp.pad(half, padding) for half in halves)
    return shared or None


def has_uniform_keys_values(config: BackboneConfig) -> bool:
    """Whether every attention layer has keys and values of its own, all of one shape."""
    shapes = {layer.kv_shape(config) for layer in attention_layers(config).values()}
    return shapes <= {(config.kv_heads, config.head_dim)} and not shared_kv_layers(config)


def check_states_can_be_stored(config: BackboneConfig, entry_layer: int) -> None:
    """Teaching stores the keys and values from the entry layer on in one array."""
    if entry_layer < config.layers and not has_uniform_keys_values(config):
        raise UsageError(
            "adapters cannot be taught to a model whose layers share their keys and values, "
            "or have heads of different sizes; a drafter of the kind pointer or dspark can"
        )


def soft_cap(logits: Logits, cap: float | None) -> Logits:
    """Applies a config's `logit_cap` to the result of `to_logits`."""
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def to_logits(
    states: States,
    readout: Matrix,
    count: Int[Array, ""] | None = None,
    batch_invariant: bool = False,
) -> Logits:
    """Projects states to logits. Logits past the first `count` may be left unwritten."""
    return project(states, [readout], jnp.float32, count, batch_invariant=batch_invariant)[0]
