"""The backbone's states that masks read, computed once and kept on disk within a budget.

For each token these are the keys and values from the entry layer on, the state at the entry layer
(where a mask starts) and the final state (its teacher), as one bfloat16 vector.
"""

import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from tidar_jax import files
from tidar_jax.data import packing
from tidar_jax.data.packing import Row
from tidar_jax.decoding.prefill import chunk_len
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.progress import progress
from tidar_jax.training.answers import Answer

log = logging.getLogger(__name__)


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


class StateRows:
    """One training row an answer. Answers past the budget go through the backbone at each use."""

    def __init__(
        self, params: Params, answers: list[Answer], seq_len: int, path: Path, budget_bytes: int
    ) -> None:
        self.params, self.answers, self.seq_len = params, answers, seq_len
        config = params.config
        layers = config.layers - params.drafting.entry_layer
        width = 2 * config.width + 2 * layers * config.kv_heads * config.head_dim
        self.starts = np.cumsum([0] + [len(answer.tokens) for answer in answers])
        self.kept = int(np.searchsorted(self.starts * width * 2, budget_bytes, "right")) - 1
        if self.kept < len(answers):
            log.warning(
                "answers.state_budget_gb holds the states of %d of %d answers; all need %.2f GB",
                self.kept,
                len(answers),
                self.starts[-1] * width * 2 / 1e9,
            )
        shape = (int(self.starts[self.kept]), width)
        if not path.exists() or np.load(path, mmap_mode="r").shape != shape:
            self._write(path, shape)
        self.stored = np.load(path, mmap_mode="r").view(jnp.bfloat16)
        if self.kept == len(answers):  # the device's second copy of the backbone can go
            self.params = params.replace(weights={})

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, index: int) -> Row:
        tokens, prompt_len = self.answers[index]
        if index < self.kept:
            states = self.stored[self.starts[index] : self.starts[index + 1]]
        else:
            states = self._compute(tokens)
        config, size = self.params.config, len(tokens)
        row = empty_row(self.params.module, self.seq_len)
        row["tokens"][:size], row["document"][:size] = tokens, 1
        row["scored"][prompt_len + 1 : size] = True  # the reply's first token is never a draft
        entry, final, keys_values = np.split(states, [config.width, 2 * config.width], axis=1)
        keys_values = keys_values.reshape(size, -1, 2, config.kv_heads, config.head_dim)
        row["entry"][:size], row["final"][:size] = entry, final
        row["keys_values"][:, :, :size] = np.moveaxis(keys_values, 0, 2)
        return row

    def _write(self, path: Path, shape: tuple[int, int]) -> None:
        # NumPy's format has no bfloat16, so the file holds its bits.
        header = {"descr": "<u2", "fortran_order": False, "shape": shape}
        with files.replacing(path) as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for answer in progress(self.answers[: self.kept], "Storing states", None, smoothing=0):
                file.write(self._compute(answer.tokens).tobytes())

    def _compute(self, tokens: np.ndarray) -> np.ndarray:
        size = chunk_len(self.params)
        cache, parts = self.params.empty_cache(1, self.seq_len + size), []
        for chunk in np.pad(tokens, (0, -len(tokens) % size)).reshape(-1, 1, size):
            cache, states = _read_chunk(self.params, cache, chunk)
            parts.append(states)
        return np.concatenate(parts)[: len(tokens)]


@jax.jit(donate_argnames="cache")
def _read_chunk(params: Params, cache: Cache, tokens: Int[Array, "1 chunk"]) -> tuple[Cache, Array]:
    layout = layouts.causal(cache.length, tokens.shape[1])
    output = params.forward(tokens, layout, cache)
    assert output.cache is not None
    [slots] = layout.position
    halves = jax.tree.leaves(output.cache.layers[params.drafting.entry_layer :])
    keys_values = [half[0, slots].reshape(len(slots), -1) for half in halves]
    states = jnp.hstack([output.entry_states[0], output.hidden[0], *keys_values])
    return output.cache.commit(layout), states.astype(jnp.bfloat16)
