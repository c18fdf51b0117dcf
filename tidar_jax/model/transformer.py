"""The forward pass. Training, prefill, AR and TiDAR all call it, each with its own layout."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.layer import cpu_norm
from tidar_jax.kernels.matmul import Matrix, project
from tidar_jax.kernels.paged import PAGE_SIZE, PrefixAttention
from tidar_jax.model import cache as caches
from tidar_jax.model import dflash, stacking
from tidar_jax.model.attention import Attention, OverPages, OverStored, WithinPass
from tidar_jax.model.cache import Cache, Pool, StoredStates
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.layer import Hidden, KernelLayer, Layer, beyond_kernel
from tidar_jax.model.layout import Layout
from tidar_jax.model.positions import LayerPositions
from tidar_jax.model.weights import declare, look_up, rms_norm, small_normal

States = Float[Array, "*batch width"]
Logits = Float[Array, "*batch vocab"]


class Output(struct.PyTreeNode):
    hidden: Float[Array, "batch tokens width"]
    """Final states. The caller turns only those that it needs into logits."""
    entry_states: Float[Array, "batch clean width"]
    """The clean tokens' states at the layer where masks join."""
    cache: Cache | None
    """With the pass written, but not committed."""


class Flow(NamedTuple):
    """What goes from layer to layer."""

    x: Any
    pool: Any
    outputs: Any
    """Of the layers that a DFlash drafter reads."""


class Backbone(nn.Module):
    """The weights of an ordinary autoregressive model."""

    config: BackboneConfig
    layer_kernel: bool
    remat: bool

    def setup(self) -> None:
        config = self.config
        table = (small_normal, (config.vocab_size, config.width), ("vocab", "embed"))
        self.embedding = declare(self, "embedding", *table)
        if not config.tied_embeddings:
            self.readout = declare(self, "readout", *table)
        layer = nn.remat(Layer, static_argnums=(7,)) if self.remat else Layer  # 7 is clean_len
        self.layer = [
            KernelLayer(config) if self.layer_kernel else layer(config)
            for _ in range(config.layers)
        ]
        self.final_norm = declare(
            self, "final_norm", nn.initializers.ones, (config.width,), (None,)
        )


class Transformer(nn.Module):
    config: BackboneConfig
    drafting: DrafterConfig
    dtype: Any = jnp.float32
    """The type of the activations. Weights are cast to it where they are used."""
    cpu_kernels: bool = False
    remat: bool = False
    """The backward pass computes each layer's activations again, and so need not store them."""
    half_cache: bool = False
    """The KV cache is float16, as for a quantised model on the CPU kernels."""
    keeps_states: bool = False
    """The pool also holds each token's entry state and final state. A drafter learns from those,
    and so they need no second pass."""
    attention_kernel: PrefixAttention | None = None
    """An accelerator's own attention over the pages, in place of the plain one."""

    @property
    def cache_dtype(self) -> Any:
        return jnp.float16 if self.half_cache else self.dtype

    def setup(self) -> None:
        layer_kernel = self.cpu_kernels and not beyond_kernel(self.config)
        self.backbone = Backbone(self.config, layer_kernel, self.remat)
        self.drafter = Drafter(self.config, self.drafting)

    def __call__(
        self,
        tokens: Int[Array, "batch tokens"],
        layout: Layout,
        cache: Cache | StoredStates | None = None,
        entry_states: Float[Array, "batch clean width"] | None = None,
    ) -> Output:
        """`entry_states` stands in for the clean tokens, where an earlier pass computed them."""
        real_len, entry_layer = layout.listed_real_len, self.drafting.entry_layer
        embedded, clean = self.embed(layout.as_listed(tokens)), layout.real_part()
        seen = cache or (self._no_pages(len(tokens)) if self.backbone.layer_kernel else None)
        x, pool = embedded[:, :real_len], seen.pool if isinstance(seen, Cache) else None
        reads = self.drafting.dflash if isinstance(cache, Cache) else None
        flow = Flow(x, pool, reads and jnp.zeros((len(reads.target_layers), *x.shape), x.dtype))

        if real_len:
            flow = self._run(range(entry_layer), flow, clean, seen)
        entry_states = flow.x if entry_states is None else entry_states
        if layout.drafting_len:
            masked, slot, origin = layout.drafting_side()
            origin_state = jnp.take_along_axis(entry_states, origin[..., None], 1, mode="clip")
            masks = self.drafter.enter(origin_state, slot)
            drafting_side = jnp.where(masked[..., None], masks, embedded[:, real_len:])
            flow = flow._replace(x=jnp.hstack([flow.x, drafting_side]))
        x, pool, outputs = self._run(range(entry_layer, self.config.layers), flow, layout, seen)

        norm = cpu_norm if self.cpu_kernels else rms_norm
        hidden = norm(x, self.config.norm_eps, self.backbone.final_norm)
        if not isinstance(cache, Cache):
            return Output(hidden, entry_states, None)
        assert pool is not None
        at = OverPages(cache, clean, self.dtype).addresses()
        if self.keeps_states and real_len:
            for index, states in enumerate([entry_states, hidden[:, :real_len]]):
                pool = pool.replace(states=caches.write(pool.states, index, at, states))
        if reads:
            # As transformers reports them, the last layer's output has had the final norm.
            outputs = self._noted(outputs, self.config.layers - 1, hidden)
            rotation = _positions(reads.network, layout, cache)[0].rotation
            context = dflash.context(self.variables["params"]["drafter"], reads, outputs, rotation)
            pool = pool.replace(drafter=dflash.write(pool.drafter, at, context, self.cache_dtype))
        return Output(hidden, entry_states, cache.replace(pool=pool))

    def states(self, tokens: Int[Array, "batch tokens"], layout: Layout) -> tuple[Array, ...]:
        config, entry_layer = self.config, self.drafting.entry_layer
        entry = self._run(range(entry_layer), Flow(self.embed(tokens), None, None), layout, None)
        batch, size = tokens.shape
        shape = (batch, config.layers - entry_layer, 2, size, config.kv_heads, config.head_dim)
        room = entry._replace(pool=StoredStates(jnp.zeros(shape, self.dtype)))
        x, kept, _ = self._run(range(entry_layer, config.layers), room, layout, None)
        return entry.x, rms_norm(x, config.norm_eps, self.backbone.final_norm), kept.keys_values

    def _run(self, layers: range, flow: Flow, layout: Layout, cache: Any) -> Flow:
        """Layers whose weights are stacked run as a scan, and others one by one."""
        positions, attention = (
            _positions(self.config, layout, cache),
            self._attention(layout, cache),
        )

        def through(layer: Any, flow: Flow, index: Any, adapters: Any) -> Flow:
            inputs = (positions[index], attention, flow.pool, index, adapters)
            x, pool = layer(flow.x, *inputs, layout.listed_real_len)
            return Flow(x, pool, self._noted(flow.outputs, index, x))

        def scanned(flow: Flow, own: tuple[Any, ...]) -> tuple[Flow, None]:
            index, weights, adapters = own
            layer = functools.partial(Layer(self.config, parent=None).apply, {"params": weights})
            return through(layer, flow, index, adapters), None

        alone = self.is_initializing() or not layout.real_len
        adapted = layout.drafting_len and (alone or not self.drafting.reveals_anchor)
        index = layers.start
        while index < layers.stop:
            adapters = self.drafter.layer_adapters(index) if adapted else None
            weights = None if self.is_initializing() else self._layer_weights(index)
            if size := weights and stacking.stack_size(weights):
                body = jax.checkpoint(scanned, prevent_cse=False) if self.remat else scanned
                flow, _ = jax.lax.scan(body, flow, (index + jnp.arange(size), weights, adapters))
            else:
                flow = through(self.backbone.layer[index], flow, index, adapters)
            index += size or 1
        return flow

    def _noted(self, outputs: Any, layer: Any, x: Hidden) -> Any:
        """Keeps a layer's output, if the drafter reads it."""
        if outputs is None or not (reads := self.drafting.dflash):
            return None
        if isinstance(layer, int) and layer not in reads.target_layers:
            return outputs
        return jnp.where((jnp.array(reads.target_layers) == layer)[:, None, None, None], x, outputs)

    def _layer_weights(self, index: int) -> Any:
        return self.variables["params"]["backbone"][f"layer_{index}"]

    def _attention(self, layout: Layout, cache: Cache | StoredStates | None) -> Attention:
        if isinstance(cache, Cache):
            tables = cache.replace(pool=Pool(None, None))
            return OverPages(tables, layout, self.cache_dtype, self.attention_kernel)
        if cache:
            return OverStored(cache, layout, self.drafting.entry_layer)
        return WithinPass(layout, self.drafting.entry_layer)

    def _no_pages(self, batch: int) -> Cache:
        """The layer kernel knows only the KV cache, so a pass without one gets an empty one."""
        shape = (self.config.layers, 1, PAGE_SIZE, self.config.kv_heads * self.config.head_dim)
        tables, lengths = jnp.full((batch, 1), caches.NO_PAGE), jnp.zeros(batch, jnp.int32)
        return Cache(Pool(jnp.zeros(shape), jnp.zeros(shape)), tables, lengths)

    def embed(self, tokens: Int[Array, "*batch"]) -> States:
        rows = look_up(self.backbone.embedding, tokens)
        return (rows * self.config.embedding_scale).astype(self.dtype)

    def draft_states(self, hidden: States, previous: Int[Array, "*batch"]) -> States:
        """A mask's final state, once it knows the token just before its target."""
        return self.drafter.correct(hidden, self.embed(previous))


def _positions(config: BackboneConfig, layout: Layout, cache: Any) -> LayerPositions:
    text_len = None
    if config.short_text_len:
        known = cache and cache.text_len
        each = layout.text_len() if known is None else known[:, None] + 0 * layout.position
        text_len = layout.as_listed(each)
    return LayerPositions(config, layout.as_listed(layout.position), text_len)


def read_out(states: States, readout: Matrix, count: Int[Array, ""] | None = None) -> Logits:
    """With a `count`, the logits of later states may be left unwritten."""
    return project(states, [readout], jnp.float32, count)[0]
