"""The Grain pipeline. A row follows from the seed and its number, so resuming needs no state."""

from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from tidar_jax.data.packing import Row

READ_AHEAD = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


def stream(parts: Sequence[tuple[Any, float]], seed: int) -> grain.MapDataset:
    """Rows without end, from each part as often as its weight says. Each epoch has a new order."""
    shuffled = [grain.MapDataset.source(rows).shuffle(seed).repeat() for rows, _ in parts]
    return grain.MapDataset.mix(shuffled, [weight for _, weight in parts])


def batches(rows: grain.MapDataset, starts: range, own: Sequence[int]) -> grain.DatasetIterator:
    """A batch from each start. A host reads only its `own` rows of each, by their offsets."""

    def read(start: int) -> Row:
        batch: list[Any] = [rows[start + offset] for offset in own]
        return {name: np.stack([row[name] for row in batch]) for name in batch[0]}

    return iter(grain.MapDataset.source(starts).map(read).to_iter_dataset(READ_AHEAD))
