"""Chooses the block format to which each of a backbone's weights is quantised."""

import warnings
from typing import Any, Literal, get_args

from flax.traverse_util import flatten_dict, unflatten_dict

from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.kernels.quantizer import quantize
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, floats, format_of
from tidar_jax.model.layer import weight_specs
from tidar_jax.model.weights import Weights

Quantization = Literal["int8", "int4"]
SMALLER_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}
"""The fallback formats for a width that is not a multiple of 256."""


def check_quantization(to: Any) -> None:
    if to is not None and to not in get_args(Quantization):
        raise UsageError(f"quantize must be 'int8' or 'int4', not {to!r}")


def wants_int8_cache(kv_cache_dtype: Any) -> bool:
    if kv_cache_dtype not in (None, "auto", "int8"):
        raise UsageError(f"kv_cache_dtype must be 'auto' or 'int8', not {kv_cache_dtype!r}")
    return kv_cache_dtype == "int8"


def block_formats(backbone: Weights) -> list[str]:
    formats = {format_of(weight) for weight in flatten_dict(backbone).values()}
    return sorted(formats & {*BLOCK_FORMATS})


def quantized(backbone: Weights, config: BackboneConfig, to: str | None) -> Weights:
    """Quantises a backbone: to GGUF's Q8_0 for "int8", or to the formats of Q4_K_M for "int4"."""
    if to is None:
        return backbone
    before, after, misfits = flatten_dict(backbone), {}, []
    for path, weight in before.items():
        format = _format_for(path, config, to)
        after[path] = quantize_weight(weight, format) if format else weight
        if format and len(weight.shape) > 1 and weight.shape[-1] % 32:
            misfits.append(weight.shape[-1])
    if misfits:
        notice = f"matrices with {misfits[0]} inputs stay in full precision, since a block has 32"
        warnings.warn(notice, stacklevel=1)
    elif all(after[path] is before[path] for path in before):
        warnings.warn(
            f"quantize={to!r} changes nothing: the model has that many bits or fewer", stacklevel=1
        )
    return unflatten_dict(after)


def _format_for(path: tuple[str, ...], config: BackboneConfig, to: str) -> str | None:
    """The block format of one weight, or None to keep it in full precision.

    For "int4", the output matrix gets 6 bits. So do the weights marked for higher precision, in
    half of the layers: the first and the last eighth, and every third layer between them.
    """
    if len(path) == 1:
        more_bits = path[0] == "readout" or config.tied_embeddings
    else:
        index = int(path[0].removeprefix("layer_"))
        if (precision := weight_specs(config, index)[path[1]].precision) == "full":
            return None
        past_first_eighth = index - config.layers // 8
        at_either_end = past_first_eighth < 0 or index >= 7 * config.layers // 8
        more_bits = precision == "higher" and (at_either_end or past_first_eighth % 3 == 2)
    return "Q8_0" if to == "int8" else "Q6_K" if more_bits else "Q4_K"


def quantize_named(weights: Weights, format: str, *names: str) -> Weights:
    """Quantises those of `names` that are among the weights, and keeps the others."""
    return weights | {
        name: quantize_weight(weights[name], format) for name in names if name in weights
    }


def quantize_weight(weight: Any, format: str) -> Any:
    """Quantises one weight lazily.

    Vectors are returned unchanged, as are matrices that no block fits or that already have as few
    bits.
    """
    if weight.shape[-1] % BLOCK_FORMATS[format].weights:
        format = SMALLER_BLOCKS.get(format, format)
    block, current = BLOCK_FORMATS[format], BLOCK_FORMATS.get(format_of(weight))
    fits = len(weight.shape) > 1 and not weight.shape[-1] % block.weights
    if not fits or (current and current.bits <= block.bits):
        return weight
    return Deferred(weight.shape, format, lambda: quantize(floats(weight), format))
