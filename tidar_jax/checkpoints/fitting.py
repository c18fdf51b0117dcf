"""Chooses the family that an export is written as: one whose settings read back as the model."""

import math
from collections.abc import Callable
from typing import Any

import jax

from tidar_jax.checkpoints.stored import config_to_json
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig


def first_that_fits(
    config: BackboneConfig, names: list[str], read_back: Callable[[str], BackboneConfig], what: str
) -> str:
    """The model's own family goes first."""
    problems = []
    for name in sorted(names, key=lambda name: name != config.family):
        try:
            ours, theirs = config_to_json(config), config_to_json(read_back(name))
        except UsageError as error:
            problems.append(str(error))
            continue
        lost = [key for key in ours if key != "family" and not _same(ours[key], theirs[key])]
        if not lost:
            return name
        problems.append(f"it has no place for its {', '.join(lost)}")
    raise UsageError(f"{what} cannot describe this model: {problems[0]}")


def _same(first: Any, second: Any) -> bool:
    """But for rounding to float32."""
    (ours, tree), (theirs, other_tree) = (jax.tree.flatten(value) for value in (first, second))
    return tree == other_tree and all(  # type: ignore[operator]
        math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )
