"""Reads the FP8 and MXFP4 tensors of a checkpoint that has a `quantization_config`.

FP8 matrices become Q8_0, which takes 6% more memory and adds less error than FP8 did. MXFP4 is one
of our block formats, so only the order of its codes changes. Activations and the cache are never
quantised to FP8, so their scales are not used.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from tidar_jax.errors import UsageError, validated
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized
from tidar_jax.kernels.quantizer import quantize
from tidar_jax.model.host_weights import Deferred, floats

FP8 = np.dtype(jnp.float8_e4m3fn)
FP8_VALUES = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32)
WEIGHT_SCALES = ("_scale_inv", "_scale")
"""The endings that transformers and compressed-tensors add to a matrix's name. Both multiply it."""
UNUSED_SCALE = re.compile(r"[._](activation|input)_scale$|\.self_attn\.[qkv]_scale$")
ROWS_AT_ONCE = 256
MXFP4_PARTS = BLOCKS, SCALES = "_blocks", "_scales"
BlockSize = tuple[PositiveInt, PositiveInt]


class Scheme(NamedTuple):
    dtypes: Mapping[str, Any] = {}
    """The types that its tensors may have beside the usual ones, by their safetensors names."""
    block_sizes: tuple[tuple[int, int], ...] = ()
    """The rows and columns that share a scale, if the config gives them."""


class _FineGrained(BaseModel):
    weight_block_size: BlockSize | None = (128, 128)
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"


class _Weights(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    strategy: Literal["tensor", "channel", "block"]
    symmetric: Literal[True] = True
    block_structure: BlockSize | None = None


class _Group(BaseModel):
    weights: _Weights


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _CompressedTensors(BaseModel):
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, _Group]
    sparsity_config: _Sparsity | None = None
    transform_config: dict | None = Field(default=None, max_length=0)


def scheme_of(config: Mapping[str, Any] | None) -> Scheme:
    """Reads a `quantization_config`, and raises if it is not implemented."""
    if config is None:
        return Scheme()
    method, sizes = config.get("quant_method"), []
    if method == "mxfp4":
        return Scheme({"U8": np.uint8})
    if method == "fp8":
        sizes = [validated(_FineGrained, dict(config), "quantization_config: ").weight_block_size]
    elif method == "compressed-tensors":
        where = "only the FP8 formats of compressed-tensors are implemented; quantization_config: "
        groups = validated(_CompressedTensors, dict(config), where).config_groups
        sizes = [group.weights.block_structure for group in groups.values()]
    else:
        raise UsageError(
            f"quantization_config has quant_method = {method}, which is not implemented; these "
            "are: fp8, mxfp4, and compressed-tensors in FP8"
        )
    return Scheme({"F8_E4M3": FP8}, tuple(filter(None, sizes)))


def with_fp8_scales(
    tensors: Mapping[str, Deferred], scheme: Scheme, where: Any
) -> dict[str, Deferred]:
    """Replaces each FP8 matrix, or stack of matrices, and its scales by one tensor."""
    if FP8 not in scheme.dtypes.values():
        return dict(tensors)
    result = {name: tensors[name] for name in tensors if not UNUSED_SCALE.search(name)}
    for name in [name for name in result if result[name].format == FP8.name]:
        codes, scales = result[name], [name + end for end in WEIGHT_SCALES if name + end in result]
        if not scales or len(codes.shape) not in (2, 3):
            raise UsageError(f"{where} has {name} in FP8, and it is not a matrix with scales")
        result[name] = _fp8(codes, result.pop(scales[0]), scheme, f"{where}: {scales[0]}")
    return result


def _fp8(codes: Deferred, scales: Deferred, scheme: Scheme, what: str) -> Deferred:
    *stack, rows, columns = codes.shape
    grid = (*stack, 1, 1) if scales.shape in ((), (1,), tuple(stack)) else scales.shape
    fitting = [
        (height, width)
        for height, width in (*scheme.block_sizes, (1, columns), (rows, columns))
        if grid == (*stack, -(-rows // height), -(-columns // width))
    ]
    if not fitting:
        raise UsageError(f"{what} has the shape {scales.shape}, which does not fit {codes.shape}")
    (height, width), in_blocks = fitting[0], columns % BLOCK_FORMATS["Q8_0"].weights == 0

    def raw() -> np.ndarray:
        return floats(codes).view(np.uint8)

    def read() -> np.ndarray | Quantized:
        """Converts a few rows at a time, since float32 would take four times the memory."""
        factors = np.asarray(scales, np.float32)
        factors = np.broadcast_to(factors.reshape(grid) if factors.size > 1 else factors, grid)
        by_row = factors[..., np.arange(rows) // height, :].reshape(-1, grid[-1])
        flat, pieces = raw().reshape(-1, columns), []
        for start in range(0, len(flat), ROWS_AT_ONCE):
            some = slice(start, start + ROWS_AT_ONCE)
            values = FP8_VALUES[flat[some]] * by_row[some].repeat(width, axis=1)[:, :columns]
            if not np.isfinite(values).all():
                raise UsageError(f"{what} or its matrix is damaged: a weight is not finite")
            pieces.append(quantize(values, "Q8_0") if in_blocks else values)
        return jax.tree.map(functools.partial(_joined, (*stack, rows)), *pieces)

    return Deferred(codes.shape, "Q8_0" if in_blocks else "float32", read, raw)


def _joined(rows: tuple[int, ...], *pieces: np.ndarray) -> np.ndarray:
    return np.concatenate(pieces).reshape(*rows, *pieces[0].shape[1:])


def with_mxfp4_scales(tensors: Mapping[str, Deferred], where: Any) -> dict[str, Deferred]:
    """Replaces each `NAME_blocks` and `NAME_scales`, whose shapes are checked, by `NAME`."""
    result = dict(tensors)
    for name in (name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS)):
        if name + SCALES in result:
            blocks, scales = (result.pop(name + part) for part in MXFP4_PARTS)
            result[name] = _mxfp4(blocks, scales, f"{where}: {name}")
    return result


def _mxfp4(blocks: Deferred, scales: Deferred, what: str) -> Deferred:
    if not blocks.format == scales.format == "uint8":
        raise UsageError(f"{what} needs MXFP4 blocks and scales of dtype uint8")

    def read() -> Quantized:
        """The file's byte i holds the codes 2i and 2i + 1, and ours i and i + 16."""
        pairs, exponents = floats(blocks), floats(scales)
        if (exponents >= 253).any():  # from this exponent on, a weight may overflow float32
            raise UsageError(f"{what} is damaged: a weight is not finite")
        codes = np.empty(pairs.shape, np.uint8)
        for theirs, ours in zip(pairs, codes, strict=True):
            first, second = theirs[..., :8], theirs[..., 8:]
            ours[..., 0::2] = first & 0x0F | second << 4
            ours[..., 1::2] = first >> 4 | second & 0xF0
        return Quantized(codes.view("<u4"), exponents[..., None], "MXFP4")

    *rows, count = scales.shape
    shape = (*rows, count * BLOCK_FORMATS["MXFP4"].weights)
    return Deferred(shape, "MXFP4", read, functools.partial(floats, blocks))
