"""The shipped configs. That of each kind of drafter also holds the kind's defaults."""

from pathlib import Path
from typing import Any

from tidar_jax import files

PACKAGE = Path(__file__).parents[2]
# A checkout keeps the configs beside the package, and a wheel inside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
KIND_CONFIGS = {"pointer": "pointer", "adapters": "drafter", "dspark": "dspark"}
"""The shipped config of each kind of drafter. An accelerator's has the suffix `_full`."""
_DEFAULTS = {name: files.read_yaml(SHIPPED / f"{name}.yaml") for name in KIND_CONFIGS.values()}


def config_name(kind: Any) -> str:
    """A user's own kind trains with the settings of adapters."""
    return KIND_CONFIGS.get(str(kind), KIND_CONFIGS["adapters"])


def drafter_defaults(kind: Any) -> dict[str, Any]:
    return _DEFAULTS[config_name(kind)]


def stage_defaults(kind: Any) -> dict[str, Any]:
    stage = drafter_defaults(kind)["stages"]["draft"]
    return {key: value for key, value in stage.items() if key != "steps"}


DRAFTER_STAGE = stage_defaults(None)


def with_drafter_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Fills in the keys of `drafter`, of `answers` and of the first stage that are left out.

    Later stages start from trained weights, and so keep the lower default learning rate. Values of
    the wrong type pass through, so that the schema reports them.
    """
    kind = drafter.get("kind") if isinstance(drafter := values.get("drafter"), dict) else None
    shipped = drafter_defaults(kind)
    sections = {key: _filled(values.get(key, {}), shipped[key]) for key in ("drafter", "answers")}
    if isinstance(stages := values.get("stages"), dict) and stages:
        name, first = next(iter(stages.items()))
        defaults = stage_defaults(kind)
        defaults |= {"warmup_steps": 0} if _is_too_short_to_warm_up(first) else {}
        sections["stages"] = stages | {name: _filled(first, defaults)}
    return values | sections


def _filled(section: Any, defaults: dict[str, Any]) -> Any:
    return defaults | section if isinstance(section, dict) else section


def _is_too_short_to_warm_up(stage: Any) -> bool:
    steps = str(stage.get("steps")) if isinstance(stage, dict) else ""  # a flag gives text
    return steps.isdecimal() and int(steps) <= DRAFTER_STAGE["warmup_steps"]
