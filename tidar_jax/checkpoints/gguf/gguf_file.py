"""The container: a GGUF file's metadata and tensors, whole or split into parts.

The `gguf` package's own reader makes an array for each token of the vocabulary, which takes
seconds. So the header is read here, and the package gives the types.
"""

import functools
import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from tidar_jax.checkpoints.stored import DTYPES, mapped
from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized

MAGIC, VERSIONS = b"GGUF", (2, 3)
STRING, ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
"""The `struct` format character for each numeric GGUF value type."""
PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


class Tensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)

    def raw(self) -> np.ndarray:
        return mapped(self.path, np.uint8, self.offset, self.byte_shape)

    def rows(self, start: int, count: int) -> "Tensor":
        """Returns a slice of the tensor along its first axis."""
        row_bytes = math.prod(self.byte_shape) // self.shape[0]
        return self._replace(offset=self.offset + start * row_bytes, shape=(count, *self.shape[1:]))

    def read(self) -> np.ndarray | Quantized:
        """Reads the tensor in its stored format if that is supported, and otherwise as float32."""
        data = self.raw()
        if self.type.name in DTYPES:
            return data.view(DTYPES[self.type.name])
        if self.type.name in BLOCK_FORMATS and data.ndim >= 2:
            return Quantized.from_bytes(data, self.type.name)
        try:
            return gguf.dequantize(data, self.type)
        except NotImplementedError:
            raise UsageError(
                f"{self.path} has {self.type.name} weights, which are not implemented"
            ) from None


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a file's metadata and tensors. `path` may be any part of a split file."""
    metadata, tensors = _read_part(path)
    if (count := metadata.get("split.count", 1)) in (0, 1):
        return metadata, tensors
    if not (named := PART.search(path.name)) or int(named[1]) != count:
        raise UsageError(f"{path} is one of {count} parts, and must keep its name to find the rest")
    parts = [PART.sub(f"-{number:05}-of-{count:05}", path.name) for number in range(count, 0, -1)]
    for part in map(path.with_name, parts):
        if not part.is_file():
            raise UsageError(f"{part} is missing, and it is a part of this model")
        metadata, more = _read_part(part)  # part 1 is read last, and has the model's metadata
        tensors |= more
    return metadata, tensors


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise UsageError(f"{path} is not a GGUF file: it does not begin with GGUF")
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(path, data).parse()
        except UsageError:
            raise
        except (struct.error, ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise UsageError(f"{path} is damaged or cut short: its header is unreadable") from None


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at = path, data, len(MAGIC)

    def parse(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        version, tensor_count, key_count = self.numbers("IQQ")
        if version not in VERSIONS:
            raise UsageError(
                f"{self.path} has GGUF version {version}; we read little-endian 2 and 3"
            )
        metadata = {self.string(): self.value() for _ in self.count(key_count)}
        places = {self.string(): self.tensor() for _ in self.count(tensor_count)}
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if alignment < 1 or len(places) < tensor_count:
            raise ValueError
        start = self.at + -self.at % alignment
        tensors = {
            name: tensor._replace(offset=start + tensor.offset) for name, tensor in places.items()
        }
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
            if tensor.offset != start:  # tensors are contiguous unless the header is damaged
                raise ValueError
            if (end := start + math.prod(tensor.byte_shape)) > len(self.data):
                raise UsageError(f"{self.path} is cut short: its tensors go past its end")
            start = end + -end % alignment
        return metadata, tensors

    def tensor(self) -> Tensor:
        *sizes, type_number, offset = self.numbers(f"{self.numbers('I')[0]}QIQ")
        if type_number not in set(gguf.GGMLQuantizationType):
            raise UsageError(
                f"{self.path} has a tensor of unknown type {type_number}: it is damaged, or newer "
                "than the installed gguf package"
            )
        if not sizes or not all(sizes):
            raise ValueError
        return Tensor(self.path, offset, tuple(sizes[::-1]), gguf.GGMLQuantizationType(type_number))

    def value(self, kind: int | None = None) -> Any:
        kind = self.numbers("I")[0] if kind is None else kind
        if kind != ARRAY:
            return self.string() if kind == STRING else self.numbers(NUMBERS[kind])[0]
        kind, count = self.numbers("IQ")
        if kind in NUMBERS:
            return list(self.numbers(f"{count}{NUMBERS[kind]}"))
        item = self.string if kind == STRING else functools.partial(self.value, kind)
        return [item() for _ in self.count(count)]

    def string(self) -> str:
        start = self.at + 8
        self.at = start + struct.unpack_from("<Q", self.data, self.at)[0]
        if self.at > len(self.data):
            raise ValueError
        return self.data[start : self.at].decode()

    def numbers(self, letters: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{letters}", self.data, self.at)
        self.at += struct.calcsize(f"<{letters}")
        return values

    def count(self, items: int) -> range:
        """Returns `range(items)`, after checking that so many items of 8 bytes or more can fit."""
        if 8 * items > len(self.data) - self.at:
            raise ValueError
        return range(items)
