"""Reads a YAML config: its `base` or list of bases, then the file itself, then dotted overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util

from tidar_jax import buckets, files
from tidar_jax.checkpoints.stored import RUN_VERSION
from tidar_jax.errors import UsageError, validated
from tidar_jax.training.config import old_defaults
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.config.shipped import SHIPPED

Values = dict[str, Any]


def read_config(
    source: str | Path, overrides: Mapping[str, Any] | None = None, with_old_defaults: bool = False
) -> TrainConfig:
    """Reads and validates a config. `source` is a path, or the name of a shipped config."""
    values = override(read_values(source, with_old_defaults), overrides or {})
    if "sweep" in values:
        raise UsageError(f"{source} is a sweep; run it with tidar sweep")
    return config_of(values, f"{source}: ", with_old_defaults)


def read_values(source: str | Path, with_old_defaults: bool = False) -> Values:
    old = old_defaults.SHIPPED_VALUES if with_old_defaults else {}
    patches = {(SHIPPED / f"{name}.yaml").resolve(): values for name, values in old.items()}
    return _read_with_bases(_locate(str(source), Path()), (), patches)


def config_of(values: Values, where: str, with_old_defaults: bool) -> TrainConfig:
    defaults = old_defaults.for_config(values) if with_old_defaults else {}
    return validated(TrainConfig, _merge(defaults, values), where)


def override(values: Values, changes: Mapping[str, Any]) -> Values:
    """Applies overrides, whose keys may be dotted. Mappings merge, and other values replace."""
    for key, value in changes.items():
        values = _merge(values, traverse_util.unflatten_dict({str(key): value}, "."))
    return values


def dump_config(config: TrainConfig) -> str:
    return files.as_yaml(config.model_dump(mode="json"))


def _locate(source: str, folder: Path) -> Path:
    if folder.is_absolute():  # a base, beside a config that may be in a bucket
        buckets.pull((folder / source).resolve())
    for path in (folder / buckets.fetched(source), SHIPPED / f"{source}.yaml"):
        if path.is_file():
            return path.resolve()
    names = sorted(
        str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml")
    )
    raise UsageError(f"there is no config {source}; the shipped ones are {', '.join(names)}")


def _read_with_bases(path: Path, children: tuple[Path, ...], patches: dict[Path, Values]) -> Values:
    if path in children:
        raise UsageError(f"{path} is its own base")
    values = files.read_yaml(path)
    files.check_version(values.get("format_version", RUN_VERSION), RUN_VERSION, path)
    bases, merged = values.pop("base", None) or [], Values()
    for base in bases if isinstance(bases, list) else [bases]:
        merged = _merge(
            merged,
            _read_with_bases(_locate(str(base), path.parent), (*children, path), patches),
        )
    return _merge(override(merged, values), patches.get(path, {}))


def _merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge(base.get(key), value) for key, value in changes.items()}
