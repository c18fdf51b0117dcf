"""Reads users' text files, and writes ours atomically, so that a kill leaves no partial file."""

import contextlib
import errno
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
import ruamel.yaml

from tidar_jax.errors import UsageError

JSONL = (".jsonl", ".ndjson", ".json")
BOM = "\ufeff"
"""The byte order mark. Concatenated files can have one in the middle."""
DISK_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None


def not_utf8(path: Path, error: UnicodeDecodeError) -> UsageError:
    return UsageError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8")


def parse_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise UsageError(f"{where} is not a JSON object")
    return parsed


def parse_row(line: str, where: str) -> dict[str, Any]:
    if line.lstrip().startswith("["):
        raise UsageError(f"{where} begins a JSON array; write one object on each line")
    return parse_object(line, where)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not path.exists() else parse_object(read_text(path), str(path))


class _YamlValues(ruamel.yaml.SafeConstructor):
    def float_or_text(self, node: Any) -> Any:
        """Keeps `3e-4` as text, because sweeps use it in folder names. Configs convert it later."""
        return self.construct_yaml_float(node) if "." in node.value else node.value


_YamlValues.add_constructor("tag:yaml.org,2002:float", _YamlValues.float_or_text)


def read_yaml(path: Path) -> dict[str, Any]:
    """Parses the file as YAML 1.2."""
    reader = ruamel.yaml.YAML(typ="safe", pure=True)
    reader.Constructor = _YamlValues
    try:
        values = reader.load(read_text(path))
    except ruamel.yaml.constructor.DuplicateKeyError as error:
        key, line = str(error.problem).partition(" with value")[0], error.problem_mark.line + 1
        raise UsageError(f"{path} line {line}: {key.removeprefix('found ')}") from None
    except ruamel.yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} does not hold keys and values")
    return values


class _PortableYaml(ruamel.yaml.SafeRepresenter):
    """Writes YAML that every library reads the same way. Many read a bare `no` as false, and
    `1e-08` as text."""

    def text(self, value: str) -> Any:
        is_ambiguous = re.fullmatch(r"(?i)yes|no|on|off|[-+.\d].*", value)
        return self.represent_scalar("tag:yaml.org,2002:str", value, "'" if is_ambiguous else None)

    def number(self, value: float) -> Any:
        node = self.represent_float(value)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node


_PortableYaml.add_representer(str, _PortableYaml.text)
_PortableYaml.add_representer(float, _PortableYaml.number)


def as_yaml(values: dict[str, Any]) -> str:
    writer, text = ruamel.yaml.YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.default_flow_style = _PortableYaml, False
    writer.allow_unicode = False
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(values, text)
    return text.getvalue()


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of an append-only JSONL log, without a last line that a kill truncated."""
    lines = read_text(path).split("\n")[:-1] if path.exists() else []
    return [parse_object(line, f"{path} line {number}") for number, line in enumerate(lines, 1)]


def write_log(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(row) + "\n" for row in rows))


@contextlib.contextmanager
def writing(path: Any) -> Iterator[None]:
    """Turns a full disk into a `UsageError` that names the file, whichever library raised."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or not (cause := disk_full_cause(error)):
            raise
        raise UsageError(f"cannot write {path}: {cause}") from None


def disk_full_cause(error: Exception) -> str | None:
    return next((cause for cause in DISK_FULL_MESSAGES if cause in str(error)), None)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` once the block succeeds."""
    partial = path.with_name(f"partial-{path.name}")
    try:
        with writing(path):
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder to fill, which is renamed to `path` once the block succeeds."""
    partial = path.with_name(f"{path.name}.tidar-partial")
    shutil.rmtree(partial, ignore_errors=True)  # left over from a killed process
    partial.mkdir(parents=True)
    try:
        with writing(path):
            yield partial
            partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n")


def check_version(found: Any, supported: int, where: Any) -> None:
    if found != supported:
        advice = "; upgrade tidar-jax" if isinstance(found, int) and found > supported else ""
        raise UsageError(
            f"{where} has format version {found}, and this release reads {supported}{advice}"
        )


def cache_folder() -> Path:
    return platformdirs.user_cache_path("tidar-jax")


def prepared_data_folder() -> Path:
    chosen = os.environ.get("TIDAR_DATA_CACHE")
    return Path(chosen) if chosen else cache_folder() / "data"


def data_folder() -> Path:
    return platformdirs.user_data_path("tidar-jax")


def can_write(folder: Path) -> bool:
    """Creates the folder and tries a write, since it may be read-only or on a full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return file.write(bytes(1 << 16)) == 1 << 16
    except OSError:
        return False
