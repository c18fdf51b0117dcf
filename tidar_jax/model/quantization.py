"""Chooses the weights to quantise and their formats, for a backbone and for a drafter."""

import functools
import warnings
from typing import Any, Literal, get_args

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.kernels.quantizer import quantize
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.host_weights import Deferred, floats, format_of
from tidar_jax.model.layer import adapted_weights, weight_specs
from tidar_jax.model.weights import Weights

Quantization = Literal["int8", "int4"]
MASK_LAYERS = "mask_layers"
SMALLER_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}
"""The fallback formats for a width that is not a multiple of 256."""


def check_quantization(to: Any) -> None:
    if to is not None and to not in get_args(Quantization):
        raise UsageError(f"quantize must be 'int8' or 'int4', not {to!r}")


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
        warnings.warn(f"quantize={to!r} changes nothing: the model has as few bits", stacklevel=1)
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


def with_quantized_drafter(
    weights: Weights, config: BackboneConfig, drafting: DrafterConfig
) -> Weights:
    """Quantises a drafter's weights to 8 bits, for the CPU kernels.

    Drafting time goes to reading the weights, and quantising them can change a draft but never the
    output. A pass of masks alone reads a copy of its layers with the adapters merged in, unless
    those layers are already quantised. This applies only to masks that join late, because a joint
    model's masks may affect the output.
    """
    if not drafting.entry_layer or drafting.joint:
        return weights
    backbone, drafter = weights["backbone"], weights["drafter"]
    changed = {"drafter": _quantize_named(drafter, "head_in", "head_out")}
    if "shortlist" in weights:
        changed["shortlist"] = _quantize_named(weights["shortlist"], "readout")
    layers = {i: adapted_weights(config, i) for i in range(drafting.entry_layer, config.layers)}
    # An adapter that belongs to no single matrix, such as the experts' bypass, cannot be merged.
    can_merge = all(
        set(members) <= set(backbone[f"layer_{index}"])
        for index, groups in layers.items()
        for members in groups.values()
    )
    if can_merge and not block_formats(backbone):
        changed[MASK_LAYERS] = {
            f"layer_{i}": _merged(backbone[f"layer_{i}"], drafter.get(f"adapters_{i}"), groups)
            for i, groups in layers.items()
        }
    return weights | changed


def _merged(layer: Weights, adapters: Weights | None, groups: dict[str, Any]) -> Weights:
    def read(group: str, name: str) -> np.ndarray:
        matrix = floats(layer[name]).astype(np.float32)
        if adapters:
            matrix += np.matmul(adapters[name], adapters[group], dtype=np.float32)
        return matrix

    return layer | {
        name: quantize_weight(
            Deferred(layer[name].shape, "float32", functools.partial(read, group, name)), "Q8_0"
        )
        for group, names in groups.items()
        for name in names
    }


def quantize_separate_drafter(drafter: Weights) -> Weights:
    """Quantises a drafter that has separate layers, for use with a quantised backbone."""
    flat = flatten_dict(drafter)
    return unflatten_dict(
        {path: w if path == ("masks",) else quantize_weight(w, "Q8_0") for path, w in flat.items()}
    )


def _quantize_named(weights: Weights, *names: str) -> Weights:
    return weights | {
        name: quantize_weight(weights[name], "Q8_0") for name in names if name in weights
    }
