"""Sends a run's metrics to TensorBoard and to Weights & Biases. Each is an optional extra."""

import importlib.util
from pathlib import Path
from typing import Protocol, runtime_checkable

from tidar_jax import buckets
from tidar_jax.errors import UsageError
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder import origin

PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}
"""Each dashboard's package, by the name of both its config key and its pip extra."""


@runtime_checkable
class Dashboard(Protocol):
    def log(self, step: int, numbers: dict[str, int | float]) -> None: ...

    def close(self) -> None: ...


def require_extras(config: TrainConfig) -> None:
    for name, package in PACKAGES.items():
        if getattr(config, name) and importlib.util.find_spec(package) is None:
            raise UsageError(f'{name} needs its extra: pip install "tidar-jax[{name}]"')


def opened(config: TrainConfig, run_dir: Path, step: int) -> list[Dashboard]:
    """Opens the dashboards that the config asks for, to log the steps after `step`."""
    dashboards: list[Dashboard] = [TensorBoard(run_dir, step)] if config.tensorboard else []
    return [*dashboards, WeightsAndBiases(config, run_dir)] if config.wandb else dashboards


class TensorBoard:
    def __init__(self, run_dir: Path, step: int) -> None:
        import tensorboardX

        self._writer = tensorboardX.SummaryWriter(str(run_dir / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, numbers: dict[str, int | float]) -> None:
        for name, number in numbers.items():
            self._writer.add_scalar(name, number, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, config: TrainConfig, run_dir: Path) -> None:
        import wandb

        provenance = origin.read(run_dir)
        try:
            self._run = wandb.init(
                project=config.wandb,
                name=buckets.remote_path(run_dir).name,
                id=provenance["id"],
                resume="allow",
                dir=run_dir,
                config=config.model_dump(mode="json") | {"origin": provenance},
            )
        except wandb.errors.Error as error:
            raise UsageError(f"Weights & Biases: {error}") from None
        # W&B's built-in step cannot decrease, but ours does when a run resumes from a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, int | float]) -> None:
        self._run.log(numbers | {"step": step})

    def close(self) -> None:
        self._run.finish()
