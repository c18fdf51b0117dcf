"""Writes a model as a GGUF file that llama.cpp runs."""

import dataclasses
import statistics
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tidar_jax.checkpoints import sampling_defaults, tensors
from tidar_jax.checkpoints.export_family import choose_export_family
from tidar_jax.checkpoints.families import FAMILIES, Family, gguf_names_of
from tidar_jax.checkpoints.gguf import gguf_config, gguf_layouts, llama_cpp_limits
from tidar_jax.checkpoints.gguf.gguf_model import VERSION_KEY
from tidar_jax.checkpoints.huggingface.hf_config import EXPORT_VERSION
from tidar_jax.checkpoints.stored import DTYPES, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.kernels import native
from tidar_jax.kernels.quantized import Quantized
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import fetch, format_of
from tidar_jax.model.rope import Llama3Scaling
from tidar_jax.model.weights import Weights
from tidar_jax.progress import progress
from tidar_jax.text import gguf_vocabulary

TYPE_NAMES = {np.dtype(dtype).name: name for name, dtype in DTYPES.items()}
IN_FLOAT32 = (
    "ffn_gate_inp.weight",
    "_norm.weight",
    ".bias",
    "ssm_a",
    "ssm_d",
    *gguf_layouts.CONVOLUTIONS,
)
"""These are stored in float32, like vectors, as llama.cpp's converter stores them."""
FILE_TYPES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
"""A file is labelled by its commonest format, and llama.cpp has no plain label for these."""


def write(model: StoredModel, path: Path) -> None:
    """Writes the GGUF file. Each matrix keeps its current dtype or quantisation format."""
    config, family = model.config, _family_for(model.config)
    metadata, rope = gguf_config.metadata_of(config, family.gguf[0])
    metadata |= gguf_vocabulary.metadata_of(model.tokenizer, config.vocab_size, config.end_tokens)
    metadata |= sampling_defaults.as_gguf(model.sampling_defaults)
    entries = tensors.table(config, gguf_names_of(family), gguf=True)
    ours = tensors.to_tensors(model.backbone, entries)
    named = {name: gguf_layouts.in_file_shape(name, ours[name], config) for name in ours} | rope
    orders = {n: gguf_layouts.row_order(family, n, config, w.shape[0]) for n, w in named.items()}
    write_file(path, family.gguf[0], metadata, named, orders)


def write_file(
    path: Path,
    architecture: str,
    metadata: dict[str, Any],
    named: Weights,
    row_orders: Mapping[str, np.ndarray | None],
) -> None:
    """`row_orders` gives the order in the file of any tensor's rows, if it is not ours."""
    writer = gguf.GGUFWriter(path, architecture)
    metadata = metadata | {VERSION_KEY: EXPORT_VERSION}
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    matrices = {
        name: format_of(weight)
        for name, weight in named.items()
        if len(weight.shape) > 1 and not name.endswith(IN_FLOAT32)
    }
    commonest = statistics.mode(matrices.values())
    label = (TYPE_NAMES | FILE_TYPES).get(commonest, commonest)
    metadata["general.file_type"] = int(
        gguf.LlamaFileType["ALL_F32" if label == "F32" else f"MOSTLY_{label}"]
    )
    for key, value in metadata.items():
        if type(value) is int:  # llama.cpp wants these unsigned
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    for name, weight in named.items():
        format = matrices.get(name, "float32")
        kind = gguf.GGMLQuantizationType[TYPE_NAMES.get(format, format)]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)

    def as_bytes(name: str) -> np.ndarray:
        weight = fetch(named[name])
        if (order := row_orders.get(name)) is not None:
            weight = weight[order]
        if isinstance(weight, Quantized):
            return weight.to_bytes()
        return np.ascontiguousarray(weight, None if name in matrices else "f4").view(np.uint8)

    pool = ThreadPoolExecutor(native.thread_count())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        [file] = writer.fout or []
        # Write directly: the writer uses NumPy, whose error would not say that the disk is full.
        for data in progress(pool.map(as_bytes, named), "Writing", len(named)):
            writer.write_padding(file, file.tell())
            file.write(data.data)
        writer.write_padding(file, file.tell())
    finally:
        pool.shutdown(cancel_futures=True)
        writer.close()


def _family_for(model: BackboneConfig) -> Family:
    """Returns a family whose file reads back as this model, and that llama.cpp runs as we do."""
    config = model
    if isinstance(config.rope_scaling, Llama3Scaling) or config.rope_divisors:  # a tensor has them
        config = dataclasses.replace(config, rope_scaling=None, rope_divisors=())

    def read_back(name: str) -> BackboneConfig:
        architecture = FAMILIES[name].gguf[0]
        if problem := llama_cpp_limits.difference(model, architecture):
            raise UsageError(problem)
        metadata, rope = gguf_config.metadata_of(config, architecture)
        metadata["general.architecture"] = architecture
        names = tensors.table(config, gguf_names_of(FAMILIES[name]), gguf=True)
        found = gguf_config.read(metadata, rope, "it", names)
        not_in_metadata = ("vocab_size", "tied_embeddings", "biases", "end_tokens")
        return dataclasses.replace(found, **{key: getattr(config, key) for key in not_in_metadata})

    known = [name for name, family in FAMILIES.items() if family.gguf]
    if config.biases == FAMILIES["qwen2"].always["biases"] and not config.family:
        config = dataclasses.replace(config, family="qwen2")
    return FAMILIES[choose_export_family(config, known, read_back, "a GGUF file")]
