"""The Grain pipeline. A batch follows from the seed and its number, so resuming needs no state."""

import math
from typing import Any

import grain


def batches(rows: Any, batch_size: int, seed: int, first: int, end: int) -> grain.DatasetIterator:
    """Batches `first` to `end - 1`, read ahead. Each epoch has a new order."""
    epochs = math.ceil(end * batch_size / len(rows))
    dataset = grain.MapDataset.source(rows).shuffle(seed).repeat(epochs).batch(batch_size)
    read_ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return iter(dataset[first:end].to_iter_dataset(read_ahead))
