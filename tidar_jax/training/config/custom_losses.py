"""Joins a user's loss functions to a config, which holds only their names and weights."""

from collections.abc import Callable, Mapping
from typing import Any

from tidar_jax.errors import UsageError, validated
from tidar_jax.training.config.loading import override
from tidar_jax.training.config.schema import TrainConfig


def with_custom_losses(
    config: TrainConfig, functions: Mapping[str, Callable[..., Any]]
) -> TrainConfig:
    """A function that no stage names gets the weight 1 in every stage that trains masks."""
    if not functions:
        return config
    losses = {name: stage.loss for name, stage in config.stages.items()}
    unnamed = [term for term in functions if all(term not in s.custom for s in losses.values())]
    with_masks = [name for name, loss in losses.items() if loss.mask_terms]
    if unnamed and not with_masks:
        raise UsageError(f"no stage trains masks, so set stages.NAME.loss.custom.{unnamed[0]}")
    weights = {name: {"loss": {"custom": dict.fromkeys(unnamed, 1.0)}} for name in with_masks}
    config = validated(TrainConfig, override(config.model_dump(mode="json"), {"stages": weights}))
    for stage in config.stages.values():
        stage.loss.functions.update(functions)
    return config


def check_custom_losses(config: TrainConfig) -> None:
    for phase in config.timeline():
        for term in phase.stage.loss.custom.keys() - phase.stage.loss.functions.keys():
            raise UsageError(
                f"the stage {phase.name} has the custom loss term {term}; "
                f"train it in Python, with tidar_jax.train(..., losses={{{term!r}: function}})"
            )
