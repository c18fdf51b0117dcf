"""The Grain pipeline. A batch follows from the seed and its number, so resuming needs no state."""

from typing import Any

import grain


def batches(rows: Any, batch_size: int, seed: int, first: int) -> grain.DatasetIterator:
    """Endless batches from batch number `first` on, in a new order each epoch, read ahead."""
    dataset = grain.MapDataset.source(rows).shuffle(seed).repeat().batch(batch_size)
    read_ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return iter(dataset[first:].to_iter_dataset(read_ahead))
