"""Reads a YAML config: its `base`, then the file itself, then dotted overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from flax import traverse_util

from tidar_jax import files
from tidar_jax.errors import UsageError, validated
from tidar_jax.training.config import TrainConfig

PACKAGE = Path(__file__).parents[1]
# A checkout keeps the configs beside the package, and a wheel inside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def read_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """`source` is a path, or the name of a shipped config."""
    values = _read_with_bases(_locate(str(source), Path()), ())
    for key, value in (overrides or {}).items():
        values = _merge(values, traverse_util.unflatten_dict({key: value}, "."))
    return validated(TrainConfig, values, f"{source}: ")


def dump_config(config: TrainConfig) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False)


def _locate(source: str, folder: Path) -> Path:
    for path in (folder / Path(source).expanduser(), SHIPPED / f"{source}.yaml"):
        if path.is_file():
            return path.resolve()
    names = sorted(
        str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml")
    )
    raise UsageError(f"there is no config {source}; the shipped ones are {', '.join(names)}")


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children:
        raise UsageError(f"{path} is its own base")
    try:
        values = yaml.safe_load(files.read_text(path))
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} does not hold keys and values")
    if (base := values.pop("base", None)) is None:
        return values
    return _merge(_read_with_bases(_locate(str(base), path.parent), (*children, path)), values)


def _merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge(base.get(key), value) for key, value in changes.items()}
