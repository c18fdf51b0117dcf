"""Chooses the model family to export as: one whose config describes the model without loss."""

import math
from collections.abc import Callable
from typing import Any

import jax

from tidar_jax.checkpoints.stored import config_to_json
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig


def choose_export_family(
    config: BackboneConfig,
    names: list[str],
    read_back: Callable[[str], BackboneConfig],
    format_name: str,
) -> str:
    """Returns the first of `names` whose exported config reads back equal to `config`.

    The family that the model was loaded as is tried first. `read_back` makes the round trip for one
    family, and `format_name` names the export format in the error.
    """
    problems = []
    for name in sorted(names, key=lambda name: name != config.family):
        try:
            original, round_trip = config_to_json(config), config_to_json(read_back(name))
        except UsageError as error:
            problems.append(str(error))
            continue
        lost = [
            key for key in original if key != "family" and not _same(original[key], round_trip[key])
        ]
        if not lost:
            return name
        problems.append(f"it cannot store its {', '.join(lost)}")
    raise UsageError(f"{format_name} cannot describe this model: {problems[0]}")


def _same(first: Any, second: Any) -> bool:
    """Whether two config values are equal, up to float32 rounding."""
    (leaves, tree), (other_leaves, other_tree) = (
        jax.tree.flatten(value) for value in (first, second)
    )
    return tree == other_tree and all(  # type: ignore[operator]
        math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) else a == b
        for a, b in zip(leaves, other_leaves, strict=True)
    )
