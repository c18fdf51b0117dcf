"""Reads a checkpoint's multi-token prediction head: `mtp.*`, or a GGUF file's `nextn` block.

The head's layer is renamed to look like a model of one layer, and the backbone's own reader reads
that. So it may be stored in any way that the backbone may.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tidar_jax.checkpoints import tensors
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.drafters.mtp import LAYER, PredictionHead
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Attention, specs_of
from tidar_jax.model.weights import Weights

DRAFT_LEN = 4
"""A tree is three drafts deep, since each depth reads the whole output matrix."""
LOOKUP_MATCH = 12
"""The shortest match at which prompt lookup is preferred to the head in a chain."""
HF_PREFIX, GGUF_BLOCK = re.compile(r"(model\.)?mtp\."), re.compile(r"blk\.(\d+)\.")

Tensors = Mapping[str, Any]
ToWeights = Callable[[dict[str, Any], BackboneConfig], Weights]
"""The reader of a backbone's weights, from a file's tensors and the backbone's config."""


class Names(NamedTuple):
    """The head's tensors in one kind of file."""

    join: str
    embedding_norm: str
    state_norm: str
    as_model: dict[str, str]
    """For its layer and its final norm: how their names begin, in the head and in a model."""
    embedding: str


def split_hf(found: Tensors) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the backbone's tensors and the head's."""
    head = {HF_PREFIX.sub("mtp.", name, 1): found[name] for name in found if HF_PREFIX.match(name)}
    return {name: found[name] for name in found if not HF_PREFIX.match(name)}, head


def split_gguf(found: Tensors, layers: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the backbone's tensors, and those of the blocks after its `layers`."""
    blocks = {name: GGUF_BLOCK.match(name) for name in found}
    head = {name: found[name] for name, at in blocks.items() if at and int(at[1]) >= layers}
    return {name: found[name] for name in found if name not in head}, head


def from_hf(
    head: Tensors,
    backbone: Tensors,
    config: BackboneConfig,
    to_weights: ToWeights,
    norm_offset: float,
) -> StoredDrafter | None:
    names = Names(
        "mtp.fc.weight",
        "mtp.pre_fc_norm_embedding.weight",
        "mtp.pre_fc_norm_hidden.weight",
        {"mtp.layers.0.": "model.layers.0.", "mtp.norm.": "model.norm."},
        "model.embed_tokens.weight",
    )
    return _if_usable(head, backbone, config, names, to_weights, norm_offset)


def from_gguf(
    head: Tensors,
    backbone: Tensors,
    config: BackboneConfig,
    to_weights: ToWeights,
    deferred: Callable[[str, Any], Any],
) -> StoredDrafter | None:
    """`deferred` turns one of the file's tensors into a lazily read weight. llama.cpp's converter
    has already added 1 to the norms."""
    block = f"blk.{config.layers}."
    own = [f"{block}nextn.{name}.weight" for name in ("eh_proj", "enorm", "hnorm")]
    as_model = {f"{block}nextn.shared_head_norm.": "output_norm.", block: "blk.0."}
    names = Names(own[0], own[1], own[2], as_model, "token_embd.weight")
    head = {name: deferred(name, t) if name in own else t for name, t in head.items()}
    return _if_usable(head, backbone, config, names, to_weights, 0.0)


def _if_usable(head: Tensors, *arguments: Any) -> StoredDrafter | None:
    """The text does not depend on the head, so a model still loads if its head cannot be read."""
    try:
        return _read(head, *arguments) if head else None
    except UsageError as error:
        warnings.warn(f"the model's multi-token prediction head is not used: {error}", stacklevel=1)
        return None


def _read(
    head: Tensors,
    backbone: Tensors,
    config: BackboneConfig,
    names: Names,
    to_weights: ToWeights,
    norm_offset: float,
) -> StoredDrafter:
    width, network = config.width, _network(config)
    entries = {
        names.join: tensors.Entry({"join": (width, 2 * width)}),
        names.embedding_norm: tensors.Entry({"embedding_norm": (width,)}),
        names.state_norm: tensors.Entry({"state_norm": (width,)}),
    }
    own = {name: head[name] for name in entries if name in head}
    weights = tensors.to_weights(own, entries, "it", norm_offset)

    as_model = {names.embedding: backbone[names.embedding]}
    for name in (name for name in head if name not in own):
        if not (start := next(filter(name.startswith, names.as_model), None)):
            raise UsageError(f"it has {name}, which is not implemented")
        as_model[names.as_model[start] + name.removeprefix(start)] = head[name]
    try:
        model = to_weights(as_model, network)
    except UsageError as error:
        message = str(error)
        for start, renamed in names.as_model.items():
            message = message.replace(renamed, start)
        raise UsageError(message) from None

    drafter = PredictionHead(
        draft_len=DRAFT_LEN,
        lookup_match=LOOKUP_MATCH,
        acceptance=1.0,
        network=network,
        last_layer=config.layers - 1,
    )
    return StoredDrafter(
        drafter, weights | {LAYER: model["layer_0"], "final_norm": model["final_norm"]}
    )


def _network(config: BackboneConfig) -> BackboneConfig:
    """The head's layer has the parts of the backbone's last layer of gated attention."""
    specs = [spec for spec in specs_of(config) if spec.mixer == Attention(gated=True)]
    if not specs or not config.query_key_norm:
        raise UsageError("only a head like Qwen3.5's is implemented")
    changes: dict[str, Any] = {"tied_embeddings": True, "end_tokens": ()}
    return dataclasses.replace(config, layers=1, layer_specs=(specs[-1],), **changes)
