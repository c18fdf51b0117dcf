"""The backbone's states that masks read, computed once and kept on disk within a budget.

For each token these are the keys and values from the entry layer on, the state at the entry layer
(where a mask starts) and the final state (its teacher), as one bfloat16 vector. An answer's file is
named by a digest of all that they depend on, so none is ever read for other tokens or weights.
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
from tidar_jax.engine.requests import Request
from tidar_jax.model.cache import Pool
from tidar_jax.model.transformer import Transformer
from tidar_jax.progress import progress
from tidar_jax.training.distillation.answers import Answer

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


def empty_row(module: Transformer, seq_len: int) -> Row:
    config = module.config
    layers = config.layers - module.drafting.entry_layer
    shapes = {
        "entry": (seq_len, config.width),
        "final": (seq_len, config.width),
        "keys_values": (layers, 2, seq_len, config.kv_heads, config.head_dim),
    }
    states = {name: np.zeros(shape, jnp.bfloat16) for name, shape in shapes.items()}
    return packing.empty_row(seq_len) | states


def bytes_a_token(module: Transformer) -> int:
    row = empty_row(module, 1)
    return sum(row[name].nbytes for name in ("entry", "final", "keys_values"))


def keeping_states(model: Model, entry_layer: int) -> Model:
    """The same model, whose cache of a text holds all that a drafter needs of it."""
    module = model.params.module
    drafting = dataclasses.replace(module.drafting, entry_layer=entry_layer)
    params = model.params.replace(module=module.clone(drafting=drafting, keeps_states=True))
    return dataclasses.replace(model, params=params)


class StateStore:
    def __init__(self, folder: Path, module: Transformer, weights: str, budget_bytes: int) -> None:
        """`weights` tells the backbone, as it is rounded, from any other."""
        self.folder, self.module, self.budget_bytes = folder, module, budget_bytes
        backbone = dataclasses.replace(module.config, end_tokens=(), context_len=0, family=None)
        self._made_by = repr((FORMAT_VERSION, weights, backbone, module.drafting.entry_layer))
        self._room = budget_bytes - sum(file.stat().st_size for file in folder.glob("*"))

    def path_of(self, tokens: np.ndarray) -> Path:
        return (
            self.folder / hashlib.sha256(self._made_by.encode() + tokens.tobytes()).hexdigest()[:32]
        )

    def take(self, tokens: np.ndarray, cache: Pool) -> None:
        """From the pass that wrote the answer, while there is room."""
        if not self.has(tokens) and (size := self.size_of(tokens)) <= self._room:
            self._write(tokens, _as_vectors(cache, len(tokens)))
            self._room -= size

    def has(self, tokens: np.ndarray) -> bool:
        path = self.path_of(tokens)
        return path.exists() and path.stat().st_size == self.size_of(tokens)

    def size_of(self, tokens: np.ndarray) -> int:
        return len(tokens) * self._bytes_a_token

    def read(self, tokens: np.ndarray) -> np.ndarray:
        return np.fromfile(self.path_of(tokens), jnp.bfloat16).reshape(len(tokens), -1)

    def keep(
        self, answers: list[Answer], writer: Callable[[], Model], deadline: float = math.inf
    ) -> bool:
        """Drops the states of other texts, and adds those that fit the budget and the deadline,
        which is by `time.monotonic`. Returns whether it has them all."""
        wanted = {self.path_of(answer.tokens): answer.tokens for answer in answers}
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
                "answers.state_budget_gb holds the states of %d of %d answers; all need %.2f GB"
            )
            log.warning(notice, len(wanted) - len(missing) + count, len(wanted), total / 1e9)
        self._room = self.budget_bytes - total + sum(sizes)
        if count:
            made = states_of(writer(), missing[:count])
            for tokens, states in progress(made, "Storing states", count):
                self._write(tokens, states)
                self._room -= self.size_of(tokens)
                if time.monotonic() > deadline:
                    break
        return all(map(self.has, missing))

    @functools.cached_property
    def _bytes_a_token(self) -> int:
        return bytes_a_token(self.module)

    def _write(self, tokens: np.ndarray, states: np.ndarray) -> None:
        self.folder.mkdir(exist_ok=True)
        with files.replacing(self.path_of(tokens)) as partial:
            partial.write_bytes(states.tobytes())


def states_of(model: Model, texts: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each text with its states, from a pass over it, as they end."""
    caches: dict[int, Pool] = {}
    options = DecodeOptions(mode="ar", max_new_tokens=1)
    requests = [
        Request(tokens[:-1], options, 0, receive_cache=functools.partial(caches.__setitem__, at))
        for at, tokens in enumerate(texts)
    ]
    for at, _ in as_finished(model, requests):
        yield texts[at], _as_vectors(caches.pop(at), len(texts[at]))


def _as_vectors(cache: Pool, size: int) -> np.ndarray:
    """No mask reads the last token's states, which are zeros."""
    halves = (half for layer in zip(cache.keys, cache.values, strict=True) for half in layer)
    parts = [part[: size - 1].astype(jnp.bfloat16) for part in (*cache.states, *halves)]
    return np.pad(np.hstack(parts), ((0, 1), (0, 0)))


class AnswerRows:
    """One training row an answer."""

    def __init__(self, answers: list[Answer], seq_len: int) -> None:
        self.answers, self.seq_len = answers, seq_len

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, index: int) -> Row:
        (tokens, prompt_len), row = self.answers[index], packing.empty_row(self.seq_len)
        row["tokens"][: len(tokens)], row["document"][: len(tokens)] = tokens, 1
        row["scored"][prompt_len + 1 : len(tokens)] = True  # a reply's first token is never a draft
        return row


class StateRows(AnswerRows):
    """With their states. Answers past the budget go through the backbone at each use."""

    def __init__(
        self, answers: list[Answer], seq_len: int, store: StateStore, writer: Callable[[], Model]
    ) -> None:
        super().__init__(answers, seq_len)
        self.store, self.model = store, None if store.keep(answers, writer) else writer()

    def __getitem__(self, index: int) -> Row:
        tokens, module = self.answers[index].tokens, self.store.module
        if self.model and not self.store.has(tokens):
            [(_, states)] = states_of(self.model, [tokens])
        else:
            states = self.store.read(tokens)
        config, size = module.config, len(tokens)
        row = empty_row(module, self.seq_len) | super().__getitem__(index)
        entry, final, keys_values = np.split(states, [config.width, 2 * config.width], axis=1)
        keys_values = keys_values.reshape(size, -1, 2, config.kv_heads, config.head_dim)
        row["entry"][:size], row["final"][:size] = entry, final
        row["keys_values"][:, :, :size] = np.moveaxis(keys_values, 0, 2)
        return row
