"""The Grain pipeline. Each row depends only on the seed and its index, so resuming is stateless."""

from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from tidar_jax.data.packing import Row

READ_AHEAD = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


def stream(parts: Sequence[tuple[Any, float]], seed: int) -> grain.MapDataset:
    """An endless mixture of the parts, in proportion to their weights, reshuffled each epoch."""
    shuffled = [grain.MapDataset.source(rows).shuffle(seed).repeat() for rows, _ in parts]
    return grain.MapDataset.mix(shuffled, [weight for _, weight in parts])


def batches(
    rows: grain.MapDataset, starts: range, local_offsets: Sequence[int]
) -> grain.DatasetIterator:
    """Yields one batch per start index. A host reads only the rows at its `local_offsets`."""

    def read(start: int) -> Row:
        batch: list[Any] = [rows[start + offset] for offset in local_offsets]
        return {name: np.stack([row[name] for row in batch]) for name in batch[0]}

    return iter(grain.MapDataset.source(starts).map(read).to_iter_dataset(READ_AHEAD))
