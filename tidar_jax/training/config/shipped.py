"""The shipped configs. One of them, `drafter`, also holds the defaults of its recipe."""

from pathlib import Path
from typing import Any

from tidar_jax import files

PACKAGE = Path(__file__).parents[2]
# A checkout keeps the configs beside the package, and a wheel inside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
DRAFTER = files.read_yaml(SHIPPED / "drafter.yaml")
DRAFTER_STAGE = {key: value for key, value in DRAFTER["stages"]["draft"].items() if key != "steps"}


def with_drafter_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Fills in the keys of `drafter`, of `answers` and of the first stage that are left out.

    Later stages start from trained weights, and so keep the lower default learning rate. Values of
    the wrong type pass through, so that the schema reports them.
    """
    sections = {key: _filled(values.get(key, {}), DRAFTER[key]) for key in ("drafter", "answers")}
    if isinstance(stages := values.get("stages"), dict) and stages:
        name, first = next(iter(stages.items()))
        defaults = DRAFTER_STAGE | ({"warmup_steps": 0} if _is_too_short_to_warm_up(first) else {})
        sections["stages"] = stages | {name: _filled(first, defaults)}
    return values | sections


def _filled(section: Any, defaults: dict[str, Any]) -> Any:
    return defaults | section if isinstance(section, dict) else section


def _is_too_short_to_warm_up(stage: Any) -> bool:
    steps = str(stage.get("steps")) if isinstance(stage, dict) else ""  # a flag gives text
    return steps.isdecimal() and int(steps) <= DRAFTER_STAGE["warmup_steps"]
