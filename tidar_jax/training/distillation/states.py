"""The backbone's states that a drafter trains on, computed once and kept on disk within a budget.

Each token has one bfloat16 vector. It holds the hidden state at the entry layer (where a mask
starts), the final state (the mask's teacher), the outputs of any layers that the drafter taps, and
the keys and values from the entry layer on. An example's file is named by a digest of its tokens
and the weights, so stale states are never read.
"""

import dataclasses
import functools
import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from tidar_jax import files
from tidar_jax.data import packing
from tidar_jax.data.packing import Row
from tidar_jax.engine.decode import as_finished
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.request import Request
from tidar_jax.model.cache import TextStates
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Attention, LayerSpec
from tidar_jax.model.parts.part import Part
from tidar_jax.model.transformer import Transformer
from tidar_jax.progress import progress
from tidar_jax.training.distillation.generation import Example

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
VERSION_1_SETTINGS = {
    *("vocab_size", "width", "layers", "heads", "kv_heads", "head_dim", "mlp_width", "context_len"),
    *("rope_theta", "rope_scaling", "norm_eps", "tied_embeddings", "biases", "query_key_norm"),
    *("end_tokens", "rope_divisors", "unrotated", "activation", "output_norms", "embedding_scale"),
    *("query_scale", "query_growth", "layer_specs", "family"),
}
RELEASED_PART_SETTINGS = {
    "attention": ("window", "rotary", "rope"),
    "experts": ("normalize", "shared_width"),
}


def empty_row(module: Transformer, seq_len: int) -> Row:
    config = module.config
    layers = config.layers - module.drafter.entry_layer
    shapes = {
        "entry": (seq_len, config.width),
        "final": (seq_len, config.width),
        "keys_values": (layers, 2, seq_len, config.kv_heads, config.head_dim),
    }
    if tapped := module.drafter.tapped_layers:
        shapes["tapped"] = (seq_len, len(tapped) * config.width)
    states = {name: np.zeros(shape, jnp.bfloat16) for name, shape in shapes.items()}
    return packing.empty_row(seq_len) | states


def bytes_per_token(module: Transformer) -> int:
    row = empty_row(module, 1)
    return sum(row[name].nbytes for name in row.keys() - packing.empty_row(1).keys())


def keeping_states(model: Model) -> Model:
    """Returns the same model with a cache that also stores each token's hidden states."""
    params = model.params.replace(module=model.params.module.clone(keeps_states=True))
    return dataclasses.replace(model, params=params)


class StateStore:
    def __init__(self, folder: Path, module: Transformer, weights: str, budget_bytes: int) -> None:
        """`weights` identifies the backbone and its quantisation."""
        self.folder, self.module, self.budget_bytes = folder, module, budget_bytes
        backbone, entry_layer = _identity(module.config), module.drafter.entry_layer
        self._made_by = f"({FORMAT_VERSION}, {weights!r}, {backbone}, {entry_layer})"
        self._made_by += str(module.drafter.tapped_layers or "")
        self._free_bytes = budget_bytes - sum(file.stat().st_size for file in folder.glob("*"))

    def path_of(self, tokens: np.ndarray) -> Path:
        return (
            self.folder / hashlib.sha256(self._made_by.encode() + tokens.tobytes()).hexdigest()[:32]
        )

    def take(self, tokens: np.ndarray, cache: TextStates) -> None:
        """Stores the states that generating an example left in the cache, within the budget."""
        if not self.has(tokens) and (size := self.size_of(tokens)) <= self._free_bytes:
            self._write(tokens, _as_vectors(cache, len(tokens)))
            self._free_bytes -= size

    def has(self, tokens: np.ndarray) -> bool:
        path = self.path_of(tokens)
        return path.exists() and path.stat().st_size == self.size_of(tokens)

    def size_of(self, tokens: np.ndarray) -> int:
        return len(tokens) * self._bytes_per_token

    def read(self, tokens: np.ndarray) -> np.ndarray:
        return np.fromfile(self.path_of(tokens), jnp.bfloat16).reshape(len(tokens), -1)

    def keep(
        self, examples: list[Example], generator: Callable[[], Model], deadline: float = math.inf
    ) -> bool:
        """Deletes the states of other texts, and computes missing ones until the budget is full or
        `time.monotonic` reaches the deadline. Returns whether every example has its states."""
        wanted = {self.path_of(example.tokens): example.tokens for example in examples}
        for path in self.folder.glob("*"):
            if path not in wanted or not self.has(wanted[path]):
                path.unlink()
        missing = [tokens for tokens in wanted.values() if not self.has(tokens)]
        sizes, total = list(map(self.size_of, missing)), sum(map(self.size_of, wanted.values()))
        count = int(
            np.searchsorted(np.cumsum(sizes), self.budget_bytes - total + sum(sizes), "right")
        )
        if count < len(missing):
            notice = (
                "answers.state_budget_gb holds the states of %d of %d examples; all need %.2f GB"
            )
            log.warning(notice, len(wanted) - len(missing) + count, len(wanted), total / 1e9)
        self._free_bytes = self.budget_bytes - total + sum(sizes)
        if count:
            made = states_of(generator(), missing[:count])
            for tokens, states in progress(made, "Storing states", count):
                self._write(tokens, states)
                self._free_bytes -= self.size_of(tokens)
                if time.monotonic() > deadline:
                    break
        return all(map(self.has, missing))

    @functools.cached_property
    def _bytes_per_token(self) -> int:
        return bytes_per_token(self.module)

    def _write(self, tokens: np.ndarray, states: np.ndarray) -> None:
        self.folder.mkdir(exist_ok=True)
        with files.replacing(self.path_of(tokens)) as partial:
            partial.write_bytes(states.tobytes())


def _identity(config: BackboneConfig) -> str:
    """The settings that the states depend on. The text goes into their file names, so it must not
    change for a model that format version 1 could describe."""
    config = dataclasses.replace(config, end_tokens=(), context_len=0, family=None)
    settings = ", ".join(
        f"{field.name}={getattr(config, field.name)!r}"
        for field in dataclasses.fields(config)
        if field.name in VERSION_1_SETTINGS or getattr(config, field.name) != field.default
    )
    for spec in config.layer_specs:
        mixer = spec.mixer
        if isinstance(mixer, Attention) and spec == LayerSpec(
            Attention(mixer.window, mixer.rotary, mixer.rope)
        ):
            flat = f"window={mixer.window}, rotary={mixer.rotary}, rope={mixer.rope!r}"
            settings = settings.replace(repr(spec), f"LayerSpec({flat})")
        for part in spec.parts:
            settings = settings.replace(repr(part), _part_identity(part))
    return f"BackboneConfig({settings})"


def _part_identity(part: Part) -> str:
    """Its `repr` as it was before later releases added settings, unless it uses those."""
    names = RELEASED_PART_SETTINGS.get(part.kind, ())
    settings = (
        f"{field.name}={getattr(part, field.name)!r}"
        for field in dataclasses.fields(part)
        if field.name in names or getattr(part, field.name) != field.default
    )
    return f"{type(part).__qualname__}({', '.join(settings)})"


def states_of(model: Model, texts: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Prefills each text, and yields it with its states, in the order in which they finish."""
    caches: dict[int, TextStates] = {}
    options = DecodeOptions(mode="ar", max_new_tokens=1)
    requests = [
        Request(tokens[:-1], options, 0, receive_cache=functools.partial(caches.__setitem__, at))
        for at, tokens in enumerate(texts)
    ]
    for at, _ in as_finished(model, requests):
        yield texts[at], _as_vectors(caches.pop(at), len(texts[at]))


def _as_vectors(cache: TextStates, size: int) -> np.ndarray:
    """The last token's states are zeros, because no mask reads them."""
    halves = (half for layer in zip(cache.keys, cache.values, strict=True) for half in layer)
    parts = [part[: size - 1].astype(jnp.bfloat16) for part in (*cache.states, *halves)]
    return np.pad(np.hstack(parts), ((0, 1), (0, 0)))


class ExampleRows:
    """Training rows, one for each example."""

    def __init__(self, examples: list[Example], seq_len: int) -> None:
        self.examples, self.seq_len = examples, seq_len

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Row:
        (tokens, prompt_len), row = self.examples[index], packing.empty_row(self.seq_len)
        row["tokens"][: len(tokens)], row["document"][: len(tokens)] = tokens, 1
        row["scored"][prompt_len + 1 : len(tokens)] = True  # a reply's first token is never a draft
        return row


class StateRows(ExampleRows):
    """Training rows with states. States that did not fit the budget are recomputed at each use."""

    def __init__(
        self,
        examples: list[Example],
        seq_len: int,
        store: StateStore,
        generator: Callable[[], Model],
    ) -> None:
        super().__init__(examples, seq_len)
        self.store, self.model = store, None if store.keep(examples, generator) else generator()

    def __getitem__(self, index: int) -> Row:
        tokens, module = self.examples[index].tokens, self.store.module
        if self.model and not self.store.has(tokens):
            [(_, states)] = states_of(self.model, [tokens])
        else:
            states = self.store.read(tokens)
        config, size = module.config, len(tokens)
        row = empty_row(module, self.seq_len) | super().__getitem__(index)
        ends = config.width * np.array([1, 2, 2 + len(module.drafter.tapped_layers)])
        entry, final, tapped, keys_values = np.split(states, ends, axis=1)
        if tapped.size:
            row["tapped"][:size] = tapped
        layers = len(row["keys_values"])
        keys_values = keys_values.reshape(size, layers, 2, config.kv_heads, config.head_dim)
        row["entry"][:size], row["final"][:size] = entry, final
        row["keys_values"][:, :, :size] = np.moveaxis(keys_values, 0, 2)
        return row
